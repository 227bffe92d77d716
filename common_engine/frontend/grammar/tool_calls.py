"""The grammar of tool calls, in the model's own format and with arguments that fit each tool's schema."""

from typing import Any

from common_engine.frontend.grammar.lark import LarkWriter, literal, one_of
from common_engine.frontend.schema.translator import prepare_schema
from common_engine.frontend.tools.arguments import is_writable_key
from common_engine.frontend.tools.definitions import Tool, ToolUse
from common_engine.frontend.tools.formats import ParameterFormat
from common_engine.frontend.tools.parameter_types import (
    RawString,
    parameter_schemas,
    raw_string,
    resolved,
    standalone,
    unenforceable_keywords,
    unlisted_schema,
)
from common_engine.support.errors import RequestError, brief

# This matches text that cannot begin a call. Without it, a model that wants to go on writing could only call again.
_TRAILING_TEXT = r"/\s{0,4}[^\s<{\[\],;](?s:.*)/"
# The lexer does not backtrack, so a key that is not listed has no character with which a format's markup may start.
_UNLISTED_KEY = r"/[\w$@.\-]{1,128}/"


class ToolGrammar:
    """Writes the Lark expressions for a request's tool calls."""

    def __init__(self, writer: LarkWriter, tool_use: ToolUse) -> None:
        self._writer = writer
        format = tool_use.format
        self._format = format
        call = writer.rule(" | ".join(map(self._call, tool_use.tools.values())))
        separator = format.separator if tool_use.parallel else None
        closing = writer.markup(format.closing)
        if separator is None:
            calls = f"{call} {closing}"
        elif separator.startswith(format.closing):
            # The lexer does not backtrack, so the closing must be read before it chooses between a call and prose.
            calls = f"{call} {closing} ({writer.markup(separator.removeprefix(format.closing))} {call} {closing})*"
        else:
            calls = f"{call} ({writer.markup(separator)} {call})* {closing}"
        trailing_text = f"{_TRAILING_TEXT}?" if format.separator is not None or format.closing else ""
        self._after_opening = writer.rule(f"{calls} {trailing_text}")

    def calls(self) -> str:
        """Returns an expression for calls with no text before them."""
        return f"{one_of(map(self._writer.markup, self._format.openings))} {self._after_opening}"

    def calls_after_text(self, trigger: str) -> str:
        """Returns an expression for any text, and then calls whose opening has this trigger."""
        openings = [opening for opening, own in self._format.triggers.items() if own == trigger]
        rests = one_of(self._writer.markup(opening.partition(trigger)[2]) for opening in openings)
        return f"{self._writer.text_through(trigger)} {rests} {self._after_opening}"

    def text_or_calls(self, *, may_start_with_call: bool) -> str:
        """Returns an expression for text in which every trigger starts calls, or for untriggered calls alone."""
        options = [self.calls_after_text(trigger) for trigger in dict.fromkeys(self._format.triggers.values())]
        untriggered = [opening for opening in self._format.openings if opening not in self._format.triggers]
        if not (untriggered and may_start_with_call):
            return one_of(["TEXT", *options])
        # Text may not begin as a call does, or contain a trigger, since the grammar would not check that call.
        starts = one_of(literal(opening.strip()[:1] or "{") for opening in untriggered)
        ruled_out = [rf"/\s*/ {starts} TEXT"]
        ruled_out += [f"TEXT {literal(trigger)} TEXT" for trigger in self._format.triggers.values()]
        return one_of([self._writer.terminal(f"TEXT & ~{one_of(ruled_out)}"), self.calls()])

    def _call(self, tool: Tool) -> str:
        writer = self._writer
        heads = one_of(writer.markup(tool.name + name_end) for name_end in self._format.name_ends)
        if self._format.parameters:
            return f"{heads} {_ParameterGrammar(writer, self._format.parameters, tool).write()}"
        schema = prepare_schema(tool.parameters, tool.place, lenient=not tool.strict)
        return f"{heads} {writer.include({'json_schema': schema})}"


