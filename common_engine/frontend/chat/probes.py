"""Finds out which conversations a chat template can render, by rendering small ones through it."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Literal

from common_engine.frontend.chat.messages import Message
from common_engine.frontend.chat.template import ChatTemplate, TemplateTraits, fit_messages

# Each of these words is looked for in what a template renders, so no template may have them in its own text.
QUESTION = "qzquestion"
CONTENT = "qzcontent"
NAMES = ("qzfirst", "qzsecond")
CALL_IDS = ("qzid0000a", "qzid0000b")
ARGUMENTS = {"qzkeya": "qztexta", "qzkeyb": "qztextb", "qzkeyc": 7431, "qzkeyd": 8642}
_LONG_ID = "call_0123456789abcdef"
_OTHER = "qzother"
_RESULT = "qzresult"
_PROPERTIES = {
    key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
    for key, value in ARGUMENTS.items()
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(ARGUMENTS)[:1]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]


def message(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def message_with_calls(num_calls: int, ids: tuple[str, ...] = CALL_IDS, **fields: Any) -> Message:
    """Returns an assistant's message with one or two calls."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": ARGUMENTS}}
        for call_id, name in zip(ids[:num_calls], NAMES, strict=False)
    ]
    return message("assistant", "", tool_calls=calls) | fields


USER = message("user", QUESTION)


@dataclass(frozen=True)
class Probe:
    """Renders conversations through a template, in the form that is known so far to suit it."""

    template: ChatTemplate
    traits: TemplateTraits
    tools: list[Any] | None

    def with_traits(self, **traits: Any) -> "Probe":
        return dataclasses.replace(self, traits=dataclasses.replace(self.traits, **traits))

    def render(self, messages: list[Message], **options: Any) -> str:
        """Returns the prompt, or '' if the template rejects the conversation."""
        return self.template.try_render(fit_messages(messages, self.traits), {"tools": self.tools, **options})

    def shows(self, messages: list[Message], *words: str) -> bool:
        """Whether the rendered conversation contains all the words."""
        text = self.render(messages, add_generation_prompt=messages[-1]["role"] != "assistant")
        return all(word in text for word in words)

    def after_question(self, *messages: Message, **options: Any) -> str:
        """Returns what the template writes after the user's question: with no messages, the generation prompt."""
        text = self.render([USER, *messages], add_generation_prompt=not messages, **options)
        return text.rpartition(QUESTION)[2] if QUESTION in text else ""

    def default_system_prompt(self) -> str:
        """Returns the system prompt that the template writes if the chat has none. It may hold today's date."""
        before, found, after = self.render([message("system", CONTENT), USER]).partition(CONTENT)
        text = self.render([USER])
        is_in_its_place = found and text.startswith(before) and text.endswith(after)
        return text[len(before) : len(text) - len(after)] if is_in_its_place else ""


def probe_template(template: ChatTemplate, *, with_tools: bool) -> Probe:
    """Returns a probe with the template's traits, and with the value of `tools` that the template accepts."""
    # A template that loops over `tools` unconditionally needs an empty list in place of None.
    for tools in [TOOLS, None, []] if with_tools else [None, []]:
        probe = _with_content_traits(Probe(template, TemplateTraits(), tools))
        if probe.shows([USER], QUESTION):
            probe = probe.with_traits(shows_tools=bool(tools) and probe.shows([USER], NAMES[0]))
            return _with_call_traits(_with_role_traits(probe))
    # The template needs variables that only a request can give, so it gets each chat unchanged.
    return Probe(template, TemplateTraits(shows_tools="tools" in template.source), None)


def _with_content_traits(probe: Probe) -> Probe:
    conversations = {
        "user": [message("user", CONTENT)],
        "system": [message("system", CONTENT), USER],
        "assistant": [USER, message("assistant", CONTENT), USER],
    }
    for role, messages in conversations.items():
        with_parts = probe.with_traits(roles_with_parts=probe.traits.roles_with_parts | {role})
        if not probe.shows(messages, CONTENT) and with_parts.shows(messages, CONTENT):
            probe = with_parts
    if "user" in probe.traits.roles_with_parts:
        probe = probe.with_traits(roles_with_parts=probe.traits.roles_with_parts | {"developer", "tool"})
    parts = [{"type": "text", "text": text} for text in (CONTENT, _OTHER)]
    text = probe.template.try_render([message("user", parts)], {"tools": probe.tools})
    is_dumped = f"'{CONTENT}'" in text or f'"{CONTENT}"' in text
    return probe.with_traits(reads_parts=CONTENT in text and _OTHER in text and not is_dumped)


def _with_role_traits(probe: Probe) -> Probe:
    system = message("system", CONTENT)
    second = message("system", _OTHER)
    reply = message("assistant", "Yes.")
    system_messages: Literal["none", "first", "leading", "anywhere"] = "anywhere"
    if not probe.shows([system, USER], CONTENT):
        system_messages = "none"
    elif not probe.shows([system, second, USER], CONTENT, _OTHER):
        system_messages = "first"
    elif not probe.shows([system, USER, reply, second, USER], CONTENT, _OTHER):
        system_messages = "leading"
    # A template that prints any role shows this one too, though its model has never seen it.
    names_developer = any(f"{quote}developer{quote}" in probe.template.source for quote in "'\"")
    return probe.with_traits(
        system_messages=system_messages,
        has_developer_role=names_developer and probe.shows([message("developer", CONTENT), USER], CONTENT),
        alternates=not probe.shows([message("user", CONTENT), USER], CONTENT, QUESTION),
    )


def _with_call_traits(probe: Probe) -> Probe:
    value = ARGUMENTS["qzkeya"]
    assert isinstance(value, str)
    history = [USER, message_with_calls(1)]
    as_text = probe.with_traits(arguments_as_text=True)
    prints_a_dict = repr(ARGUMENTS) in probe.render(history) and json.dumps(ARGUMENTS) in as_text.render(history)
    if prints_a_dict or not probe.shows(history, value):
        probe = as_text
    if not probe.shows(history, value):
        # A template may print any role, so results count as shown only if it also offers the model tools.
        shows_results = probe.shows([USER, message("assistant", "Yes."), message("tool", _RESULT)], _RESULT)
        return probe.with_traits(shows_calls=False, shows_results=shows_results and probe.traits.shows_tools)

    with_long_id = [USER, message_with_calls(1, (_LONG_ID,))]
    if NAMES[0] not in probe.after_question(message_with_calls(1)):
        probe = probe.with_traits(call_ids="named")
    elif not probe.shows(with_long_id, value):
        probe = probe.with_traits(call_ids="short")
    result = message("tool", _RESULT, tool_call_id=CALL_IDS[0], name=NAMES[0])
    shows_results = probe.shows([*history, result], _RESULT)
    if shows_results and not probe.shows([*with_long_id, result | {"tool_call_id": _LONG_ID}], _RESULT):
        probe = probe.with_traits(call_ids="short")
    one_call_each = probe.render([USER, message_with_calls(2)]).count(value) < 2
    return probe.with_traits(shows_results=shows_results, one_call_each=one_call_each)
