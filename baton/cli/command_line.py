"""Reads a subcommand's arguments. click cannot, since vLLM's spellings need several values after one flag."""

import contextlib
import itertools
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from baton.vllm_flags.table import SHORT_FLAGS, VLLM_FLAGS
from baton.vllm_flags.translation import Problems, RawValue, negated_switch, switch_value, switches_among
from common_engine.config.fields import SettingField, flag, is_list

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[^=.]+)*)(?:=(.*))?", re.DOTALL)


class CommandLine:
    """`flags` has each flag that was typed, by its name with underscores, whether or not the command knows it."""

    def __init__(
        self, arguments: Sequence[str], fields: Mapping[str, SettingField], takes_model: bool, problems: Problems
    ) -> None:
        self.flags: dict[str, RawValue] = {}
        self.positionals: list[str] = []
        self._problems = problems
        self._short_flags = SHORT_FLAGS | {field.metadata["short"]: name for name, field in fields.items()}
        self._is_switch = switches_among(fields) | {"config": False}
        self._lists = {name for name, entry in VLLM_FLAGS.items() if entry.takes_several}
        self._lists |= {name for name, field in fields.items() if is_list(field)}
        self._needs_model = takes_model and not any(re.match("--model(=|$)", each) for each in arguments)
        self._rest = deque(arguments)
        while self._rest:
            self._read_next()

    def _read_next(self) -> None:
        argument = re.sub(r"^-O(?=\d$)", "-O=", self._rest.popleft())
        match = _FLAG.fullmatch(argument)
        if argument == "--":
            self.positionals += self._rest
            self._rest.clear()
        elif match:
            self._read_flag(*match.groups())
        else:
            self.positionals.append(argument)

    def _read_flag(self, spelling: str, dotted_keys: str, attached: str | None) -> None:
        name = self._short_flags.get(spelling) or spelling.removeprefix("--").replace("-", "_")
        if switch := negated_switch(name, self._is_switch):
            if attached is None and self._rest and self._rest[0].lower() in ("true", "false"):
                attached = self._rest.popleft()
            value = switch_value("true" if attached is None else attached, is_inverted=switch[1])
            self.flags[switch[0]] = RawValue(value, spelling)
        elif name not in self._is_switch:
            # The flag will be refused, and its values must not be taken for models.
            self._take_further_values(name)
            self.flags[name] = RawValue("", spelling)
        elif attached is None and not self._rest:
            self._problems.add(f"{spelling} needs a value.")
        else:
            self._set(name, dotted_keys, self._rest.popleft() if attached is None else attached)

    def _set(self, name: str, dotted_keys: str, text: str) -> None:
        earlier = self.flags[name].value if name in self.flags else None
        value: Any = text
        if name in self._lists:
            value = [*(earlier or ()), text, *self._take_further_values(name)]
        elif dotted_keys:
            try:
                value = _with_key(earlier, dotted_keys.split(".")[1:], text)
            except (AttributeError, TypeError, ValueError):
                self._problems.add(f"{flag(name)}{dotted_keys} needs {flag(name)} to be a JSON object.")
                return
        self.flags[name] = RawValue(value, flag(name))

    def _take_further_values(self, name: str) -> list[str]:
        """Until the model has been given, a word after a flag's first value is the model."""
        words = list(itertools.takewhile(lambda word: word != "--" and not _FLAG.fullmatch(word), self._rest))
        if self._needs_model and not self.positionals:
            adapters = list(itertools.takewhile(_is_adapter, words)) if name == "lora_modules" else []
            if name in self._lists and len(words) - len(adapters) > 1:
                # One of these words may be an API key, so none is shown or taken for a model.
                self._problems.add(f"It is unclear which words after {flag(name)} are its values. Put the model first.")
            else:
                words = adapters
        return [self._rest.popleft() for _ in words]


def _is_adapter(word: str) -> bool:
    return "=" in word or word.startswith("{")


def _with_key(json_text: str | None, keys: Sequence[str], text: str) -> str:
    """Applies a flag such as `--speculative-config.method mtp` to the JSON object that the flag has so far."""
    value: Any = text
    with contextlib.suppress(ValueError):
        value = json.loads(text.lower() if text in ("True", "False") else text)
    whole = json.loads(json_text or "{}")
    part = whole
    for key in keys[:-1]:
        part = part.setdefault(key, {})
    part[keys[-1]] = value
    return json.dumps(whole)
