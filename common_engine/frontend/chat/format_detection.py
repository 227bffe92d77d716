"""Detects how a model writes reasoning and tool calls, by rendering samples of them through its chat template.

The samples' names and values are known, so the text between them is the format. For a template that renders neither,
a short table of known markers is consulted. The name of one of vLLM's parsers overrides both.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from common_engine.frontend.chat import probes as chat_probes
from common_engine.frontend.chat.known_formats import (
    HARMONY,
    HARMONY_OUTPUT,
    HERMES,
    KNOWN_OUTPUT_FORMATS,
    OUTPUT_FORMATS_BY_PARSER,
    TOOL_FORMATS_BY_MARKER,
    TOOL_FORMATS_BY_PARSER,
)
from common_engine.frontend.chat.messages import Message
from common_engine.frontend.chat.probes import ARGUMENTS, CALL_IDS, CONTENT, NAMES, Probe, message, message_with_calls
from common_engine.frontend.output.parser import AssistantMessage, OutputFormat, OutputParser, OutputStructure
from common_engine.frontend.tools.definitions import read_tool_use
from common_engine.frontend.tools.formats import ParameterFormat, ToolFormat
from common_engine.frontend.tools.markup import CALL_ID, CALL_NUMBER, common_prefix, common_suffix, elements, tags
from common_engine.support.errors import StartupError, brief

_REASONING = "qzthought"
_THINKING_ON = {"enable_thinking": True, "thinking": True}


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    for flag, name, known_names in (
        ("--tool-call-parser", tool_call_parser, TOOL_FORMATS_BY_PARSER),
        ("--reasoning-parser", reasoning_parser, OUTPUT_FORMATS_BY_PARSER),
    ):
        if name is not None and name not in known_names:
            raise StartupError(
                f"{flag} is {brief(name)}. Drop it, so that the format is learned from the chat template, "
                f"or choose from {', '.join(known_names)}."
            )


def detect_output_format(probe: Probe, parser_name: str | None) -> tuple[OutputFormat, bool]:
    """Returns the markup around reasoning and content, and whether the model is known to reason."""
    if parser_name:
        known: OutputFormat | None = OUTPUT_FORMATS_BY_PARSER[parser_name]
    else:
        known = _rendered_reasoning(probe) or _named_reasoning(probe)
    format = known or OutputFormat()
    before, _, after = probe.after_question(message("assistant", CONTENT)).partition(CONTENT)
    prompt = _without_reasoning(probe.after_question(), format)
    before = _without_reasoning(before, format)
    content_start = before[len(prompt) :].lstrip() if prompt and before.startswith(prompt) else ""
    if content_start == HARMONY_OUTPUT.content_start:
        format = dataclasses.replace(format, content_start=content_start, other_markup=HARMONY_OUTPUT.other_markup)
    elif content_start and not format.content_start:
        content_end = tags(after)[:1] if tags(content_start) else []
        format = dataclasses.replace(format, content_start=content_start, other_markup=tuple(content_end))
    return format, known is not None


def detect_tool_format(probe: Probe, output_format: OutputFormat, parser_name: str | None) -> ToolFormat:
    own_format = _templates_tool_format(probe, output_format)
    if parser_name is None:
        return own_format
    # The template's form of the named format is kept, because it has the spacing that the model was trained on.
    named_formats = TOOL_FORMATS_BY_PARSER[parser_name]
    samples = (format.write([(NAMES[0], ARGUMENTS)]) for format in named_formats)
    return own_format if any(_parses_back(own_format, sample, 1) for sample in samples) else named_formats[0]


def _templates_tool_format(probe: Probe, output_format: OutputFormat) -> ToolFormat:
    """Returns the format in which the template renders calls, or else a known one that it names, or else Hermes."""
    if output_format.content_start == HARMONY_OUTPUT.content_start:
        return HARMONY
    if probe.traits.shows_calls:
        rendered = _rendered_tool_format(probe, output_format)
        if rendered:
            return rendered
    if probe.traits.shows_tools:
        text = probe.render([chat_probes.USER]) + probe.template.source
        for marker, known in TOOL_FORMATS_BY_MARKER.items():
            if marker in text:
                return known
        for marker, known in TOOL_FORMATS_BY_MARKER.items():
            if probe.template.tokenizer.added_id(marker) is not None:
                return known
    return HERMES


def _messages_with_reasoning() -> Iterator[Message]:
    """Templates take reasoning under one of several names, some only beside a call, and some as a content part."""
    fields: dict[str, Any] = {"reasoning_content": _REASONING, "reasoning": _REASONING, "thinking": _REASONING}
    yield message("assistant", CONTENT, **fields)
    yield message_with_calls(1, **fields)
    yield message("assistant", [{"type": "thinking", "thinking": _REASONING}, {"type": "text", "text": CONTENT}])
    blocks = [{"type": "thoughts", "text": _REASONING}, {"type": "response", "text": CONTENT}]
    yield message("assistant", {"blocks": blocks})


def _rendered_reasoning(probe: Probe) -> OutputFormat | None:
    """Returns the markers that the template writes around reasoning, if it renders any."""
    prompt = probe.after_question(**_THINKING_ON)
    for sample in _messages_with_reasoning():
        before, found, after = probe.after_question(sample, **_THINKING_ON).partition(_REASONING)
        if not found or before.endswith(("'", '"')):  # A template that knows no parts prints their list.
            continue
        shared = common_prefix(before, prompt)
        start = before[len(shared) :].strip() or prompt[len(shared) :].strip()
        if not start and tags(before):  # The generation prompt opens the reasoning.
            start = before[before.rindex(tags(before)[-1]) :].strip()
        end = _reasoning_end(probe, re.split(f"{CONTENT}|{NAMES[0]}", after)[0], shared)
        if start and end:
            return OutputFormat(start, end)
    return None


def _reasoning_end(probe: Probe, after_reasoning: str, prompt: str) -> str:
    """Returns the markup between the reasoning and the content, less the markup that starts content in any case."""
    found = tags(after_reasoning)
    if not found:
        return after_reasoning.strip()
    before_content = probe.after_question(message("assistant", CONTENT)).partition(CONTENT)[0]
    content_start = before_content.removeprefix(prompt).strip()
    if tags(content_start) and found[0] not in content_start and after_reasoning.rstrip().endswith(content_start):
        return after_reasoning.rstrip().removesuffix(content_start).strip()
    return after_reasoning[: after_reasoning.index(found[0]) + len(found[0])].strip()


def _named_reasoning(probe: Probe) -> OutputFormat | None:
    """Looks for known markers, which a template may only name, in its system prompt or to strip old reasoning."""
    for format in KNOWN_OUTPUT_FORMATS:
        if format.reasoning_end in probe.template.source or format.reasoning_start in probe.template.source:
            return format
    for format in KNOWN_OUTPUT_FORMATS:
        if probe.template.tokenizer.added_id(format.reasoning_start) is not None:
            return format
    return None


def _without_reasoning(text: str, format: OutputFormat) -> str:
    """Strips the markers of the empty reasoning that a template may write, or the one marker if it writes only one."""
    if len(elements(format.reasoning_end)) > 1:  # An end of several elements also ends other messages.
        return text
    markers = f"{re.escape(format.reasoning_start)}|{re.escape(format.reasoning_end)}"
    return re.sub(rf"\s*({markers})\s*", "", text).rstrip(" ")


def _rendered_calls(probe: Probe, output_format: OutputFormat, calls: Message) -> str:
    """Returns the text that a model writes for a message with calls, without the message's header and end."""
    before_content, _, after_content = probe.after_question(message("assistant", CONTENT)).partition(CONTENT)
    text = probe.after_question(calls)
    for call_id in CALL_IDS:
        text = text.replace(call_id, CALL_ID)
    lead, name, rest = text.partition(NAMES[0])
    if output_format.reasoning_end in lead and len(elements(output_format.reasoning_end)) == 1:
        lead = lead.rpartition(output_format.reasoning_end)[2]
    else:
        header = before_content.rstrip().removesuffix(output_format.content_start.rstrip())
        lead = lead[len(common_prefix(lead, header)) :]
    tokenizer = probe.template.tokenizer
    message_ends = {*tags(after_content), *map(tokenizer.id_to_token, tokenizer.eos_token_ids)}
    last_value = max(rest.rfind(str(ARGUMENTS["qzkeyd"])), 0)
    ends = [rest.find(tag, last_value) for tag in tags(rest[last_value:]) if tag in message_ends]
    rest = rest[: min(ends)] if ends else rest.removesuffix(after_content)
    return lead.lstrip() + name + rest.rstrip()


