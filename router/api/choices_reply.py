"""The envelope that completions and chat share: an id, a list of choices, and usage."""

import itertools
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import orjson

from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.message import MessageDelta
from common_engine.protocol.events import Logprobs
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.api.bodies import ChoicesBody, StreamOptions
from router.api.endpoint import Json, ServedModel, error_body, event
from router.streams.packed_list import PackedList
from router.streams.usage import Usage

_DONE = b"data: [DONE]\n\n"
_PLACEHOLDER = secrets.token_hex()


class ChoicesReply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: ChoicesBody, requests: list[Request]) -> None:
        self._tokenizer = model.frontend.tokenizer
        self._requests = requests
        self._n = body.n or 1
        self._options = body.stream_options or StreamOptions()
        self._wants_token_ids = body.return_token_ids
        self._wants_scores = body.prompt_logprobs is not None
        self.model = model.name_in_reply(body.model)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": self.model,
        }
        self._usage = Usage(sum(len(request.prompt) for request in requests))
        self._scores: dict[int, Sequence[Logprobs]] = {}  # by prompt
        self._early: dict[int, list[tuple[int, ChoiceDelta]]] = {}
        self._begun: set[int] = set()
        self._frames: dict[int, list[bytes]] = {}  # what stands before and after the text in a choice's plain chunk

    @abstractmethod
    def _chunks(self, index: int, piece: ChoiceDelta) -> Iterable[bytes]:
        """What a piece adds to a stream."""

    @abstractmethod
    def _whole_choice(self, index: int, pieces: Iterable[ChoiceDelta], last: ChoiceDelta) -> Json:
        """`pieces` can be read more than once."""

    def start_stream(self) -> Iterable[bytes]:
        return ()

    def stream(self, index: int, piece: ChoiceDelta) -> Iterator[bytes]:
        self._usage.count(piece)
        if index % self._n == 0:
            self._scores.setdefault(index // self._n, piece.token.prompt_logprobs or [])
        prompt = index // self._n
        params = self._requests[index // self._n].params
        # A prompt's logprobs come with its first choice, which the others can overtake.
        if params and params.prompt_logprobs is not None and prompt not in self._scores:
            self._early.setdefault(prompt, []).append((index, piece))
            return
        for each in (*self._early.pop(prompt, ()), (index, piece)):
            yield from self._chunks(*each)

    def relay(self, write: Callable[[bytes], bool], index: int, piece: ChoiceDelta) -> bool:
        parts = piece.parts
        if len(parts) != 1 or parts[0].kind != "content" or piece.token.logprobs:
            return False
        if not (frame := self._frames.get(index)):
            if index not in self._begun or self._wants_token_ids or self._options.continuous_usage_stats:
                return False
            sample = b"".join(self._chunks(index, replace(piece, parts=[MessageDelta("content", _PLACEHOLDER)])))
            frame = self._frames[index] = sample.split(orjson.dumps(_PLACEHOLDER))
        if is_sent := write(orjson.dumps(parts[0].text).join(frame)):
            self._usage.count(piece)
        return is_sent

    def end_stream(self) -> Iterator[bytes]:
        if self._options.include_usage:
            yield from event(self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage_fields()})
        yield _DONE

    def fail_stream(self, error: RequestError) -> Iterator[bytes]:
        yield from event(error_body(error))
        yield _DONE

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        self._usage = usage
        for prompt, pieces in enumerate(choices[:: self._n]):
            self._scores[prompt] = next(iter(pieces)).token.prompt_logprobs or []
        written = (self._whole_choice(index, pieces, pieces.last) for index, pieces in enumerate(choices))
        return self._head | {"object": self.whole_object, "choices": written, "usage": self._usage_fields()}

    def _begins(self, index: int) -> bool:
        """True once for each choice."""
        is_new = index not in self._begun
        self._begun.add(index)
        return is_new

    def _chunk(self, choice: Json, extra: Json | None = None) -> Iterator[bytes]:
        chunk = self._head | {"object": self.chunk_object, "choices": [choice]} | (extra or {})
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage_fields()
        elif self._options.include_usage:
            chunk["usage"] = None
        return event(chunk)

    def _choice(self, index: int, pieces: Iterable[ChoiceDelta], last: ChoiceDelta) -> Json:
        """The fields that every choice has."""
        choice: Json = {"index": index, "finish_reason": last.finish_reason}
        if last.finish_reason:
            choice["stop_reason"] = last.stop_reason
        if self._wants_token_ids:
            choice["token_ids"] = [piece.token.token for piece in pieces]
        return choice

    def _about_prompt(self, prompt: int) -> Json:
        """In vLLM's shapes. Nothing predicts the first token."""
        fields: Json = {"prompt_token_ids": self._requests[prompt].prompt} if self._wants_token_ids else {}
        if self._wants_scores:
            fields["prompt_logprobs"] = itertools.chain([None], map(self._by_token, self._scores[prompt]))
        return fields

    def _by_token(self, entry: Logprobs) -> Json:
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._tokenizer.token_text(token)}
            for token, logprob, rank in entry.ranked()
        }

    def _usage_fields(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
