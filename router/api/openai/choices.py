"""What completions and chat share: a request for `n` choices, and a reply with an id, those choices and the usage."""

import itertools
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import orjson
from pydantic import BaseModel, Field, SkipValidation

from common_engine.frontend.beam_search import BeamSearch, check_length_penalty
from common_engine.frontend.input_processor import InputProcessor, ProcessedInputs
from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.parser import MessageDelta
from common_engine.protocol.events import Logprobs
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.api.interface import Json, PreparedRequest, Reply, UnsupportedFields
from router.api.lazy_json import server_sent_event
from router.api.openai.protocol import FormatType, GenerationBody, SchemaFormat, error_body
from router.api.served_models import ServedModel
from router.http.memory import PackedList
from router.streams.stats import Usage

_DONE = b"data: [DONE]\n\n"
_PLACEHOLDER = secrets.token_hex()
_UNSUPPORTED_WITH_BEAM_SEARCH: UnsupportedFields = {
    "stream": (False,),
    "temperature": (0, 1),
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "bad_words": ([],),
    "allowed_token_ids": (None,),
    "thinking_token_budget": (-1,),
    "min_tokens": (0,),
    "stop": ([],),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(BaseModel):
    type: FormatType
    json_schema: SchemaFormat | None = None
    # Clients of llama.cpp put the schema here.
    bare_schema: SkipValidation[dict[str, Any] | None] = Field(default=None, alias="schema")


class ChoicesBody(GenerationBody):
    format_param: ClassVar[str] = "response_format"

    n: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None

    @property
    def requested_max_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def format_as_structured_outputs(self) -> Json | None:
        if self.response_format is None:
            return None
        schema = self.response_format.json_schema or SchemaFormat(schema=self.response_format.bare_schema)
        return schema.as_structured_outputs(self.response_format.type, self.format_param)

    def sampling_params(self, input_processor: InputProcessor, **overrides: Any) -> SamplingParams:
        fields = {"n": 1 if self.n is None else self.n, "prompt_logprobs": self.prompt_logprobs}
        return super().sampling_params(input_processor, **(fields | overrides))

    def prepared_request(self, model: ServedModel, inputs: ProcessedInputs, reply: Reply) -> PreparedRequest:
        return PreparedRequest(
            model_id=model.id,
            inputs=inputs,
            reply=reply,
            is_streamed=bool(self.stream),
            beam_search=self._beam_search(inputs),
        )

    def _beam_search(self, inputs: ProcessedInputs) -> BeamSearch | None:
        length_penalty = 1 if self.length_penalty is None else self.length_penalty
        if not self.use_beam_search:
            if length_penalty != 1:
                raise RequestError("length_penalty needs use_beam_search.", "length_penalty")
            return None
        check_length_penalty(length_penalty)
        for name, harmless_values in _UNSUPPORTED_WITH_BEAM_SEARCH.items():
            if getattr(self, name) not in (None, *harmless_values):
                message = f"With use_beam_search, leave {name} out or set it to {json.dumps(harmless_values[0])}."
                raise RequestError(message, name)
        if inputs.grammar:
            name = "tool_choice" if inputs.grammar.param == "tools" else inputs.grammar.param
            raise RequestError(f"{name} asks for a grammar, which does not go with use_beam_search.", name)
        return BeamSearch(inputs.requests, length_penalty, width_param="n")


class ChoicesReply(ABC):
    """Implements `Reply` around the choices, which a subclass writes."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: ChoicesBody, requests: list[Request]) -> None:
        self.model = model.name_in_reply(body.model)
        self.bytes_kept_per_token = 8
        self._tokenizer = model.input_processor.tokenizer
        self._requests = requests
        self._num_choices_per_prompt = body.n or 1
        self._stream_options = body.stream_options or StreamOptions()
        self._returns_token_ids = body.return_token_ids
        self._returns_prompt_logprobs = body.prompt_logprobs is not None
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": self.model,
            "system_fingerprint": model.system_fingerprint,
        }
        # The keys of these two are the indices of prompts.
        self._prompt_logprobs: dict[int, Sequence[Logprobs]] = {}
        self._held_back: dict[int, list[tuple[int, ChoiceDelta]]] = {}
        self._started_choices: set[int] = set()
        # For each choice, this holds the bytes before and after the text in a chunk that has nothing but text.
        self._chunk_templates: dict[int, list[bytes]] = {}

    @abstractmethod
    def _chunk_fields(self, index: int, delta: ChoiceDelta) -> Json:
        """Returns `choices` for the delta's chunk, and any other fields that the chunk has of its own."""

    @abstractmethod
    def _whole_choice(self, index: int, deltas: Iterable[ChoiceDelta], last: ChoiceDelta) -> Json:
        """`deltas` can be read more than once."""

    def start_stream(self, usage: Usage) -> Iterable[bytes]:
        return ()

    def stream(self, index: int, delta: ChoiceDelta, usage: Usage) -> Iterator[bytes]:
        prompt_index, choice = divmod(index, self._num_choices_per_prompt)
        if choice == 0:
            self._prompt_logprobs.setdefault(prompt_index, delta.token.prompt_logprobs or [])
        params = self._requests[prompt_index].params
        # A prompt's logprobs come with its first choice, so the other choices wait if they overtake that one.
        if params.prompt_logprobs is not None and prompt_index not in self._prompt_logprobs:
            self._held_back.setdefault(prompt_index, []).append((index, delta))
            return
        for held_index, held_delta in self._held_back.pop(prompt_index, ()):
            yield from self._chunk(self._chunk_fields(held_index, held_delta), usage)
        yield from self._chunk(self._chunk_fields(index, delta), usage)

    def relay(self, try_write: Callable[[bytes], bool], index: int, delta: ChoiceDelta) -> bool:
        parts = delta.parts
        if len(parts) != 1 or parts[0].kind != "content" or delta.token.logprobs:
            return False
        template = self._chunk_templates.get(index)
        if template is None:
            has_varying_fields = self._returns_token_ids or self._stream_options.continuous_usage_stats
            if has_varying_fields or index not in self._started_choices:
                return False
            fields = self._chunk_fields(index, replace(delta, parts=[MessageDelta("content", _PLACEHOLDER)]))
            template = b"".join(self._chunk(fields, Usage())).split(orjson.dumps(_PLACEHOLDER))
            self._chunk_templates[index] = template
        return try_write(orjson.dumps(parts[0].text).join(template))

    def end_stream(self, usage: Usage) -> Iterator[bytes]:
        if self._stream_options.include_usage:
            fields = {"object": self.chunk_object, "choices": [], "usage": self._usage_fields(usage)}
            yield from server_sent_event(self._head | fields)
        yield _DONE

    def fail_stream(self, error: RequestError, usage: Usage) -> Iterator[bytes]:
        yield from server_sent_event(error_body(error))
        yield _DONE

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        for prompt_index, deltas in enumerate(choices[:: self._num_choices_per_prompt]):
            self._prompt_logprobs[prompt_index] = next(iter(deltas)).token.prompt_logprobs or []
        written = (self._whole_choice(index, deltas, deltas.last) for index, deltas in enumerate(choices))
        return self._head | {"object": self.whole_object, "choices": written, "usage": self._usage_fields(usage)}

    def _start_choice(self, index: int) -> bool:
        """Marks the choice as started, and returns whether this is the first time."""
        is_first = index not in self._started_choices
        self._started_choices.add(index)
        return is_first

    def _chunk(self, fields: Json, usage: Usage) -> Iterator[bytes]:
        chunk = self._head | {"object": self.chunk_object} | fields
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage_fields(usage)
        elif self._stream_options.include_usage:
            chunk["usage"] = None
        return server_sent_event(chunk)

    def _common_choice_fields(self, index: int, deltas: Iterable[ChoiceDelta], last: ChoiceDelta) -> Json:
        fields: Json = {"index": index, "finish_reason": last.finish_reason}
        if last.finish_reason:
            fields["stop_reason"] = last.stop_reason
        if self._returns_token_ids:
            fields["token_ids"] = [delta.token.token for delta in deltas]
        return fields

    def _prompt_fields(self, prompt_index: int) -> Json:
        """Returns vLLM's fields about a prompt."""
        fields: Json = {}
        if self._returns_token_ids:
            fields["prompt_token_ids"] = self._requests[prompt_index].client_prompt
        if self._returns_prompt_logprobs:
            positions = map(self._logprobs_by_token_id, self._prompt_logprobs[prompt_index])
            fields["prompt_logprobs"] = itertools.chain([None], positions)  # Nothing predicts the first token.
        return fields

    def _logprobs_by_token_id(self, logprobs: Logprobs) -> Json:
        return {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": self._tokenizer.token_text(token_id)}
            for token_id, logprob, rank in logprobs.ranked()
        }

    def _usage_fields(self, usage: Usage) -> Json:
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
