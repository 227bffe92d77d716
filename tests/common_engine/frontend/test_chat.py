import pytest

from common_engine.frontend.chat.renderer import Chat
from common_engine.support.errors import RequestError, StartupError
from tests.support import templates
from tests.support.templates import TOOLS

HELLO = [{"role": "user", "content": "Hello"}]
CALLS = [
    {"id": "call_first", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
    {"id": "call_second", "type": "function", "function": {"name": "clock", "arguments": ""}},
]
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_first", "content": "Rain"},
    {"role": "tool", "tool_call_id": "call_second", "content": [{"type": "text", "text": "Noon"}]},
]


_PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_REFUSE = "{{ raise_exception('No') }}"
ONLY_THE_LAST_SYSTEM_MESSAGE = (
    "{% set system = messages | selectattr('role', 'eq', 'system') | list %}"
    "{% if system %}<system>{{ system[-1].content }}{% endif %}"
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
)
NO_SECOND_SYSTEM_MESSAGE = "{% for m in messages[1:] if m.role == 'system' %}" + _REFUSE + "{% endfor %}" + _PLAIN
# As in Mistral's templates, calls and their results are exempt from the rule that roles alternate.
_ALTERNATES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}" + _REFUSE + "{% endif %}{% endfor %}"
)


@pytest.fixture
def render(frontend_with):
    def render(template=None, messages=HELLO, **fields):
        return frontend_with(template).render_chat(Chat(messages=messages, **fields))

    return render


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("name", templates.CALL_FORMATS)
def test_a_template_renders_parallel_calls_and_their_results(render, name):
    text = render(templates.CALL_FORMATS[name], HISTORY, tools=TOOLS).text
    assert "You can call" not in text
    assert '\\"' not in text  # The arguments were not encoded twice.
    assert [text.count(word) for word in ("The time.", "Rain", "Noon", "Oslo", "clock")] == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("content", ["Hello there", [{"type": "text", "text": text} for text in ("Hello ", "there")]])
def test_a_template_that_loops_over_parts_gets_the_text(render, content):
    template = "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    messages = [
        message("system", "Be brief."),
        message("user", content),
        message("assistant", "Hi"),
        message("user", content),
    ]
    assert render(template, messages).text == "<system>Be brief.<user>Hello there<assistant>Hi<user>Hello there"


def test_parts_are_joined_for_a_template_that_takes_strings(render):
    assert render(_PLAIN, [message("user", [{"type": "text", "text": text} for text in "ab"])]).text == "<user>a\nb"


@pytest.mark.parametrize("own_tools", ["", _TOOLS], ids=["ignores tools", "shows tools"])
@pytest.mark.parametrize(
    "template",
    [ONLY_THE_LAST_SYSTEM_MESSAGE, NO_SECOND_SYSTEM_MESSAGE, templates.NO_SYSTEM_ROLE],
    ids=["prints the last", "refuses a second", "refuses any"],
)
def test_system_and_developer_messages_and_tools_are_all_kept(render, template, own_tools):
    messages = [message("system", "Be brief."), message("developer", "Use French."), *HELLO]
    messages += [message("assistant", "Salut"), message("system", "Be kind."), message("user", "Again")]
    text = render(own_tools + template, messages, tools=TOOLS).text
    words = ("Be brief.", "Use French.", "Be kind.", "The time.", "Hello", "Again")
    assert [text.count(word) for word in words] == [1] * len(words)


def test_neighbours_are_merged_only_if_roles_must_alternate(render):
    messages = [message("user", "One"), message("user", "Two")]
    assert render(_ALTERNATES + _PLAIN, messages).text == "<user>One\n\nTwo"
    assert render(_PLAIN, messages).text == "<user>One<user>Two"
    assert render(_ALTERNATES + _PLAIN, [message("assistant", "Hi"), *HELLO]).text == "<user><assistant>Hi<user>Hello"


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (_PLAIN, "The function returned: Noon\n\nThanks"),
        (templates.XML, "Noon</s><|turn|>assistant\nOK.</s><|turn|>user\nThanks</s><|turn|>assistant\n"),
    ],
    ids=["ignores tools", "shows tools"],
)
def test_the_user_can_speak_after_a_result_though_roles_must_alternate(render, template, ending):
    assert render(_ALTERNATES + template, [*HISTORY, message("user", "Thanks")], tools=TOOLS).text.endswith(ending)


