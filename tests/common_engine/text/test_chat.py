import pytest

from common_engine.checkpoint import Checkpoint
from common_engine.config import ModelSettings
from common_engine.errors import RequestError, StartupError
from common_engine.text import tool_formats
from common_engine.text.chat import Chat
from common_engine.text.frontend import Frontend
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


@pytest.fixture
def render(tiny_model):
    def render(template=None, messages=HELLO, **fields):
        frontend = Frontend(Checkpoint.open(ModelSettings(model=str(tiny_model))), template)
        return frontend.render_chat(Chat(messages=messages, **fields))

    return render


@pytest.mark.parametrize("name", ["HERMES", "LLAMA3", "MISTRAL", "MISTRAL_ARGS"])
def test_the_template_decides_the_format_and_renders_parallel_calls(render, name):
    prompt = render(getattr(templates, name), HISTORY, tools=TOOLS)
    assert prompt.shape.tool_use.format is getattr(tool_formats, name)
    assert "You can call" not in prompt.text
    assert '\\"' not in prompt.text  # the arguments reached the template as an object
    assert [prompt.text.count(word) for word in ("The time.", "Rain", "Noon", "Oslo")] == [1, 1, 1, 2]


@pytest.mark.parametrize(("template", "first_role"), [(None, "system"), (templates.NO_SYSTEM_ROLE, "user")])
def test_tools_are_described_for_a_template_that_ignores_them(render, template, first_role):
    text = render(template, HISTORY, tools=TOOLS).text
    assert f"<|turn|>{first_role}\nYou can call these functions" in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n<tool_call>' in text
    assert "<|turn|>user\nThe function returned: Rain\nThe function returned: Noon</s>" in text


def test_the_users_system_prompt_is_kept_and_developer_means_system(render):
    text = render(None, [{"role": "developer", "content": "Be brief."}, *HELLO], tools=TOOLS).text
    assert "<|turn|>system\nBe brief.\n\nYou can call" in text


@pytest.mark.parametrize("template", [None, templates.HERMES])
def test_tool_choice_none_hides_the_tools(render, template):
    assert render(template, tools=TOOLS, tool_choice="none") == render(template)


@pytest.mark.parametrize(
    ("variables", "thinking"), [({}, "expected"), ({"open": True}, "open"), ({"enable_thinking": False}, "over")]
)
def test_the_prompts_ending_says_whether_a_thought_is_open(render, variables, thinking):
    assert render(templates.THINKING, variables=variables).shape.thinking == thinking


def test_a_final_message_can_be_continued(render):
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    assert render(None, messages, continue_final_message=True).text.endswith("<|turn|>assistant\nWell, ")
    messages[1]["content"] = "<think>\nLet me"
    assert render(None, messages, continue_final_message=True).shape.thinking == "open"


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
