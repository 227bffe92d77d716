"""Applies the table of vLLM's flags to the values from one source: a command line, a file or `LLM`'s arguments."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from baton.vllm_flags.conversions import Converted, Unsupported, json_object
from baton.vllm_flags.table import VLLM_FLAGS, Entry
from common_engine.config.fields import JSON_SETTINGS, SettingField, flag, is_list, is_switch, parse_size, validate
from common_engine.support.errors import StartupError, brief

_SWITCH_VALUES = dict.fromkeys(("true", "yes", "on", "1"), "true") | dict.fromkeys(("false", "no", "off", "0"), "false")
_MIN_UNCHUNKED_TOKENS = 2048


class RawValue(NamedTuple):
    """A setting's value before validation, and where it came from: a flag, a variable or a line of the file."""

    value: Any
    source: str
    vllm_name: str = ""  # If the value was converted from one of vLLM's flags, this is that flag's name.


class Problems:
    """Gathers all that is wrong with some settings, so that the user can mend it in one go."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def add(self, message: str) -> None:
        self._messages.append(message)

    def raise_if_any(self) -> None:
        if len(self._messages) == 1:
            raise StartupError(self._messages[0])
        if self._messages:
            lines = "".join(f"\n  {message}" for message in self._messages)
            raise StartupError(f"{len(self._messages)} settings need a change:{lines}")


def switches_among(fields: Mapping[str, SettingField]) -> dict[str, bool]:
    """Says for each of these fields, and each of vLLM's flags, whether it takes no value."""
    vllm_switches = {name: not entry.takes_value for name, entry in VLLM_FLAGS.items()}
    return vllm_switches | {name: is_switch(field) for name, field in fields.items()}


def negated_switch(name: str, is_switch: Mapping[str, bool]) -> tuple[str, bool] | None:
    """Finds the switch that a name such as `no_enable_x` or `disable_x` stands for, and whether it is inverted."""
    is_inverted = name.startswith("no_")
    name = name.removeprefix("no_")
    if is_switch.get(name):
        return name, is_inverted
    for prefix, opposite in (("disable_", "enable_"), ("enable_", "disable_")):
        other = opposite + name.removeprefix(prefix)
        if name.startswith(prefix) and is_switch.get(other):
            return other, not is_inverted
    return None


def switch_value(text: Any, *, is_inverted: bool = False) -> Any:
    """Returns "true" or "false", or else the text as it is, for validation to refuse."""
    value = _SWITCH_VALUES.get(str(text).strip().lower(), text)
    if is_inverted and value in ("true", "false"):
        return "false" if value == "true" else "true"
    return value


def translate(values: Mapping[str, RawValue], problems: Problems) -> dict[str, RawValue]:
    """Returns the values under Baton's names."""
    translated = {name: raw for name, raw in values.items() if name not in VLLM_FLAGS}
    for name, raw in values.items():
        if name not in VLLM_FLAGS:
            continue
        entry = VLLM_FLAGS[name]
        try:
            for setting, value in _convert(name, entry, raw.value).items():
                # The last of two flags must not win silently, unless it only asks for the default.
                if setting in translated and value != "":
                    value = _combine(setting, translated[setting], value)
                elif setting in translated:
                    continue
                translated[setting] = RawValue(value, raw.source, name)
        except Unsupported as error:
            # A token or a plugin's arguments may be secret, so a value is shown only if it is what is refused.
            shows_value = entry.takes_value and entry.flag.treatment != "refused"
            subject = f"{raw.source} {brief(raw.value, 60)}" if shows_value else raw.source
            problems.add(f"{subject} is not supported. {str(error) or entry.flag.note}".replace("`", ""))
    return translated


def parse(field: SettingField, raw: RawValue) -> Any:
    value = raw.value
    if raw.vllm_name and value == "":
        return field.default
    if isinstance(value, str) and is_list(field):
        value = [value]
    elif isinstance(value, str) and field.type is bool:
        value = value.strip()  # Pydantic ignores spaces around a number, but not around a boolean.
    return validate(field, value, raw.source, strict=False)


def apply_dependent_flags(values: dict[str, Any], raw_values: Mapping[str, RawValue]) -> None:
    """Completes the flags whose equivalent depends on other settings, which may have come from another source."""
    origins = {raw.vllm_name for raw in raw_values.values()}
    if "kv_cache_memory_bytes" in origins and values.get("kv_cache_size"):
        num_workers = values.get("tensor_parallel_size", 1) * values.get("pipeline_parallel_size", 1)
        values["kv_cache_size"] = parse_size(values["kv_cache_size"], "kv_cache_memory_bytes") * num_workers
    if "enable_chunked_prefill" in origins and "max_num_batched_tokens" in values:
        if not values.get("max_model_len"):
            raise StartupError("--no-enable-chunked-prefill needs --max-model-len. Add that, or drop it.")
        values["max_num_batched_tokens"] = max(values["max_model_len"], _MIN_UNCHUNKED_TOKENS)


def _convert(name: str, entry: Entry, value: Any) -> Converted:
    if value == "":
        # A blank value selects the default, also where it hides the value of another source.
        return {name: ""}
    if entry.takes_several:
        return entry.flag.convert([value] if isinstance(value, str) else value)
    if isinstance(value, list):
        raise Unsupported("It takes a single value.")
    return entry.flag.convert(value.strip() if entry.takes_value else switch_value(value))


def _combine(setting: str, earlier: RawValue, value: Any) -> Any:
    if earlier.value in ("", value):
        return value
    if setting not in JSON_SETTINGS:
        raise Unsupported(f"It sets {flag(setting)}, and so does {earlier.source}. Keep one of the two.")
    return json.dumps(json_object(earlier.value) | json_object(value))
