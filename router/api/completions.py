"""POST /v1/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, cast

from pydantic import Field, StrictInt

from common_engine.errors import RequestError
from common_engine.protocol.events import Logprobs
from common_engine.protocol.request import Limits, Request
from common_engine.text.choice import Piece
from router.api.bodies import GenerationBody
from router.api.choices_reply import ChoicesReply
from router.api.endpoint import Job, Json, ServedModel

MAX_SEQUENCES = 1024
# A wrong alternative of the union stops at its first item, rather than making an error of each.
_FAIL_FAST = Field(fail_fast=True)
_Tokens = Annotated[list[StrictInt], _FAIL_FAST]


class CompletionBody(GenerationBody):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.unsupported,
        "suffix": ("",),
        "echo": (False,),
    }

    prompt: str | _Tokens | Annotated[list[str], _FAIL_FAST] | Annotated[list[_Tokens], _FAIL_FAST]
    logprobs: int | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], self.prompt if is_batch else [self.prompt])


def prepare_completion(data: bytes, model: ServedModel, limits: Limits) -> Job:
    body, frontend = CompletionBody.parse(data), model.frontend
    model.check_name(body.model)
    # Left out, max_tokens is 16. An explicit null asks for the rest of the context.
    unlimited = {"max_tokens": None} if body.max_tokens is None and "max_tokens" in body.model_fields_set else {}
    if body.max_tokens is None and not unlimited and (body.min_tokens or 0) > 16:
        body.max_tokens = body.min_tokens
    params = body.sampling_params(frontend, logprobs=body.logprobs, **unlimited)
    if len(body.prompts()) * params.n > MAX_SEQUENCES:
        raise RequestError(f"The number of prompts times n is above the limit of {MAX_SEQUENCES}.", "prompt")
    requests = []
    for prompt in body.prompts():
        if isinstance(prompt, str):
            prompt = frontend.encode(prompt, limits, add_special_tokens=body.add_special_tokens)
        requests.append(body.request(frontend, prompt, params, limits))
    return Job(requests, _CompletionReply(model, body, requests), bool(body.stream))


class _CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody, requests: list[Request]) -> None:
        super().__init__(model, body, requests)
        self._body = body
        self._begun: set[int] = set()

    def _chunk_choices(self, index: int, piece: Piece) -> list[Json]:
        return [self._whole_choice(index, [piece])]

    def _whole_choice(self, index: int, pieces: list[Piece]) -> Json:
        choice = self._choice(index, pieces) | {"text": "".join(piece.text for piece in pieces), "logprobs": None}
        if self._body.logprobs is not None:
            choice["logprobs"] = self._logprobs([(piece.token.logprobs, piece.offset) for piece in pieces])
        if index not in self._begun:
            self._begun.add(index)
            if self._body.prompt_logprobs is not None and index % self._n == 0:
                choice["prompt_logprobs"] = self._prompt_logprobs(pieces[0].token.prompt_logprobs or [])
            if self._wants_token_ids:
                choice["prompt_token_ids"] = self._requests[index // self._n].prompt
        return choice

    def _logprobs(self, positions: list[tuple[Logprobs | None, int]]) -> Json:
        text, entries = self._tokenizer.token_text, [entry for entry, _ in positions if entry]
        return {
            "tokens": [text(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{text(token): value for token, value in [*e.top, (e.token, e.logprob)]} for e in entries],
            "text_offset": [offset for _, offset in positions],
        }
