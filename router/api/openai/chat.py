"""POST /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from common_engine.frontend.chat.messages import Messages, plain_message
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.parser import AssistantMessage, MessageDelta, ToolCall
from common_engine.protocol.params import MAX_LOGPROBS
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.api.conversation import Conversation
from router.api.interface import Json, PreparedRequest, UnsupportedFields
from router.api.openai.choices import ChoicesBody, ChoicesReply
from router.api.openai.protocol import FunctionDefinition, TemplateFields, token_logprobs
from router.api.served_models import ServedModel
from router.http.memory import PackedList
from router.streams.stats import Usage


class Tool(TypedDict):
    type: Literal["function"]
    function: FunctionDefinition


class AllowedTools(TypedDict):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedToolsChoice(TypedDict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(TemplateFields):
    """The fields that decide a chat's prompt."""

    messages: Messages
    # The chat renderer checks these two against each other, and within limits on the size and depth of the schemas.
    tools: SkipValidation[list[Tool] | None] = None
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | Tool | AllowedToolsChoice | None] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    def chat(self, *, is_streamed: bool) -> Chat:
        return Chat(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
            variables=self.template_variables(self.reasoning_effort),
            stream=is_streamed,
        )


class ChatBody(ChoicesBody, ChatFields):
    unsupported: ClassVar[UnsupportedFields] = {
        **ChoicesBody.unsupported,
        **ChatFields.unsupported,
        "audio": (),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    include_reasoning: bool | None = None

    def find_conversation(self) -> Conversation:
        return Conversation.of_messages(self.messages, self.client_ids)


def prepare_chat(body: ChatBody, model: ServedModel) -> PreparedRequest:
    input_processor = model.input_processor
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    num_top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
    params = body.sampling_params(input_processor, logprobs=num_top_logprobs, max_tokens=body.requested_max_tokens)
    prompt = input_processor.render_chat(body.chat(is_streamed=bool(body.stream)))
    engine_prompt = input_processor.encode_chat(
        prompt,
        model.limits,
        add_special_tokens=bool(body.add_special_tokens),
        fetched=model.fetched_media,
        may_truncate=body.may_truncate,
    )
    inputs = body.process(model, [engine_prompt], params, prompt.structure)
    return body.prepared_request(model, inputs, ChatReply(model, body, inputs.requests))


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody, requests: list[Request]) -> None:
        super().__init__(model, body, requests)
        self._includes_reasoning = body.include_reasoning is not False
        self._num_tool_calls: Counter[int] = Counter()  # The key is a choice's index.
        # As in vLLM, `echo` repeats a final assistant message, which the output continues.
        self._echo = ""
        if body.echo and body.messages[-1]["role"] == "assistant":
            self._echo = plain_message(body.messages[-1], "messages")["content"]

    def start_stream(self, usage: Usage) -> Iterator[bytes]:
        opening = {"delta": {"role": "assistant", "content": self._echo}, "logprobs": None, "finish_reason": None}
        for index in range(self._num_choices_per_prompt):
            yield from self._chunk({"choices": [{"index": index, **opening}]}, usage)

    def _chunk_fields(self, index: int, delta: ChoiceDelta) -> Json:
        reasoning = "".join(part.text for part in delta.parts if part.kind == "reasoning")
        message = self._text_fields(delta.content, reasoning)
        if tool_calls := self._tool_call_deltas(index, delta):
            message["tool_calls"] = tool_calls
        choice = self._common_choice_fields(index, [delta], delta)
        choice["delta"] = message
        choice["logprobs"] = self._logprobs([delta])
        fields: Json = {"choices": [choice]}
        is_first_chunk = self._start_choice(index)
        if is_first_chunk and index == 0:
            fields |= self._prompt_fields(0)
        return fields

    def _tool_call_deltas(self, index: int, delta: ChoiceDelta) -> list[Json]:
        tool_calls: list[Json] = []
        for kind, text in delta.parts:
            if kind == "call":
                tool_calls.append({"index": self._num_tool_calls[index], **_tool_call_fields(ToolCall(text))})
                self._num_tool_calls[index] += 1
            elif kind == "arguments" and tool_calls:
                tool_calls[-1]["function"]["arguments"] += text
            elif kind == "arguments":
                tool_calls.append({"index": self._num_tool_calls[index] - 1, "function": {"arguments": text}})
        return tool_calls

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        return super().whole(choices, usage) | self._prompt_fields(0)

    def _whole_choice(self, index: int, deltas: Iterable[ChoiceDelta], last: ChoiceDelta) -> Json:
        parts = [MessageDelta("content", self._echo)]
        parts += (part for delta in deltas for part in delta.parts)
        output = AssistantMessage.of(parts)
        message: Json = {"role": "assistant", "content": None if output.calls else "", "refusal": None}
        message |= self._text_fields(output.content, output.reasoning)
        if output.calls:
            message["tool_calls"] = [_tool_call_fields(call) for call in output.calls]
        choice = self._common_choice_fields(index, deltas, last)
        return choice | {"message": message, "logprobs": self._logprobs(deltas)}

    def _text_fields(self, content: str, reasoning: str) -> Json:
        fields: Json = {}
        if content:
            fields["content"] = content
        if reasoning and self._includes_reasoning:
            # A client knows the reasoning by one name or the other.
            fields["reasoning"] = reasoning
            fields["reasoning_content"] = reasoning
        return fields

    def _logprobs(self, deltas: Iterable[ChoiceDelta]) -> Json | None:
        if not next(iter(deltas)).token.logprobs:
            return None
        content = (token_logprobs(entry, self._tokenizer) for delta in deltas for entry in delta.content_logprobs)
        return {"content": content, "refusal": None}


def _tool_call_fields(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