def _rendered_tool_format(probe: Probe, output_format: OutputFormat) -> ToolFormat | None:
    """Derives a format from rendered calls. It is returned only if the parser can read those calls back with it."""
    num_calls = 1 if probe.traits.one_call_each else 2
    text = _rendered_calls(probe, output_format, message_with_calls(num_calls))
    format = _format_of_json_arguments(text, num_calls)
    if format is None:
        format = _format_of_parameters(text, num_calls)
    if format is None:
        return None
    format = _with_variants(_with_call_numbers(format))
    if not format.triggers and format.separator and not format.json_keys and not format.parameters:
        # The generation prompt ends with the first call's opening, which the model writes itself after any text.
        format = dataclasses.replace(format, openings=(*format.openings, format.separator))
    return _with_unquoted_values(format) if _parses_back(format, text, num_calls) else None


def _with_unquoted_values(format: ToolFormat) -> ToolFormat:
    """Llama 4's template for Python-style calls quotes even a number or a list, and the model does not."""
    parameters = format.parameters
    if parameters is None or (parameters.value_start, parameters.value_end) != ('="', '"'):
        return format
    return dataclasses.replace(format, parameters=dataclasses.replace(parameters, value_start="=", value_end=""))


def _between(text: str, patterns: list[str]) -> list[str] | None:
    """Returns the texts before, between and after the first matches of the patterns, or None if one is missing."""
    gaps = []
    for pattern in patterns:
        match = re.search(pattern, text)
        if not match:
            return None
        gaps.append(text[: match.start()])
        text = text[match.end() :]
    return [*gaps, text]


