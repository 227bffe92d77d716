"""What OpenAI's generating routes share: the sampling fields of a request, and the shapes of errors and logprobs."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import BaseModel, BeforeValidator, Field, SkipValidation, StrictInt
from typing_extensions import TypedDict

from common_engine.frontend.input_processor import EnginePrompt, InputProcessor, ProcessedInputs
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import Logprobs
from common_engine.protocol.media import MediaItem
from common_engine.protocol.params import SamplingParams
from common_engine.support.errors import RequestError
from router.api.interface import Body, Json, UnsupportedFields
from router.api.served_models import ServedModel

# A list stops at its first wrong item, since an error for each item could take more memory than the request.
FAIL_FAST = Field(fail_fast=True)
TokenIds = Annotated[list[StrictInt], FAIL_FAST]
# A request's images travel to a node in one message, which is built on the event loop.
MAX_IMAGES_BYTES = 32 << 20
# Each choice has its own copy of the grammar, and each prompt its own copy of the biases.
MAX_GRAMMAR_COPIES_BYTES = 64 << 20
MAX_BIASES = 1 << 18


class OpenAIBody(Body):
    advice: ClassVar[Mapping[str, str]] = {
        "beam": "The width is n.",
        "function": "Use tool_choice.",
        "functions": "Use tools.",
        "guided": "Use structured_outputs.",
        "kv": "The router moves KV between nodes itself.",
        "reasoning": "Use reasoning.effort.",
        "conversation": "Use previous_response_id.",
        "previous": "Use previous_response_id.",
    }


class TemplateFields(OpenAIBody):
    """The fields of the routes that render a chat template."""

    unsupported: ClassVar[UnsupportedFields] = {
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none",),
        "functions": ([],),
    }

    chat_template_kwargs: dict[str, Any] | None = None

    def template_variables(self, reasoning_effort: str | None) -> Json:
        variables: Json = {}
        if reasoning_effort:
            variables = {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        return variables | (self.chat_template_kwargs or {})


class SchemaFormat(BaseModel):
    name: str | None = None
    description: str | None = None
    # The grammar builder checks a schema, with limits on its size and depth.
    json_schema: SkipValidation[dict[str, Any] | None] = Field(default=None, alias="schema")
    strict: bool | None = None

    def as_structured_outputs(self, format_type: str, param: str) -> Json | None:
        if format_type == "json_schema" and self.json_schema is None:
            raise RequestError(f"{param} has the type json_schema, but no schema.", param)
        if format_type == "text":
            return None
        return {"json_object": True} if self.json_schema is None else {"json": self.json_schema}


class StructuredOutputs(TypedDict, total=False):
    json: dict[str, Any] | str
    json_object: bool
    regex: str
    choice: list[str]
    grammar: str


class FunctionDefinition(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    strict: NotRequired[bool]


FormatType = Literal["text", "json_object", "json_schema"]


def _read_logit_bias(value: Any) -> dict[int, float]:
    """Stops at the first wrong entry. pydantic would make an error of each, unless it is 2.14 or later."""
    try:
        return {int(token_id): float(bias) for token_id, bias in value.items()}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise ValueError("it must map token ids to numbers") from None


class SamplingFields(BaseModel):
    """These fields go into `SamplingParams` under the same names."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_read_logit_bias)] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Annotated[list[str], FAIL_FAST] | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Annotated[list[str], FAIL_FAST] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    structured_outputs: SkipValidation[StructuredOutputs | None] = None  # The grammar builder checks it.


class GenerationBody(OpenAIBody, SamplingFields):
    unsupported: ClassVar[UnsupportedFields] = {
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
        "top_a": (0,),
        "typical_p": (1,),
        "truncation_side": ("left",),
        "vllm_xargs": ({},),
    }
    # This is the name of the route's own field for a structured output.
    format_param: ClassVar[str]

    stream: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None

    @property
    def may_truncate(self) -> bool:
        return self.truncate_prompt_tokens is not None

    @abstractmethod
    def format_as_structured_outputs(self) -> Json | None:
        """Returns the field that `format_param` names, in the shape of vLLM's `structured_outputs`."""

    def sampling_params(self, input_processor: InputProcessor, **overrides: Any) -> SamplingParams:
        fields = {name: getattr(self, name) for name in SamplingFields.model_fields}
        given = {name: value for name, value in fields.items() if value is not None}
        if structured_outputs := self.format_as_structured_outputs():
            if self.structured_outputs is not None:
                raise RequestError(f"Give {self.format_param} or structured_outputs, and not both.", self.format_param)
            given["structured_outputs"] = structured_outputs
        return SamplingParams(**(input_processor.sampling_defaults.params | given | overrides))

    def process(
        self, model: ServedModel, prompts: Sequence[EnginePrompt], params: SamplingParams, structure: OutputStructure
    ) -> ProcessedInputs:
        """Makes the engine requests, within the limits on what one HTTP request may have copied."""
        if len(params.logit_bias or ()) * len(prompts) > MAX_BIASES:
            message = f"logit_bias times the prompts is above the limit of {MAX_BIASES} entries."
            raise RequestError(message, "logit_bias")
        if images := [item for prompt in prompts for item in prompt.media]:
            self._check_with_images(images)
        inputs = model.input_processor.process(
            prompts,
            params,
            model.limits,
            structure=structure,
            grammar_param=self.format_param if self.structured_outputs is None else "structured_outputs",
            priority=self.priority or 0,
            cache_salt=self.cache_salt,
            tenant=model.tenant,
            adapter=model.adapter_digest(self.model),
            default_seed=model.default_seed,
        )
        grammar = inputs.grammar
        if grammar and len(grammar.source) * len(prompts) * params.n > MAX_GRAMMAR_COPIES_BYTES:
            limit = f"{MAX_GRAMMAR_COPIES_BYTES >> 20} MiB"
            raise RequestError(f"The size of {grammar.param} times the choices is above the limit of {limit}.", "n")
        return inputs

    def _check_with_images(self, images: list[MediaItem]) -> None:
        # A beam search would send the images to its node again for every beam of every step.
        for name in ("mm_processor_kwargs", "media_io_kwargs", "use_beam_search"):
            if getattr(self, name, None):
                raise RequestError(f"{name} is not supported together with images.", name, code="unsupported_parameter")
        if sum(len(image.data) for image in images) > MAX_IMAGES_BYTES:
            raise RequestError(f"The images are above the limit of {MAX_IMAGES_BYTES >> 20} MiB in all.", "messages")


def error_body(error: RequestError) -> Json:
    if error.status >= 500:
        error_type = "server_error"
    elif error.status == 429:
        error_type = "rate_limit_error"
    else:
        error_type = "invalid_request_error"
    param = without_surrogates(error.param) if error.param else error.param
    return {
        "error": {"message": without_surrogates(str(error)), "type": error_type, "param": param, "code": error.code}
    }


def without_surrogates(text: str) -> str:
    """An error may quote a lone surrogate from the request, which JSON in UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def token_logprobs(logprobs: Logprobs, tokenizer: Tokenizer) -> Json:
    """Returns one position's logprobs in the shape of the chat and responses routes."""

    def describe(token_id: int, logprob: float) -> Json:
        token_bytes = list(tokenizer.token_bytes(token_id))
        return {"token": tokenizer.token_text(token_id), "logprob": logprob, "bytes": token_bytes}

    top_logprobs = [describe(token_id, logprob) for token_id, logprob in logprobs.top]
    return describe(logprobs.token, logprobs.logprob) | {"top_logprobs": top_logprobs}
