"""POST /v1/completions."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, cast

from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.output.choice import PLAIN_TEXT, ChoiceDelta
from common_engine.frontend.output.detokenizer import prompt_pieces
from common_engine.protocol.events import Logprobs
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.api.bodies import FAIL_FAST, ChoicesBody, Tokens
from router.api.choices_reply import ChoicesReply
from router.api.endpoint import Caller, Job, Json, ServedModel
from router.placement.admission import QUEUE_FULL

MAX_SEQUENCES = 1024
_DEFAULT_TOKENS = 16

# A token, its logprobs, and the offset of its text.
_Position = tuple[int, Logprobs | None, int]


class CompletionBody(ChoicesBody):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {**ChoicesBody.unsupported, "suffix": ("",), "tools": ([],)}

    prompt: str | Tokens | Annotated[list[str], FAIL_FAST] | Annotated[list[Tokens], FAIL_FAST]
    logprobs: int | None = None
    add_special_tokens: bool | None = None

    def prompts(self) -> list[str | list[int]]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], self.prompt if is_batch else [self.prompt])

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.answer_tokens == 0

    def overrides(self, frontend: InputProcessor) -> Json:
        fields: Json = {"logprobs": self.logprobs, "max_tokens": 1 if self.only_echoes else self.answer_tokens}
        # An explicit null asks for the rest of the context, unless the model has a default of its own.
        if self.answer_tokens is None and "max_tokens" not in self.model_fields_set and not frontend.default_max_tokens:
            fields["max_tokens"] = max(_DEFAULT_TOKENS, self.min_tokens or 0)
        if self.echo and self.logprobs is not None:
            fields["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return fields


def prepare_completion(data: bytes, caller: Caller) -> Job:
    body = CompletionBody.parse(data, caller.model)
    frontend = caller.model.frontend
    params = body.sampling_params(frontend, **body.overrides(frontend))
    if len(body.prompts()) * params.n > MAX_SEQUENCES:
        raise RequestError(f"The number of prompts times n is above the limit of {MAX_SEQUENCES}.", "prompt")
    if len(body.prompts()) * params.n > caller.queue_room:
        raise RequestError(QUEUE_FULL, status=429, code="queue_full")
    special = body.add_special_tokens is not False
    prompts = [
        array("I", frontend.encode(prompt, caller.limits, add_special_tokens=special))
        if isinstance(prompt, str)
        else prompt
        for prompt in body.prompts()
    ]
    requests, grammar = body.requests(caller, prompts, params, PLAIN_TEXT)
    reply = _CompletionReply(caller.model, body, requests)
    searches = body.beam_searches(requests, grammar)
    return Job(requests, PLAIN_TEXT, grammar, reply, bool(body.stream), searches)


class _CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody, requests: list[Request]) -> None:
        super().__init__(model, body, requests)
        self._top_count = body.logprobs
        self._only_echoes = body.only_echoes
        self._echoes = [
            self._echo(given, request) if body.echo else ("", ())
            for given, request in zip(body.prompts(), requests, strict=True)
        ]

    def _echo(self, given: str | list[int], request: Request) -> tuple[str, Sequence[int]]:
        """The text that goes before the answer, and for logprobs each prompt token's offset in it."""
        if isinstance(given, str) and self._top_count is None:
            return given, ()
        pieces = prompt_pieces(self._tokenizer, request.prompt)
        spelt = "".join(pieces)
        text = given if isinstance(given, str) else spelt
        if self._top_count is None:
            return text, ()
        # The tokeniser may have put a start token or a space before the text.
        offsets = itertools.accumulate(map(len, pieces[:-1]), initial=len(text) - len(spelt))
        return text, array("I", (max(0, offset) for offset in offsets))

    def _usage_fields(self) -> Json:
        usage = super()._usage_fields()
        return usage | {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]} if self._only_echoes else usage

    def _chunks(self, index: int, piece: ChoiceDelta) -> Iterator[bytes]:
        return self._chunk(self._whole_choice(index, [piece], piece))

    def _whole_choice(self, index: int, pieces: Iterable[ChoiceDelta], last: ChoiceDelta) -> Json:
        choice = self._choice(index, pieces, last)
        prompt = index // self._n
        if self._only_echoes:  # the engine had to draw a token, which is not shown
            pieces = []
            choice |= {"finish_reason": "length", "stop_reason": None} | (
                {"token_ids": []} if "token_ids" in choice else {}
            )
        echo, offsets = self._echoes[prompt]
        text = "".join(piece.content for piece in pieces)
        if begins := self._begins(index):
            choice |= self._about_prompt(prompt)
            text = echo + text

        def positions() -> Iterator[_Position]:
            if begins and offsets:
                scores = itertools.chain([None], self._scores[prompt])
                yield from zip(self._requests[prompt].prompt, scores, offsets, strict=True)
            for piece in pieces:
                yield piece.token.token, piece.token.logprobs, len(echo) + piece.offset

        return choice | {"text": text, "logprobs": None if self._top_count is None else self._logprobs(positions)}

    def _logprobs(self, positions: Callable[[], Iterator[_Position]]) -> Json:
        text = self._tokenizer.token_text

        def top(entry: Logprobs) -> Json:
            # Should two tokens read the same, the likelier one's value stands.
            ordered = sorted([*entry.top[: self._top_count], (entry.token, entry.logprob)], key=lambda pair: -pair[1])
            spelt: Json = {}
            for token, logprob in ordered:
                spelt.setdefault(text(token), logprob)
            return spelt

        return {
            "tokens": (text(token) for token, _, _ in positions()),
            "token_logprobs": (entry and entry.logprob for _, entry, _ in positions()),
            "top_logprobs": (entry and top(entry) for _, entry, _ in positions()),
            "text_offset": (offset for _, _, offset in positions()),
        }
