"""Writes the one llguidance grammar that an answer follows: a thought, and then a structured output or tool calls."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from common_engine.errors import RequestError, brief, first_line
from common_engine.text.answer import END_THINK, THINK, AnswerShape
from common_engine.text.json_values import checked_json
from common_engine.text.schemas import finish_schema, prepare_schema
from common_engine.text.tokenizer import Tokenizer
from common_engine.text.tool_formats import PYTHON_TAG
from common_engine.text.tools import ToolUse

# Text that cannot begin a call. Without this way out, a model that wants to go on talking could only call again.
_PROSE = r"/\s{0,4}[^\s<{\[\],;](?s:.*)/"
_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|\??start[ \t]*:(?!:=))", re.MULTILINE)
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
# vLLM's other options, each with the values that ask for what happens anyway.
_OPTIONS = {"disable_any_whitespace": (True, False), "disable_fallback": (True, False)}


@dataclass(frozen=True)
class Grammar:
    draft: str  # a `GrammarChecker` makes it the definition that engines take
    param: str  # the field to blame if it does not compile
    shape: AnswerShape  # of an answer under this grammar


def build_grammar(structured: Any, shape: AnswerShape, tokenizer: Tokenizer, param: str) -> Grammar | None:
    """`structured` is vLLM's `structured_outputs`, and `param` is the field that it came from."""
    output, use = None if structured is None else _output_grammar(structured, param), shape.tool_use
    if not output and not (use and use.guided):
        return None
    writer = _Writer(tokenizer, shape)
    if use and use.required:
        answer, param = writer.calls(use), "tools"
    elif output:
        answer = writer.include(output) + (f" | {writer.calls(use)}" if use else "")
    else:
        assert use
        answer, param = writer.text_or_calls(use), "tools"
    thinking = "over" if shape.thinking == "tolerated" else shape.thinking
    return Grammar(writer.finish(answer), param, AnswerShape(thinking, use and replace(use, guided=True)))


def finish_draft(draft: str) -> str:
    """Translating a schema or GBNF can take minutes, so only a checker's process does it."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    definition = json.loads(draft)
    for part in (part for part in definition["grammars"] if "json_schema" in part):
        part["json_schema"] = finish_schema(part["json_schema"])
    for part in (part for part in definition["grammars"] if "gbnf" in part):
        try:
            part["lark_grammar"] = gbnf_to_lark(part.pop("gbnf"))
        except Exception as error:
            raise RequestError(f"it is neither Lark nor GBNF: {first_line(error)[:300]}") from None
    return json.dumps(definition)


def _output_grammar(structured: Any, param: str) -> dict[str, Any]:
    if not isinstance(structured, Mapping):
        raise RequestError(f"{param} must be an object with one of: {', '.join(_KINDS)}.", param)
    given = {key: value for key, value in structured.items() if value is not None and value is not False}
    for key in given.keys() - _KINDS:
        if given.pop(key) not in _OPTIONS.get(key, ()):
            raise RequestError(f"{param} has {brief(key)}, which is not supported.", param)
    if len(given) != 1:
        raise RequestError(f"{param} must have exactly one of: {', '.join(_KINDS)}.", param)
    ((kind, value),) = given.items()
    where = f"{param}.{kind}" if param == "structured_outputs" else param
    if kind in ("json", "json_object"):
        return {"json_schema": prepare_schema(value if kind == "json" else {"type": "object"}, where)}
    checked_json(value, where)
    if kind == "choice":
        if not (value and isinstance(value, list) and all(isinstance(option, str) for option in value)):
            raise RequestError(f"{where} must be a list of strings, and not empty.", where)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, value))}"}
    if not (value and isinstance(value, str)):
        raise RequestError(f"{where} must be a string, and not empty.", where)
    if kind == "regex":
        from llguidance import regex_to_lark

        return {"lark_grammar": f"start: /{regex_to_lark(value, 'dw')}/"}
    return {"lark_grammar" if _LARK_START.search(value) else "gbnf": value}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class _Writer:
    def __init__(self, tokenizer: Tokenizer, shape: AnswerShape) -> None:
        self._shape = shape
        self._tokens = {marker: tokenizer.added_id(marker) for marker in shape.markers}
        self._rules = ["TEXT: /(?s:.*)/"]
        self._included: list[dict[str, Any]] = []

    def finish(self, answer: str) -> str:
        thought = ""
        if self._shape.thinking == "open":
            thought = f'{self._text_through(END_THINK)} "\\n\\n"? '
        elif self._shape.thinking == "expected":
            thought = f'({self._spell([THINK])} {self._text_through(END_THINK)} "\\n\\n"?)? '
        main = {"name": "main", "lark_grammar": "\n".join([f"start: {thought}({answer})", *self._rules])}
        return json.dumps({"grammars": [main, *self._included]})

    def include(self, grammar: dict[str, Any]) -> str:
        self._included.append({"name": f"part{len(self._included)}", **grammar})
        return f"@{self._included[-1]['name']}"

    def calls(self, use: ToolUse) -> str:
        opener = self._spell([use.format.opener]) if use.format.opener else f"{self._spell([PYTHON_TAG])}?"
        return f"{opener} {self._after_opener(use)}"

    def text_or_calls(self, use: ToolUse) -> str:
        if use.format.opener:
            return f"TEXT | {self._text_through(use.format.opener)} {self._after_opener(use)}"
        self._rules.append(r"NO_CALL: TEXT & ~/\s*(\{|<\|python_tag\|>|<think>)(?s:.*)/")
        return f"NO_CALL | {self.calls(use)}"

    def _after_opener(self, use: ToolUse) -> str:
        calls = []
        for tool in use.tools.values():
            before, after = use.format.around_arguments(tool.name)
            schema = prepare_schema(tool.parameters, "tools", lenient=not tool.strict)
            calls.append(f"{self._spell(before)} {self.include({'json_schema': schema})} {self._spell(after)}")
        self._rules.append(f"call: {' | '.join(calls)}")
        more = f"({self._spell(use.format.between)} call)*" if use.parallel else ""
        return f"{self._spell(use.format.lead)} call {more} {self._spell(use.format.tail)} {_PROSE}?"

    def _text_through(self, marker: str) -> str:
        """A marker that has a token can still be spelt out, and the parser takes either."""
        rule = f"spelt{len(self._rules)}"
        self._rules.append(f"{rule}[lazy]: TEXT {_literal(marker)}")
        return rule if self._tokens[marker] is None else f"({rule} | TEXT {self._spell([marker])})"

    def _spell(self, pieces: Iterable[str]) -> str:
        tokens = ((piece, self._tokens.get(piece)) for piece in pieces)
        return " ".join(_literal(piece) if token is None else f"<[{token}]>" for piece, token in tokens)
