"""How a model writes tool calls, as plain data. The parser and the grammar both follow it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common_engine.frontend.tools.markup import CALL_ID, CALL_NUMBER, elements, starts_with_tag, tags


@dataclass(frozen=True, kw_only=True)
class ParameterFormat:
    """Arguments that are written one by one, each as `key_start KEY value_start VALUE value_end`."""

    key_start: str
    value_start: str
    value_end: str  # If it is empty, a value is a literal that shows its own end, as in Python.
    string_start: str  # A string stands between this and `string_end`, in place of `value_start` and `value_end`.
    string_end: str
    separator: str = ""

    @property
    def has_raw_strings(self) -> bool:
        """Whether a string stands between tags with nothing escaped."""
        return starts_with_tag(self.string_end)

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = []
        for key, value in arguments.items():
            if isinstance(value, str) and self.has_raw_strings:
                text = self.string_start + value + self.string_end
            else:
                text = self.value_start + json.dumps(value, ensure_ascii=False) + self.value_end
            written.append(self.key_start + key + text)
        return self.separator.join(written)


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as `opening call (separator call)* closing`, and a call as `NAME name_end ARGUMENTS`."""

    # The first opening and the first name end are the template's. The others are variants that models also write.
    openings: tuple[str, ...]
    name_ends: tuple[str, ...]
    separator: str | None  # It is None if an output can hold only one call.
    closing: str
    parameters: ParameterFormat | None = None  # It is None if the arguments are one JSON object.
    # If a whole call is a JSON object, these are the keys of its name and of its arguments.
    json_keys: tuple[str, str] | None = None

    @property
    def triggers(self) -> dict[str, str]:
        """Maps each opening that can follow other text to its trigger: the prefix by which it is recognised."""
        found = {opening: _trigger(opening) for opening in self.openings}
        return {opening: trigger for opening, trigger in found.items() if trigger}

    @property
    def markers(self) -> tuple[str, ...]:
        """The format's tags, each of which may be a special token."""
        texts = [*self.openings, *self.name_ends, self.separator or "", self.closing]
        if self.parameters:
            texts += vars(self.parameters).values()
        return tuple(tag for text in texts for tag in tags(text))

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Writes calls, each given as its name and its arguments."""
        separator = self.closing + self.openings[0] if self.separator is None else self.separator
        written = []
        for number, (name, arguments) in enumerate(calls):
            head = (separator if number else self.openings[0]) + name + self.name_ends[0]
            written.append(head.replace(CALL_NUMBER, str(number)).replace(CALL_ID, f"call{number:05}"))
            if self.parameters and isinstance(arguments, Mapping):
                written.append(self.parameters.write(arguments))
            else:
                written.append(json.dumps(arguments, ensure_ascii=False))
        return "".join(written) + self.closing.replace(CALL_NUMBER, "0").replace(CALL_ID, "call00000")


def _trigger(opening: str) -> str:
    """An opening that is only JSON or punctuation has no trigger, so it counts only at the start of the content."""
    text = opening.partition("{")[0].partition(CALL_ID)[0].partition(CALL_NUMBER)[0].strip()
    if not text.strip("[( \n"):
        return ""
    first = elements(text)[0]
    stands_alone = starts_with_tag(text) and first[-1] in ">]" and not text[len(first) :][:1].isalnum()
    return first if stands_alone else text
