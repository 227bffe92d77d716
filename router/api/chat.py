"""POST /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation

from common_engine.frontend.chat.messages import plain_messages
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.message import AssistantMessage, MessageDelta, ToolCall
from common_engine.protocol.params import MAX_LOGPROBS
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.api import shapes
from router.api.bodies import ChoicesBody, TemplateFields
from router.api.choices_reply import ChoicesReply
from router.api.endpoint import Caller, Job, Json, ServedModel, token_logprobs
from router.streams.packed_list import PackedList
from router.streams.usage import Usage


class ChatFields(TemplateFields):
    """All that decides the prompt."""

    messages: SkipValidation[list[shapes.Message]]
    tools: SkipValidation[list[shapes.Tool] | None] = None
    tool_choice: SkipValidation[shapes.ToolChoice | None] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    def chat(self) -> Chat:
        return Chat(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
            variables=self.template_variables(self.reasoning_effort),
        )


class ChatBody(ChoicesBody, ChatFields):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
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


def prepare_chat(data: bytes, caller: Caller) -> Job:
    body = ChatBody.parse(data, caller.model)
    frontend = caller.model.frontend
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    params = body.sampling_params(frontend, logprobs=logprobs, max_tokens=body.answer_tokens)
    prompt = frontend.render_chat(replace(body.chat(), stream=bool(body.stream)))
    tokens = frontend.encode_chat(prompt, caller.limits, add_special_tokens=bool(body.add_special_tokens))
    requests, grammar = body.requests(caller, [tokens], params, prompt.shape)
    reply = _ChatReply(caller.model, body, requests)
    searches = body.beam_searches(requests, grammar)
    return Job(requests, prompt.shape, grammar, reply, bool(body.stream), searches)


class _ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody, requests: list[Request]) -> None:
        super().__init__(model, body, requests)
        self._shows_reasoning = body.include_reasoning is not False
        self._calls: Counter[int] = Counter()
        # As in vLLM, `echo` repeats an assistant's message that the answer continues.
        last = plain_messages(body.messages[-1:])[0]
        self._echo = last["content"] if body.echo and last["role"] == "assistant" else ""

    def start_stream(self) -> Iterator[bytes]:
        opening = {"delta": {"role": "assistant", "content": self._echo}, "logprobs": None, "finish_reason": None}
        for index in range(self._n):
            yield from self._chunk({"index": index, **opening})

    def _chunks(self, index: int, piece: ChoiceDelta) -> Iterator[bytes]:
        delta = self._texts(piece.content, "".join(text for kind, text in piece.parts if kind == "reasoning"))
        if calls := self._call_deltas(index, piece):
            delta["tool_calls"] = calls
        choice = self._choice(index, [piece], piece) | {"delta": delta, "logprobs": self._logprobs([piece])}
        return self._chunk(choice, self._about_prompt(0) if self._begins(index) and index == 0 else {})

    def _call_deltas(self, index: int, piece: ChoiceDelta) -> list[Json]:
        deltas: list[Json] = []
        for kind, text in piece.parts:
            if kind == "call":
                deltas.append({"index": self._calls[index], **_call(ToolCall(text))})
                self._calls[index] += 1
            elif kind == "arguments" and deltas:
                deltas[-1]["function"]["arguments"] += text
            elif kind == "arguments":
                deltas.append({"index": self._calls[index] - 1, "function": {"arguments": text}})
        return deltas

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        return super().whole(choices, usage) | self._about_prompt(0)

    def _whole_choice(self, index: int, pieces: Iterable[ChoiceDelta], last: ChoiceDelta) -> Json:
        answer = AssistantMessage.of(
            [MessageDelta("content", self._echo), *(part for piece in pieces for part in piece.parts)]
        )
        message = {"role": "assistant", "content": None if answer.calls else "", "refusal": None}
        message |= self._texts(answer.content, answer.reasoning)
        calls = {"tool_calls": [_call(call) for call in answer.calls]} if answer.calls else {}
        return self._choice(index, pieces, last) | {"message": message | calls, "logprobs": self._logprobs(pieces)}

    def _texts(self, content: str, reasoning: str) -> Json:
        texts = {"content": content} if content else {}
        # Clients know the reasoning by one name or the other.
        return texts | (
            {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning and self._shows_reasoning else {}
        )

    def _logprobs(self, pieces: Iterable[ChoiceDelta]) -> Json | None:
        if not next(iter(pieces)).token.logprobs:
            return None
        content = (token_logprobs(entry, self._tokenizer) for piece in pieces for entry in piece.content_logprobs)
        return {"content": content, "refusal": None}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
