"""The request fields that the routes share."""

import codecs
import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, StrictInt

from common_engine.frontend.beam_search import BeamSearch, check_length_penalty
from common_engine.frontend.grammar.builder import Grammar
from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.output.message import OutputStructure
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.api import shapes
from router.api.endpoint import Caller, Json, ServedModel

# A list stops at its first wrong item, rather than making an error of each.
FAIL_FAST = Field(fail_fast=True)
Tokens = Annotated[list[StrictInt], FAIL_FAST]
# Each choice has its own copy of the grammar.
MAX_GRAMMAR_COPIES_BYTES = 64 << 20
MAX_BIASES = 1 << 18
# Parsing holds the GIL, and these are what it spends most on.
MAX_BRACKETS = 1 << 19
# The advice that follows the refusal of a field, by the first word of the field's name.
_INSTEAD = {
    "beam": " The width is n.",
    "function": " Use tool_choice.",
    "functions": " Use tools.",
    "guided": " Use structured_outputs.",
    "kv": " The router moves KV between nodes itself.",
    "reasoning": " Use reasoning.effort.",
    "previous": " Nothing is stored, so send the whole conversation in input.",
}
# Each with the values that ask for nothing.
_NOT_WITH_BEAMS: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "temperature": (0, 1),
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "stop": ([],),
}


class Body(BaseModel):
    """An unknown field is ignored, unless it is known to change the answer elsewhere."""

    model_config = ConfigDict(extra="allow")
    # Such fields, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes, model: ServedModel) -> Self:
        if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
            raise RequestError(f"The body has more than the limit of {MAX_BRACKETS} brackets.")
        try:
            # Validating the text directly would first build a tree that is four times the size of these objects.
            body = cls.model_validate(pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8)))
        except pydantic.ValidationError as error:
            raise _explain(error) from None
        except ValueError as error:
            raise RequestError(f"The body must be a JSON object. Invalid JSON: {error}.") from None
        model.adapter_for(body.model)
        for name, harmless in cls.unsupported.items():
            if (value := getattr(body, name, None)) is not None and value not in harmless:
                advice = _INSTEAD.get(name.partition("_")[0], "")
                raise RequestError(f"{name} is not supported.{advice}", name, code="unsupported_parameter")
        return body


