"""The envelope that completions and chat share: an id, a list of choices, and usage."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import ClassVar

from common_engine.errors import RequestError
from common_engine.protocol.events import Logprobs
from common_engine.protocol.request import Request
from common_engine.text.choice import Piece
from router.api.bodies import GenerationBody, StreamOptions
from router.api.endpoint import Json, ServedModel, error_body, event
from router.generation import Usage

_DONE = b"data: [DONE]\n\n"


class ChoicesReply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationBody, requests: list[Request]) -> None:
        self._tokenizer = model.frontend.tokenizer
        self._requests = requests
        self._n = body.n or 1
        self._options = body.stream_options or StreamOptions()
        self._wants_token_ids = body.return_token_ids
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model.name,
        }
        self._usage_so_far = Usage(sum(len(request.prompt) for request in requests))

    @abstractmethod
    def _chunk_choices(self, index: int, piece: Piece) -> list[Json]:
        """What a piece adds to a stream, a chunk for each."""

    @abstractmethod
    def _whole_choice(self, index: int, pieces: list[Piece]) -> Json: ...

    def start_stream(self) -> bytes:
        return b""

    def stream(self, index: int, piece: Piece) -> bytes:
        self._usage_so_far.completion_tokens += 1
        if piece.token.choice == 0:
            self._usage_so_far.cached_tokens += piece.token.cached_tokens
        return b"".join(self._chunk(choice) for choice in self._chunk_choices(index, piece))

    def end_stream(self, usage: Usage) -> bytes:
        if not self._options.include_usage:
            return _DONE
        return event(self._head | {"object": self.chunk_object, "choices": [], "usage": _usage(usage)}) + _DONE

    def fail_stream(self, error: RequestError) -> bytes:
        return event(error_body(error)) + _DONE

    def whole(self, choices: list[list[Piece]], usage: Usage) -> Json:
        written = [self._whole_choice(index, pieces) for index, pieces in enumerate(choices)]
        return self._head | {"object": self.whole_object, "choices": written, "usage": _usage(usage)}

    def _chunk(self, choice: Json) -> bytes:
        chunk = self._head | {"object": self.chunk_object, "choices": [choice]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = _usage(self._usage_so_far)
        elif self._options.include_usage:
            chunk["usage"] = None
        return event(chunk)

    def _choice(self, index: int, pieces: list[Piece]) -> Json:
        """The fields that every choice has."""
        choice: Json = {"index": index, "finish_reason": pieces[-1].finish_reason}
        if pieces[-1].finish_reason:
            choice["stop_reason"] = pieces[-1].stop_reason
        if self._wants_token_ids:
            choice["token_ids"] = [piece.token.token for piece in pieces]
        return choice

    def _prompt_logprobs(self, scores: list[Logprobs]) -> list[Json | None]:
        """In vLLM's shape. Nothing predicts the first token."""
        return [
            None,
            *(
                {
                    str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._tokenizer.token_text(token)}
                    for token, logprob, rank in entry.ranked()
                }
                for entry in scores
            ),
        ]


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
