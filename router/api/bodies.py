"""The request fields that completions and chat share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import pydantic
from pydantic import BaseModel, ConfigDict, StrictInt

from common_engine.errors import RequestError
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Limits, Request
from common_engine.text.frontend import Frontend


class Body(BaseModel):
    """An unknown field is ignored, unless it is known to change the answer elsewhere."""

    model_config = ConfigDict(extra="allow")
    # Such fields, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except pydantic.ValidationError as error:
            raise _explain(error) from None
        for name, harmless in cls.unsupported.items():
            if (value := (body.model_extra or {}).get(name)) is not None and value not in harmless:
                raise RequestError(f"{name} is not supported.", name, code="unsupported_parameter")
        return body


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(BaseModel):
    """These go into SamplingParams under the same names."""

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    prompt_logprobs: int | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class GenerationBody(Body, SamplingFields):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "prompt_embeds": (),
        "response_format": ({"type": "text"},),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: int | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = None

    def sampling_params(self, frontend: Frontend, **overrides: Any) -> SamplingParams:
        given = {name: value for name in SamplingFields.model_fields if (value := getattr(self, name)) is not None}
        return SamplingParams(**frontend.sampling_defaults | given | overrides)

    def request(self, frontend: Frontend, prompt: list[int], params: SamplingParams, limits: Limits) -> Request:
        return frontend.request(prompt, params, limits, priority=self.priority or 0, cache_salt=self.cache_salt)


def _explain(error: pydantic.ValidationError) -> RequestError:
    problems = error.errors(include_url=False, include_input=False)
    # Of a union's alternatives, the one that got furthest is most likely the one that was meant.
    problem = max(
        (each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]), key=lambda each: len(each["loc"])
    )
    path = ""
    for step in problem["loc"]:
        if isinstance(step, int):
            path += f"[{step}]"
        elif (
            step.islower() and step.isidentifier() and step not in ("str", "int", "float", "bool")
        ):  # not a type's name
            path += f".{step}" if path else step
    if not path:
        return RequestError(f"The body must be a JSON object. {problem['msg']}.")
    return RequestError(f"{path}: {problem['msg']}.", path)