class TemplateFields(Body):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none",),
        "functions": ([],),
    }

    chat_template_kwargs: dict[str, Any] | None = None

    def template_variables(self, reasoning_effort: str | None) -> Json:
        effort = {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        return (effort if reasoning_effort else {}) | (self.chat_template_kwargs or {})


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SchemaFormat(BaseModel):
    name: str | None = None
    description: str | None = None
    json_schema: SkipValidation[dict[str, Any] | None] = Field(default=None, alias="schema")
    strict: bool | None = None

    def structured_outputs(self, kind: str, param: str) -> Json | None:
        if kind == "json_schema" and self.json_schema is None:
            raise RequestError(f"{param} has the type json_schema, but no schema.", param)
        if kind == "text":
            return None
        return {"json_object": True} if self.json_schema is None else {"json": self.json_schema}


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None
    bare_schema: SkipValidation[dict[str, Any] | None] = Field(default=None, alias="schema")  # as in llama.cpp


def _read_biases(value: Any) -> dict[int, float]:
    """Stops at the first wrong entry. pydantic would make an error of each, unless it is 2.14 or later."""
    try:
        return {int(token): float(bias) for token, bias in value.items()}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise ValueError("it must map token ids to numbers") from None


class SamplingFields(BaseModel):
    """These go into SamplingParams under the same names."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_read_biases)] | None = None
    min_tokens: int | None = None
    stop: str | Annotated[list[str], FAIL_FAST] | None = None
    stop_token_ids: Tokens | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    structured_outputs: SkipValidation[shapes.StructuredOutputs | None] = None


class GenerationBody(Body, SamplingFields):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "beam_width": (),
        "best_of": (1,),
        "early_stopping": (False,),
        "ec_transfer_params": ({},),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "moderation": (),
        "no_repeat_ngram_size": (0,),
        "prompt_embeds": (),
        "repetition_detection": (
            {},
            {"max_pattern_size": 0},
            {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0},
        ),
        "return_prompt_text": (False,),
        "return_tokens_as_token_ids": (False,),
        "structural_tag": (),
        "thinking_token_budget": (-1,),
        "top_a": (0,),
        "typical_p": (1,),
        "truncate_prompt_tokens": (),
        "vllm_xargs": ({},),
    }

    stream: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None

    def output_format(self) -> tuple[Json | None, str]:
        """OpenAI's field for a structured output, as `structured_outputs`, and its name."""
        raise NotImplementedError

    def sampling_params(self, frontend: InputProcessor, **overrides: Any) -> SamplingParams:
        given = {name: value for name in SamplingFields.model_fields if (value := getattr(self, name)) is not None}
        structured, param = self.output_format()
        if structured and given.setdefault("structured_outputs", structured) is not structured:
            raise RequestError(f"Give {param} or structured_outputs, and not both.", param)
        return SamplingParams(**frontend.sampling_defaults | given | overrides)

    def requests(
        self, caller: Caller, prompts: Sequence[Sequence[int]], params: SamplingParams, shape: OutputStructure
    ) -> tuple[list[Request], Grammar | None]:
        frontend = caller.model.frontend
        grammar = frontend.grammar(
            params, shape, "structured_outputs" if self.structured_outputs is not None else self.output_format()[1]
        )
        if grammar and len(grammar.draft) * len(prompts) * params.n > MAX_GRAMMAR_COPIES_BYTES:
            limit = f"{MAX_GRAMMAR_COPIES_BYTES >> 20} MiB"
            raise RequestError(f"The size of {grammar.param} times the choices is above the limit of {limit}.", "n")
        if len(params.logit_bias or ()) * len(prompts) > MAX_BIASES:
            raise RequestError(
                f"logit_bias times the prompts is above the limit of {MAX_BIASES} entries.", "logit_bias"
            )
        options: Json = {"priority": self.priority or 0, "cache_salt": self.cache_salt, "tenant": caller.tenant}
        options["adapter"] = caller.model.adapter_for(self.model)
        requests = (frontend.request(prompt, params, caller.limits, **options) for prompt in prompts)
        return [replace(request, prompt=array("I", request.prompt)) for request in requests], grammar


class ChoicesBody(GenerationBody):
    """Of completions and chat."""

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
    def answer_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def output_format(self) -> tuple[Json | None, str]:
        format = self.response_format or ResponseFormat(type="text")
        return (format.json_schema or SchemaFormat(schema=format.bare_schema)).structured_outputs(
            format.type, "response_format"
        ), "response_format"

    def sampling_params(self, frontend: InputProcessor, **overrides: Any) -> SamplingParams:
        own = {"n": 1 if self.n is None else self.n, "prompt_logprobs": self.prompt_logprobs}
        return super().sampling_params(frontend, **own | overrides)

    def beam_searches(self, requests: list[Request], grammar: Grammar | None) -> list[BeamSearch]:
        length_penalty = 1 if self.length_penalty is None else self.length_penalty
        if not self.use_beam_search:
            if length_penalty != 1:
                raise RequestError("length_penalty needs use_beam_search.", "length_penalty")
            return []
        check_length_penalty(length_penalty)
        for name, harmless in _NOT_WITH_BEAMS.items():
            if getattr(self, name) not in (None, *harmless):
                raise RequestError(
                    f"With use_beam_search, leave {name} out or set it to {json.dumps(harmless[0])}.", name
                )
        if grammar:
            name = "tool_choice" if grammar.param == "tools" else grammar.param
            raise RequestError(f"{name} asks for a grammar, which does not go with use_beam_search.", name)
        return [BeamSearch(request, length_penalty) for request in requests]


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
        elif step.islower() and step.isidentifier() and step not in ("str", "int", "float", "bool"):  # not a type
            path += f".{step}" if path else step
    if not path:
        return RequestError(f"The body must be a JSON object. {problem['msg']}.")
    return RequestError(f"{path}: {problem['msg']}.", path)
