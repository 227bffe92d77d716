"""What a chat's tokens become: stop strings, logprobs and the first space."""

import pytest

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.output.choice import PLAIN_TEXT, ChoiceReader
from common_engine.frontend.output.parser import AssistantMessage
from common_engine.protocol.events import Logprobs, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from tests.support import templates
from tests.support.models import END_TOKEN
from tests.support.templates import TOOLS

HELLO = [{"role": "user", "content": "Hello"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def read(frontend, structure, text, **params):
    """Returns the message and the deltas of a model that writes the text. Each token's logprob is its id."""
    reader = ChoiceReader(frontend.tokenizer, Request([1], SamplingParams(logprobs=0, **params)), structure)
    deltas = []
    for token in [*frontend.tokenizer.encode(text, add_special_tokens=False), END_TOKEN]:
        if not reader.finished:
            logprobs = Logprobs(token, float(token), 1, [])
            deltas.append(reader.read(Token(0, 0, token, logprobs, "stop" if token == END_TOKEN else None)))
    return AssistantMessage.of(part for delta in deltas for part in delta.parts), deltas


@pytest.fixture
def chat(frontend_with):
    frontend = frontend_with(templates.THINKING)
    return frontend, frontend.render_chat(Chat(messages=HELLO, tools=TOOLS)).structure


def test_stop_strings_apply_after_reasoning(chat):
    message, deltas = read(*chat, "<think>Say END first</think>Yes END no", stop=[" END"])
    assert (message.reasoning, message.content) == ("Say END first", "Yes")
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == ("stop", " END")


def test_a_stop_string_does_not_break_a_call(chat):
    message, deltas = read(*chat, f"Wait O{CALL}", stop=["\n", "Oslo"])
    assert (message.content, message.calls[0].arguments) == ("Wait O", '{"city": "Oslo"}')
    assert deltas[-1].finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("Hello 世界 <tool", "Hello 世界 <tool"),
        ("<think>\nHm, 世界.\n</think>\n\nHello <b> 🙂", "Hello <b> 🙂"),
        (f"<think>Hm.</think>Wait.\n{CALL}", "Wait."),
        ("Use <tool_call>{ here", "Use <tool_call>{ here"),
        ("ST and STOP there", "ST and "),
    ],
)
def test_logprobs_cover_the_content_alone_and_come_with_it(chat, text, content):
    message, deltas = read(*chat, text, stop=["STOP"])
    assert message.content == content
    sent = b""
    covered = b""
    for delta in deltas:
        sent += delta.content.encode()
        covered += b"".join(chat[0].tokenizer.token_bytes(int(entry.logprob)) for entry in delta.content_logprobs)
        assert covered.startswith(sent)
    assert covered.decode() == content


@pytest.mark.parametrize("start", ["<think>", '<tool_call>{"name": "weather", "arguments": {"city": "'])
def test_the_logprobs_of_reasoning_or_a_forced_call_are_not_held(frontend_with, start):
    frontend = frontend_with(templates.THINKING)
    structure = frontend.render_chat(Chat(messages=HELLO, tools=TOOLS, tool_choice="required")).structure
    reader = ChoiceReader(frontend.tokenizer, Request([1], SamplingParams(logprobs=0)), structure)
    for token in frontend.tokenizer.encode(start + "on and " * 100, add_special_tokens=False):
        reader.read(Token(0, 0, token, Logprobs(token, 0.0, 1, [])))
    assert len(reader._logprobs._tokens) < 5


def test_a_sentencepiece_models_first_space_is_dropped_only_at_the_start_of_a_message(tiny_sentencepiece_model):
    frontend = InputProcessor(Checkpoint.open(ModelSettings(model=str(tiny_sentencepiece_model))))
    new = frontend.render_chat(Chat(messages=HELLO)).structure
    continued_text = [*HELLO, {"role": "assistant", "content": "Well,"}]
    continued = frontend.render_chat(Chat(messages=continued_text, continue_final_message=True)).structure
    structured = frontend.grammar(SamplingParams(structured_outputs={"regex": " Hello there"}), new).structure
    contents = [
        read(frontend, structure, "Hello there")[0].content for structure in (new, PLAIN_TEXT, continued, structured)
    ]
    assert contents == ["Hello there", " Hello there", " Hello there", " Hello there"]
