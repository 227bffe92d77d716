"""The ways in which models write tool calls. The parser and the grammar both follow these."""

import json
from dataclasses import dataclass

PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as `opener lead call (between call)* tail`."""

    opener: str  # if empty, calls come at the very start of the answer or not at all
    lead: tuple[str, ...] = ()
    between: tuple[str, ...]
    tail: tuple[str, ...] = ()
    # A call is {"name": ..., key: {...}}. With no key, it is name[ARGS]{...}.
    arguments_key: str | None = "arguments"
    markers: tuple[str, ...]  # each may be a special token

    def around_arguments(self, name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if self.arguments_key is None:
            return (name, "[ARGS]"), ()
        return (f'{{"name": {json.dumps(name)}, "{self.arguments_key}": ',), ("}",)

    def write(self, calls: list[tuple[str, str]]) -> str:
        """From each call's name and arguments."""
        written = []
        for name, arguments in calls:
            before, after = self.around_arguments(name)
            written.append("".join((*before, arguments, *after)))
        return "".join((self.opener, *self.lead, "".join(self.between).join(written), *self.tail))


HERMES = ToolFormat(
    opener="<tool_call>",
    lead=("\n",),
    between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    tail=("\n", "</tool_call>"),
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA3 = ToolFormat(opener="", between=("; ",), arguments_key="parameters", markers=(PYTHON_TAG,))
MISTRAL = ToolFormat(opener="[TOOL_CALLS]", lead=("[",), between=(", ",), tail=("]",), markers=("[TOOL_CALLS]",))
MISTRAL_ARGS = ToolFormat(
    opener="[TOOL_CALLS]",
    between=("[TOOL_CALLS]",),
    arguments_key=None,
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)


def format_of(template_source: str) -> ToolFormat | None:
    if "[TOOL_CALLS]" in template_source:
        return MISTRAL_ARGS if "[ARGS]" in template_source else MISTRAL
    if "<tool_call>" in template_source:
        # Some templates put XML rather than JSON between these tags.
        return None if "<function=" in template_source or "<arg_key>" in template_source else HERMES
    return LLAMA3 if '"parameters"' in template_source and "ipython" in template_source else None
