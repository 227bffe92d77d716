"""The settings of an `LLM`, under Baton's names or vLLM's."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from baton.vllm_flags.conversions import as_text
from baton.vllm_flags.table import SHORT_FLAGS, VLLM_FLAGS
from baton.vllm_flags.translation import Problems, RawValue, apply_dependent_flags, parse, translate
from common_engine.config import EngineSettings, InputSettings
from common_engine.config.fields import (
    JSON_SETTINGS,
    SettingField,
    fields_of,
    flag,
    is_list,
    is_switch,
    unknown_setting,
)
from common_engine.support.errors import StartupError

ParserT = TypeVar("ParserT", bound=argparse.ArgumentParser)


@dataclass(frozen=True, kw_only=True)
class EngineArgs(InputSettings, EngineSettings):
    """Its fields have Baton's names and values. `from_keywords`, which `LLM` uses, also takes vLLM's."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "EngineArgs":
        fields = fields_of(cls)
        for name in keywords.keys() - fields.keys() - VLLM_FLAGS.keys():
            raise TypeError(unknown_setting(name, fields))
        values = {}
        typed = {}
        for name, value in keywords.items():
            if name in JSON_SETTINGS and isinstance(value, Mapping):
                value = json.dumps(dict(value))
            # A dict of adapters has an error message of its own.
            if name in VLLM_FLAGS and name != "lora_modules":
                typed[name] = RawValue(_as_typed(value), flag(name))
            else:
                values[name] = value
        if values.get("hf_overrides"):  # vLLM's arguments for RoPE are merged into it.
            typed["hf_overrides"] = RawValue(values.pop("hf_overrides"), "--hf-overrides")
        problems = Problems()
        translated = translate(typed, problems)
        for name, raw in translated.items():
            if name in fields:
                values[name] = parse(fields[name], raw)
            elif raw.value != "":
                problems.add(f"{raw.source} is for a server. Drop it.")
        problems.raise_if_any()
        apply_dependent_flags(values, translated)
        return cls(**values)

    @classmethod
    def from_cli_args(cls, arguments: argparse.Namespace) -> "EngineArgs":
        return cls.from_keywords({name: value for name, value in vars(arguments).items() if name in fields_of(cls)})

    @classmethod
    def add_cli_args(cls, parser: ParserT) -> ParserT:
        """Adds a flag for each setting, as in vLLM. `LLM(**vars(arguments))` takes the result."""
        short_flags = {name: short for short, name in SHORT_FLAGS.items()}
        for name, field in fields_of(cls).items():
            names = dict.fromkeys(filter(None, [flag(name), f"--{name}", short_flags.get(name)]))
            options: dict[str, Any] = {"default": field.default, "help": field.metadata["help"].replace("%", "%%")}
            if is_switch(field):
                options["action"] = argparse.BooleanOptionalAction
            elif is_list(field):
                options["nargs"] = "+"
            elif name not in VLLM_FLAGS:
                options["type"] = partial(_parse_argument, field)
            parser.add_argument(*names, **options)
        return parser


def _as_typed(value: Any) -> str | list[str]:
    """Returns what a user would have typed after the flag."""
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        return list(map(as_text, value))
    if isinstance(value, str | bool | Mapping):
        return as_text(value)
    return str(value).removeprefix("torch.")


def _parse_argument(field: SettingField, text: str) -> Any:
    try:
        return parse(field, RawValue(text, "It"))
    except StartupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
