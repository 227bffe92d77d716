"""Writes the one llguidance grammar that an answer follows: a thought, and then a structured output or tool calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from common_engine.frontend.grammar.json_schema import finish_schema, prepare_schema
from common_engine.frontend.grammar.lark import LarkWriter, literal, one_of
from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.output.message import OutputStructure
from common_engine.frontend.output.parser import trigger_in_thought
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.frontend.tools.grammar import ToolGrammar
from common_engine.support.errors import RequestError, brief, first_line

_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|\??start[ \t]*:(?!:=))", re.MULTILINE)
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
# vLLM's other options, each with the values that ask for what happens anyway.
_OPTIONS = {"disable_any_whitespace": (True, False), "disable_fallback": (True, False)}


@dataclass(frozen=True)
class Grammar:
    draft: str  # a `GrammarChecker` makes it the definition that engines take
    param: str  # the field to blame if it does not compile
    shape: OutputStructure  # of an answer under this grammar


def build_grammar(structured: Any, shape: OutputStructure, tokenizer: Tokenizer, param: str) -> Grammar | None:
    """`structured` is vLLM's `structured_outputs`, and `param` is the field that it came from."""
    output = None if structured is None else _output_grammar(structured, param)
    use = shape.tool_use
    if not output and not (use and use.guided):
        return None
    writer = LarkWriter(tokenizer, shape.markers)
    calls = ToolGrammar(writer, use) if use else None
    content_start = writer.spell(shape.format.content_start)
    is_structured = bool(output and not (use and use.required))
    if calls and use and use.required:
        answer = calls.calls()
    elif output:
        answer = f"{content_start} {writer.include(output)}" + (f" | {calls.calls()}" if calls else "")
    else:
        assert calls
        answer = _text_or_calls(writer, calls, shape)
    shape = replace(
        shape,
        thinking="over" if shape.thinking == "tolerated" else shape.thinking,
        tool_use=use and replace(use, guided=True),
        is_structured=is_structured,
    )
    draft = writer.finish(_after_thought(writer, writer.rule(answer), calls, shape))
    return Grammar(draft, param if is_structured else "tools", shape)


def _text_or_calls(writer: LarkWriter, calls: ToolGrammar, shape: OutputStructure) -> str:
    format = shape.format
    if not format.content_start:
        return calls.text_or_calls(may_start_with_call=True)
    content_start = writer.spell(format.content_start)
    content_end = f"{one_of(map(writer.spell, format.other_markup))}?" if format.other_markup else ""
    return f"{content_start} {calls.text_or_calls(may_start_with_call=False)} {content_end} | {calls.calls()}"


def _after_thought(writer: LarkWriter, answer: str, calls: ToolGrammar | None, shape: OutputStructure) -> str:
    if shape.thinking == "over":
        return answer
    thought = f'{writer.text_through(shape.format.reasoning_end)} ("\\n" | "\\n\\n")? {answer}'
    if calls and (trigger := trigger_in_thought(shape)):
        thought += f" | {calls.calls_after_text(trigger)}"
    if shape.thinking == "open":
        return thought
    return f'"\\n"? {writer.spell(shape.format.reasoning_start)} ({thought}) | {answer}'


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
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(literal, value))}"}
    if not (value and isinstance(value, str)):
        raise RequestError(f"{where} must be a string, and not empty.", where)
    if kind == "regex":
        from llguidance import regex_to_lark

        return {"lark_grammar": f"start: /{regex_to_lark(value, 'dw')}/"}
    return {"lark_grammar" if _LARK_START.search(value) else "gbnf": value}
