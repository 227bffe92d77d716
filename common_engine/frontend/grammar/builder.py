"""Builds the one llguidance grammar of a request: its reasoning, and then a structured output or tool calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from common_engine.frontend.grammar.lark import LarkWriter, literal, one_of
from common_engine.frontend.grammar.tool_calls import ToolGrammar
from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.schema.translator import finish_schema, prepare_schema
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.errors import RequestError, brief, first_line

_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|\??start[ \t]*:(?!:=))", re.MULTILINE)
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
# These are vLLM's other options, each with the values that are accepted because they change nothing here.
_OPTIONS = {"disable_any_whitespace": (True, False), "disable_fallback": (True, False)}


@dataclass(frozen=True)
class Grammar:
    # A `GrammarChecker` translates this first form into the definition that engines compile.
    source: str
    # An error names this request field if the grammar does not compile.
    param: str
    # The output has this structure when it is generated under the grammar.
    structure: OutputStructure


def build_grammar(structured: Any, structure: OutputStructure, tokenizer: Tokenizer, param: str) -> Grammar | None:
    """Returns None if no grammar is needed. `structured` is vLLM's `structured_outputs`, from the field `param`."""
    output = None if structured is None else _output_grammar(structured, param)
    tool_use = structure.tool_use
    if not output and not (tool_use and tool_use.has_grammar):
        return None
    writer = LarkWriter(tokenizer, structure.markers)
    calls = ToolGrammar(writer, tool_use) if tool_use else None
    content_start = writer.markup(structure.format.content_start)
    is_structured = bool(output and not (tool_use and tool_use.required))
    if calls and tool_use and tool_use.required:
        body = calls.calls()
    elif output:
        body = f"{content_start} {writer.include(output)}"
        if calls:
            body += f" | {calls.calls()}"
    else:
        assert calls
        body = _text_or_calls(writer, calls, structure)
    structure = replace(
        structure,
        reasoning="over" if structure.reasoning == "tolerated" else structure.reasoning,
        tool_use=replace(tool_use, has_grammar=True) if tool_use else None,
        is_structured=is_structured,
    )
    source = writer.finish(_with_reasoning(writer, writer.rule(body), calls, structure))
    return Grammar(source, param if is_structured else "tools", structure)


def _text_or_calls(writer: LarkWriter, calls: ToolGrammar, structure: OutputStructure) -> str:
    format = structure.format
    if not format.content_start:
        return calls.text_or_calls(may_start_with_call=True)
    content_start = writer.markup(format.content_start)
    content_end = f"{one_of(map(writer.markup, format.other_markup))}?" if format.other_markup else ""
    return f"{content_start} {calls.text_or_calls(may_start_with_call=False)} {content_end} | {calls.calls()}"


def _with_reasoning(writer: LarkWriter, body: str, calls: ToolGrammar | None, structure: OutputStructure) -> str:
    """Returns an expression for `body`, after the unconstrained reasoning that may or must come first."""
    if structure.reasoning == "over":
        return body
    reasoning = f'{writer.text_through(structure.format.reasoning_end)} ("\\n" | "\\n\\n")? {body}'
    if calls and structure.trigger_in_reasoning:
        reasoning += f" | {calls.calls_after_text(structure.trigger_in_reasoning)}"
    if structure.reasoning == "open":
        return reasoning
    return f'"\\n"? {writer.markup(structure.format.reasoning_start)} ({reasoning}) | {body}'


def translate_grammar(source: str) -> str:
    """Translates a grammar's schemas and GBNF. That can take minutes, so only a checker's process does it."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    definition = json.loads(source)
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
    kind, value = given.popitem()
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
