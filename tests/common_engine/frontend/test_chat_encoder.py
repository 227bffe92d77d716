"""A model that has a Python file in place of a chat template."""

import pickle
import shutil

import pytest

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.output.parser import AssistantMessage, OutputParser
from common_engine.support.errors import RequestError, StartupError
from tests.support.models import edit_json
from tests.support.templates import TOOLS

# It has the interface of DeepSeek's, and a format of its own.
ENCODER = """
def encode_messages(messages, thinking_mode, drop_thinking=True):
    text = ""
    for message in messages:
        if message["role"] == "assistant":
            if thinking_mode == "thinking":
                text += message.get("reasoning_content", "") + "</think>"
            text += message["content"]
            for call in message.get("tool_calls", ()):
                text += "<do>" + call["function"]["name"] + "<with>" + call["function"]["arguments"] + "</do>"
            text += "</s>"
            continue
        text += f"<{message['role']}>{message['content']}"
        text += "".join(f" {tool['function']['name']}" for tool in message.get("tools", ()))
        if message["role"] != "system":
            text += "<assistant>" + ("<think>" if thinking_mode == "thinking" else "</think>")
    return text
"""
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def frontend_of(tiny_model, tmp_path):
    def make(code=ENCODER, **settings):
        shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
        edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
        (tmp_path / "encoding").mkdir(exist_ok=True)
        (tmp_path / "encoding/encoding_tiny.py").write_text(code)
        return InputProcessor(Checkpoint.open(ModelSettings(model=str(tmp_path), **settings)))

    return make


def test_a_trusted_encoder_writes_the_prompt_and_shows_the_format(frontend_of):
    frontend = pickle.loads(pickle.dumps(frontend_of(trust_remote_code=True)))
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [*HELLO, {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "a", "content": "Cold."})
    prompt = frontend.render_chat(Chat(messages=history, tools=TOOLS, variables={"thinking": True}))
    output = 'Hm.</think><do>weather<with>{"city": "Oslo"}</do>'
    assert (
        prompt.text == f"<system> weather clock<user>Hello<assistant><think>{output}</s><tool>Cold.<assistant><think>"
    )
    parsed = AssistantMessage.of(OutputParser(prompt.structure).feed(output, last=True))
    assert (parsed.reasoning, [call.arguments for call in parsed.calls]) == ("Hm.", ['{"city": "Oslo"}'])


def test_the_last_message_can_be_left_open(frontend_of):
    frontend = frontend_of(trust_remote_code=True)
    assert frontend.render_chat(Chat(messages=HELLO, add_generation_prompt=False)).text == "<user>Hello"
    unfinished = Chat(messages=[*HELLO, {"role": "assistant", "content": "<"}], continue_final_message=True)
    assert frontend.render_chat(unfinished).text == "<user>Hello<assistant></think><"


def test_an_encoder_runs_only_if_it_is_trusted(frontend_of):
    with pytest.raises(RequestError, match=r"encoding_tiny\.py.*--trust-remote-code"):
        frontend_of("1 / 0").render_chat(Chat(messages=HELLO))
    with pytest.raises(StartupError, match="division by zero"):
        frontend_of("1 / 0", trust_remote_code=True)