def _format_of_json_arguments(text: str, num_calls: int) -> ToolFormat | None:
    """Returns the format if the text has each call's arguments as one JSON object."""
    arguments = r"\s*".join(map(re.escape, elements(json.dumps(ARGUMENTS))))
    gaps = _between(text, [pattern for name in NAMES[:num_calls] for pattern in (name, arguments)])
    if gaps is None:
        return None
    opening = gaps[0]
    name_end = gaps[1]
    name_key = re.search(r'\{[^{}]*"(\w+)"\s*:\s*"$', opening)
    arguments_key = re.fullmatch(r'"\s*,[^{}]*"(\w+)"\s*:\s*', name_end)
    json_keys = (name_key[1], arguments_key[1]) if name_key and arguments_key else None
    separator = gaps[2] if num_calls == 2 else None
    if separator is None and json_keys and opening.startswith("{"):
        separator = f"{gaps[-1]}; {opening}"  # Llama 3 writes several calls so, though its template takes only one.
    closing = _closing(opening, separator, gaps[-1])
    return ToolFormat(
        openings=(opening,), name_ends=(name_end,), separator=separator, closing=closing, json_keys=json_keys
    )


def _format_of_parameters(text: str, num_calls: int) -> ToolFormat | None:
    """Returns the format if the text has each call's arguments one by one.

    The sample has two strings and then two numbers, so each kind of value is seen with a key after it.
    """
    words = [str(word) for pair in ARGUMENTS.items() for word in pair]
    gaps = _between(text, [pattern for name in NAMES[:num_calls] for pattern in (name, *words)])
    if gaps is None:
        return None
    opening, after_name, string_start, after_string, _, _, value_start, after_value = gaps[:8]
    key_start = common_suffix(after_name, after_value)
    after_value = after_value.removesuffix(key_start)
    value_end = common_prefix(after_value, gaps[-1]).rstrip()
    parameter_separator = after_value[len(value_end) :]
    parameters = ParameterFormat(
        key_start=key_start,
        value_start=value_start,
        value_end=value_end,
        string_start=string_start,
        string_end=after_string.removesuffix(key_start).removesuffix(parameter_separator),
        separator=parameter_separator,
    )
    separator = gaps[9].removeprefix(value_end) if num_calls == 2 else None
    return ToolFormat(
        openings=(opening,),
        name_ends=(after_name.removesuffix(key_start),),
        separator=separator,
        closing=_closing(opening, separator, gaps[-1].removeprefix(value_end)),
        parameters=parameters,
    )


def _closing(opening: str, separator: str | None, ending: str) -> str:
    """If each call opens as the first does, each ends as the last does. Anything more belongs to the message's end."""
    if separator is not None and tags(opening) and separator.endswith(opening):
        return common_prefix(ending, separator.removesuffix(opening)).rstrip()
    return ending


def _with_call_numbers(format: ToolFormat) -> ToolFormat:
    """Replaces each small number that stands alone in the markup by `CALL_NUMBER`, since it counts the calls."""

    def numbered(markup: str) -> str:
        return re.sub(r"(?<![\w<|])[0-2](?![\w>|])", CALL_NUMBER, markup)

    return dataclasses.replace(
        format,
        openings=tuple(map(numbered, format.openings)),
        name_ends=tuple(map(numbered, format.name_ends)),
        separator=None if format.separator is None else numbered(format.separator),
        closing=numbered(format.closing),
    )


def _with_variants(format: ToolFormat) -> ToolFormat:
    """Adds the variants that models write besides their template's own form."""
    opening = format.openings[0]
    name_end = format.name_ends[0]
    opening_tags = tags(opening)
    # Llama 4's template writes these two tags around the message's content, and the model writes neither.
    opening = opening.removeprefix("<|python_start|><|python_end|>")
    if format.json_keys and opening.startswith("{"):
        openings = dict.fromkeys((opening, "<|python_tag|>" + opening, *format.openings))
        return dataclasses.replace(format, openings=tuple(openings))
    if format.parameters and len(opening_tags) == 2:  # The tag around a call is often left out.
        return dataclasses.replace(format, openings=(opening, opening[opening.rindex(opening_tags[1]) :]))
    before_id = tags(name_end.partition(CALL_ID)[0])
    if CALL_ID in name_end and before_id:
        # The server assigns call ids, so a model may write none.
        return dataclasses.replace(format, name_ends=(name_end, name_end.replace(before_id[-1] + CALL_ID, "")))
    return format


def _parses_back(format: ToolFormat, text: str, num_calls: int) -> bool:
    tool_use = read_tool_use(chat_probes.TOOLS, "auto", parallel=True, format=format)
    parser = OutputParser(OutputStructure(reasoning="over", tool_use=tool_use))
    parsed = AssistantMessage.of(parser.feed(text.replace(CALL_ID, CALL_IDS[0]), last=True))
    calls: list[tuple[str, Any]] = [(call.name, call.arguments) for call in parsed.calls]
    return calls == [(name, json.dumps(ARGUMENTS)) for name in NAMES[:num_calls]]