def test_a_tool_needs_no_description_or_parameters_though_the_template_reads_them(render):
    template = (
        "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.type }}{% endfor %}" + _PLAIN
    )
    template += "{{ tools[0].function.name if tools }}"
    assert render(template, tools=[{"type": "function", "function": {"name": "ping"}}]).text == "object<user>Helloping"


def test_earlier_calls_are_written_in_the_format_that_a_template_only_asks_for(render):
    template = _TOOLS + "Write <function=name><parameter=key>" + _PLAIN
    text = render(template, HISTORY, tools=TOOLS).text
    assert "<assistant><tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>" in text


@pytest.mark.parametrize(("template", "first_role"), [(None, "system"), (templates.NO_SYSTEM_ROLE, "user")])
def test_tools_are_described_for_a_template_that_ignores_them(render, template, first_role):
    text = render(template, HISTORY, tools=TOOLS).text
    assert f"<|turn|>{first_role}\nYou can call these functions" in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n<tool_call>' in text
    assert "<|turn|>user\nThe function returned: Rain\nThe function returned: Noon</s>" in text


def test_a_templates_default_system_prompt_is_kept_beside_the_tools(render):
    template = "{% if messages[0].role != 'system' %}<system>You are Ada.{% endif %}" + _PLAIN
    assert render(template, tools=TOOLS).text.startswith("<system>You are Ada.\n\nYou can call")


def test_the_users_system_prompt_is_kept_and_developer_means_system(render):
    text = render(None, [{"role": "developer", "content": "Be brief."}, *HELLO], tools=TOOLS).text
    assert "<|turn|>system\nBe brief.\n\nYou can call" in text


@pytest.mark.parametrize("template", [None, templates.HERMES])
def test_tool_choice_none_hides_the_tools(render, template):
    assert render(template, tools=TOOLS, tool_choice="none") == render(template)


@pytest.mark.parametrize(
    ("variables", "state"), [({}, "expected"), ({"open": True}, "open"), ({"enable_thinking": False}, "over")]
)
def test_the_prompts_ending_says_whether_reasoning_is_open(render, variables, state):
    assert render(templates.THINKING, variables=variables).structure.reasoning == state


def test_a_final_message_can_be_continued(render):
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    assert render(None, messages, continue_final_message=True).text.endswith("<|turn|>assistant\nWell, ")
    messages[1]["content"] = "<think>\nLet me"
    assert render(None, messages, continue_final_message=True).structure.reasoning == "open"


def test_a_template_cannot_be_made_to_write_without_end(render):
    with pytest.raises(RequestError, match="limit of 33554432 characters"):
        render(
            "{% for m in messages %}{{ eos_token }}{% endfor %}", HELLO * 10_000, variables={"eos_token": "a" * 10**5}
        )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools[2]"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0]"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0]"),
        ({"variables": {"messages": []}}, "chat_template_kwargs"),
        ({"variables": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"variables": {"tokenize": True}}, "chat_template_kwargs"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0]"),
    ],
)
def test_bad_tools_and_options_are_refused_by_name(render, fields, param):
    with pytest.raises(RequestError) as refusal:
        render(**fields)
    assert refusal.value.param == param


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_reads_the_same_however_it_was_saved(render, tmp_path, encoding):
    (tmp_path / "t.jinja").write_text(templates.HERMES + "\n", encoding, newline="\r\n")
    assert render(str(tmp_path / "t.jinja")) == render(templates.HERMES)
    with pytest.raises(StartupError, match="Check --chat-template"):
        render(str(tmp_path / "missing.jinja"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_of_unusual_symbols_is_read_exactly(render, tmp_path, encoding):
    symbols = "◁▁\uff5cé▷世\x01🙂" * 200
    (tmp_path / "t.jinja").write_text(symbols + _PLAIN, encoding)
    assert render(str(tmp_path / "t.jinja")).text == symbols + "<user>Hello"


def test_a_template_file_in_a_legacy_encoding_is_refused(render, tmp_path):
    (tmp_path / "t.jinja").write_text("Répondez en français. " + _PLAIN, "latin-1")
    with pytest.raises(StartupError, match="it is not UTF-8"):
        render(str(tmp_path / "t.jinja"))