class _ParameterGrammar:
    """The grammar of arguments that are written one by one. They come in the schema's order, as JSON keys do."""

    def __init__(self, writer: LarkWriter, format: ParameterFormat, tool: Tool) -> None:
        self._writer = writer
        self._format = format
        self._tool = tool
        if tool.strict:
            # No rule uses this part. It comes first so that a refusal names the keyword's place in the whole schema.
            writer.include({"json_schema": prepare_schema(tool.parameters, tool.place)})

    def write(self) -> str:
        root = self._tool.parameters
        unenforceable = unenforceable_keywords(root)
        if self._tool.strict and unenforceable:
            raise self._refusal(f"the keyword #/{min(unenforceable)}")
        listed = parameter_schemas(root)
        named = resolved(root, root).get("required")
        required = dict.fromkeys(key for key in named if isinstance(key, str)) if isinstance(named, list) else {}
        others = unlisted_schema(root)
        properties = listed | {key: others or True for key in required if key not in listed}
        allowed = {key: each for key, each in properties.items() if each is not False}
        parameters = [(self._listed(key, each), key in required) for key, each in allowed.items()]
        return self._in_order(parameters, self._unlisted(others, list(properties)) if others is not False else None)

    def _in_order(self, parameters: list[tuple[str, bool]], unlisted: str | None) -> str:
        """Chains parameters, each given with whether it is required. The rules are built from the last to the first."""
        writer = self._writer
        separator = writer.markup(self._format.separator)
        # `following` is what may come after a parameter, and `first` is what may come if there has been none yet.
        following = f"({separator} {unlisted})*" if unlisted else '""'
        first = f"({unlisted} {following})?" if unlisted else '""'
        for parameter, is_required in reversed(parameters):
            with_it = writer.rule(f"{parameter} {following}")
            if is_required:
                first = with_it
                following = writer.rule(f"{separator} {with_it}")
            else:
                first = writer.rule(f"{with_it} | {first}")
                following = writer.rule(f"{separator} {with_it} | {following}")
        return first

    def _listed(self, key: str, schema: Any) -> str:
        if not is_writable_key(key, self._format):
            raise self._refusal(f"a parameter named {brief(key)}")
        return self._value(self._format.key_start + key, schema)

    def _unlisted(self, schema: Any, listed: list[str]) -> str:
        key = _UNLISTED_KEY + (f" & ~{one_of(map(literal, listed))}" if listed else "")
        start = self._writer.markup(self._format.key_start)
        return self._writer.rule(f"{start} {self._writer.terminal(key)} {self._value('', schema)}")

    def _value(self, before: str, schema: Any) -> str:
        writer = self._writer
        format = self._format
        root = self._tool.parameters
        string = raw_string(schema, root) if format.has_raw_strings else None
        if string is None:
            prepared = prepare_schema(standalone(schema, root), self._tool.place, lenient=not self._tool.strict)
            value = writer.include({"json_schema": prepared})
            return f"{writer.markup(before + format.value_start)} {value} {writer.markup(format.value_end)}"
        options = [f"{writer.markup(before + format.string_start)} {self._raw_string(string)}"]
        # Where strings look like other values, free text already includes the word null.
        if string.is_nullable and format.value_start != format.string_start:
            options.append(f"{writer.markup(before + format.value_start + 'null' + format.value_end)}")
        return one_of(options)

    def _raw_string(self, string: RawString) -> str:
        writer = self._writer
        end = self._format.string_end
        tag = end.strip()
        has_null = string.is_nullable and self._format.value_start == self._format.string_start
        if string.choices is not None:
            if any(tag in choice for choice in string.choices):
                raise self._refusal(f"a value with {tag} in it")
            choices = [*string.choices, "null"] if has_null else string.choices
            return one_of(writer.text_then_markup(choice, end) for choice in choices)
        repeat = f"{{{string.min_length},{'' if string.max_length is None else string.max_length}}}"
        text = f"(/(?s:.){repeat}/ & ~(TEXT {literal(tag)} TEXT))"
        if has_null:
            text = f'({text} | "null")'
        padding = literal(end[: end.index(tag)])
        # A model may leave out the line break before the tag, unless that could hide a string that is too short.
        text += f" {padding}" + ("" if string.min_length else "?")
        if writer.has_token(tag):
            return f"{writer.terminal(text)} {writer.markup(tag)}"
        return writer.terminal(f"{text} {literal(tag)}")

    def _refusal(self, what: str) -> RequestError:
        place = self._tool.place
        return RequestError(f"{place} has {what}, which this model's format of calls cannot enforce.", "tools")
