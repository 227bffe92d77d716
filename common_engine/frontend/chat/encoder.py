"""DeepSeek-V3.2 and V4 are published with a Python file that encodes a chat, in place of a chat template."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.chat.messages import Message
from common_engine.frontend.chat.template import ChatTemplate, with_arguments_as_text
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.errors import StartupError, first_line

_END_OF_CONTENT = "qzendofcontent"


def find_chat_encoder(checkpoint: Checkpoint) -> Path | None:
    return min(checkpoint.folder.glob("encoding/encoding_*.py"), default=None)


class ChatEncoder(ChatTemplate):
    """Runs that file's `encode_messages`. It holds only the file's text, so that it can be pickled."""

    def __init__(self, tokenizer: Tokenizer, path: Path) -> None:
        self.tokenizer = tokenizer
        # Nothing is learned from the text of the code, whose "developer" role is not that of OpenAI's API.
        self.source = ""
        try:
            self._code = path.read_bytes()
            _load_function(self._code)
        except Exception as error:
            raise StartupError(f"Cannot run {path} ({first_line(error)}). Give --chat-template instead.") from None

    def _call(self, messages: list[Message], options: Mapping[str, Any]) -> Any:
        is_thinking = options.get("thinking") or options.get("enable_thinking")
        arguments: dict[str, Any] = {"thinking_mode": "thinking" if is_thinking else "chat"}
        # Reasoning is kept while a tool loop goes on, and dropped once the user speaks again.
        arguments["drop_thinking"] = messages[-1]["role"] == "user"
        if options.get("reasoning_effort") in ("xhigh", "max") and b"reasoning_effort" in self._code:
            arguments["reasoning_effort"] = "max"
        messages = _in_encoders_form(messages, options.get("tools"))
        lacks_generation_prompt = messages[-1]["role"] != "assistant" and not options.get("add_generation_prompt")
        encode_messages = _load_function(self._code)
        if not (options.get("continue_final_message") or lacks_generation_prompt):
            return encode_messages(messages, **arguments)
        # The encoder always ends the last message, and starts the assistant's after any other.
        messages[-1]["content"] += _END_OF_CONTENT
        return encode_messages(messages, **arguments).rpartition(_END_OF_CONTENT)[0]


def _in_encoders_form(messages: list[Message], tools: list[Any] | None) -> list[Message]:
    """The encoder takes the tools as a field of the system message, and a call's arguments as JSON text."""
    messages = [dict(message) for message in messages]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = list(map(with_arguments_as_text, message["tool_calls"]))
    if not tools:
        return messages
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0]["tools"] = tools
    return messages


@functools.cache
def _load_function(code: bytes) -> Callable[..., str]:
    namespace: dict[str, Any] = {"__name__": "chat_encoder"}
    exec(code, namespace)
    function: Callable[..., str] = namespace["encode_messages"]
    return function
