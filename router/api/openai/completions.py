"""POST /v1/completions."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, NamedTuple, cast

from common_engine.frontend.input_processor import EnginePrompt, InputProcessor
from common_engine.frontend.output.choice import PLAIN_TEXT, ChoiceDelta
from common_engine.frontend.output.detokenizer import prompt_token_texts
from common_engine.protocol.events import Logprobs
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.api.interface import Json, PreparedRequest, UnsupportedFields
from router.api.openai.choices import ChoicesBody, ChoicesReply
from router.api.openai.protocol import FAIL_FAST, TokenIds
from router.api.served_models import ServedModel
from router.streams.stats import Usage

MAX_SEQUENCES = 1024
_DEFAULT_MAX_TOKENS = 16

# This is a token's id, its logprobs, and the offset of its text.
_Position = tuple[int, Logprobs | None, int]


class CompletionBody(ChoicesBody):
    unsupported: ClassVar[UnsupportedFields] = {**ChoicesBody.unsupported, "suffix": ("",), "tools": ([],)}

    prompt: str | TokenIds | Annotated[list[str], FAIL_FAST] | Annotated[list[TokenIds], FAIL_FAST]
    logprobs: int | None = None
    add_special_tokens: bool | None = None

    def prompts(self) -> list[str | list[int]]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], self.prompt if is_batch else [self.prompt])

    @property
    def is_echo_only(self) -> bool:
        """Such a request only scores its prompt. The engine must still sample one token, which is not shown."""
        return bool(self.echo) and self.requested_max_tokens == 0

    def sampling_overrides(self, input_processor: InputProcessor) -> Json:
        max_tokens = 1 if self.is_echo_only else self.requested_max_tokens
        # An explicit null asks for the rest of the context, unless the model has a default of its own.
        is_omitted = max_tokens is None and "max_tokens" not in self.model_fields_set
        if is_omitted and not input_processor.sampling_defaults.max_tokens:
            max_tokens = max(_DEFAULT_MAX_TOKENS, self.min_tokens or 0)
        overrides = {"logprobs": self.logprobs, "max_tokens": max_tokens}
        if self.echo and self.logprobs is not None:
            overrides["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return overrides


def prepare_completion(body: CompletionBody, model: ServedModel) -> PreparedRequest:
    input_processor = model.input_processor
    params = body.sampling_params(input_processor, **body.sampling_overrides(input_processor))
    num_sequences = len(body.prompts()) * params.n
    if num_sequences > MAX_SEQUENCES:
        raise RequestError(f"The number of prompts times n is above the limit of {MAX_SEQUENCES}.", "prompt")
    model.check_queue_room(num_sequences)
    add_special_tokens = body.add_special_tokens is not False
    prompts = []
    for prompt in body.prompts():
        if isinstance(prompt, str):
            prompts.append(
                input_processor.encode_text(
                    prompt, model.limits, add_special_tokens=add_special_tokens, may_truncate=body.may_truncate
                )
            )
        else:
            prompts.append(EnginePrompt(prompt))
    inputs = body.process(model, prompts, params, PLAIN_TEXT)
    return body.prepared_request(model, inputs, CompletionReply(model, body, inputs.requests))


class _Echo(NamedTuple):
    text: str = ""  # This goes before the output.
    offsets: Sequence[int] = ()  # If logprobs are asked for, this has each prompt token's offset in the text.


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody, requests: list[Request]) -> None:
        super().__init__(model, body, requests)
        self._num_top_logprobs = body.logprobs
        self._is_echo_only = body.is_echo_only
        self._echoes = [
            self._make_echo(list(request.client_prompt) if body.may_truncate else prompt, request)
            if body.echo
            else _Echo()
            for prompt, request in zip(body.prompts(), requests, strict=True)
        ]

    def _make_echo(self, prompt: str | list[int], request: Request) -> _Echo:
        if isinstance(prompt, str) and self._num_top_logprobs is None:
            return _Echo(prompt)
        token_texts = prompt_token_texts(self._tokenizer, request.client_prompt)
        decoded = "".join(token_texts)
        text = prompt if isinstance(prompt, str) else decoded
        if self._num_top_logprobs is None:
            return _Echo(text)
        # The tokeniser may have put a start token or a space before the text.
        offsets = itertools.accumulate(map(len, token_texts[:-1]), initial=len(text) - len(decoded))
        return _Echo(text, array("I", (max(0, offset) for offset in offsets)))

    def _usage_fields(self, usage: Usage) -> Json:
        return super()._usage_fields(replace(usage, completion_tokens=0) if self._is_echo_only else usage)

    def _chunk_fields(self, index: int, delta: ChoiceDelta) -> Json:
        return {"choices": [self._whole_choice(index, [delta], delta)]}

    def _whole_choice(self, index: int, deltas: Iterable[ChoiceDelta], last: ChoiceDelta) -> Json:
        if self._is_echo_only:
            deltas = []
            last = replace(last, finish_reason="length", stop_reason=None)
        choice = self._common_choice_fields(index, deltas, last)
        prompt_index = index // self._num_choices_per_prompt
        echo = self._echoes[prompt_index]
        text = "".join(delta.content for delta in deltas)
        is_start = self._start_choice(index)
        if is_start:
            choice |= self._prompt_fields(prompt_index)
            text = echo.text + text

        def positions() -> Iterator[_Position]:
            if is_start and echo.offsets:
                prompt_logprobs = itertools.chain([None], self._prompt_logprobs[prompt_index])
                yield from zip(self._requests[prompt_index].prompt, prompt_logprobs, echo.offsets, strict=True)
            for delta in deltas:
                yield delta.token.token, delta.token.logprobs, len(echo.text) + delta.offset

        choice["text"] = text
        choice["logprobs"] = None if self._num_top_logprobs is None else self._logprobs(positions)
        return choice

    def _logprobs(self, positions: Callable[[], Iterator[_Position]]) -> Json:
        return {
            "tokens": (self._tokenizer.token_text(token_id) for token_id, _, _ in positions()),
            "token_logprobs": (logprobs.logprob if logprobs else None for _, logprobs, _ in positions()),
            "top_logprobs": (self._top_logprobs(logprobs) if logprobs else None for _, logprobs, _ in positions()),
            "text_offset": (offset for _, _, offset in positions()),
        }

    def _top_logprobs(self, logprobs: Logprobs) -> Json:
        """If two tokens have the same text, the likelier one's logprob is given."""
        candidates = [*logprobs.top[: self._num_top_logprobs], (logprobs.token, logprobs.logprob)]
        by_text: Json = {}
        for token_id, logprob in sorted(candidates, key=lambda candidate: -candidate[1]):
            by_text.setdefault(self._tokenizer.token_text(token_id), logprob)
        return by_text
