"""POST /v1/chat/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from common_engine.errors import RequestError
from common_engine.protocol.params import MAX_LOGPROBS
from common_engine.protocol.request import Limits
from common_engine.text.choice import Piece
from router.api.bodies import GenerationBody
from router.api.choices_reply import ChoicesReply
from router.api.endpoint import Job, Json, ServedModel


class ChatBody(GenerationBody):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.unsupported,
        "audio": (),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "web_search_options": (),
    }

    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    add_generation_prompt: bool = True


def prepare_chat(data: bytes, model: ServedModel, limits: Limits) -> Job:
    body, frontend = ChatBody.parse(data), model.frontend
    model.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.prompt_logprobs is not None:
        raise RequestError("prompt_logprobs is not supported in chat.", "prompt_logprobs")
    params = body.sampling_params(
        frontend,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        max_tokens=body.max_completion_tokens or body.max_tokens,
    )
    text = frontend.render_chat(body.messages, add_generation_prompt=body.add_generation_prompt)
    requests = [body.request(frontend, frontend.encode(text, limits, add_special_tokens=False), params, limits)]
    return Job(requests, _ChatReply(model, body, requests), bool(body.stream))


class _ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def start_stream(self) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk({"index": index, **opening}) for index in range(self._n))

    def _chunk_choices(self, index: int, piece: Piece) -> list[Json]:
        return [self._choice(index, [piece]) | {"delta": {"content": piece.text}, "logprobs": self._logprobs([piece])}]

    def _whole_choice(self, index: int, pieces: list[Piece]) -> Json:
        message = {"role": "assistant", "content": "".join(piece.text for piece in pieces), "refusal": None}
        return self._choice(index, pieces) | {"message": message, "logprobs": self._logprobs(pieces)}

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        content = [
            self._entry(entry.token, entry.logprob) | {"top_logprobs": [self._entry(*other) for other in entry.top]}
            for piece in pieces
            if (entry := piece.token.logprobs)
        ]
        return {"content": content, "refusal": None} if content else None

    def _entry(self, token: int, logprob: float) -> Json:
        tokenizer = self._tokenizer
        return {"token": tokenizer.token_text(token), "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}
