"""POST /v1/embeddings, and what the routes of every pooling model share."""

import base64
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import AliasChoices, Field

from common_engine.frontend.input_processor import tenant_salt
from common_engine.frontend.pooling import PoolingParams, PoolingProcessor, PoolingPrompt, Vector
from common_engine.support.errors import RequestError
from router.api.interface import Body, Json, PoolingReply, PreparedPooling, UnsupportedFields
from router.api.openai.protocol import FAIL_FAST, TokenIds
from router.api.served_models import ServedModel
from router.streams.stats import Usage

MAX_INPUTS = 2048
Texts = Annotated[list[str], FAIL_FAST]


class PoolingBody(Body):
    unsupported: ClassVar[UnsupportedFields] = {
        "chat_template": (),
        "instruction": (),
        "messages": (),
        "truncation_side": ("right",),
    }

    truncate_prompt_tokens: int | None = None
    # vLLM has had three names for it.
    use_activation: Annotated[
        bool | None, Field(validation_alias=AliasChoices("use_activation", "activation", "normalize"))
    ] = None
    prompt_name: str | None = None
    add_special_tokens: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None

    def pooling_params(self, model: ServedModel, num_inputs: int, **overrides: Any) -> PoolingParams:
        """It also checks that there is room for the inputs, before they are tokenised."""
        if not 0 < num_inputs <= MAX_INPUTS:
            raise RequestError(f"A request must have from 1 to {MAX_INPUTS} inputs, not {num_inputs}.")
        model.check_queue_room(num_inputs)
        fields: dict[str, Any] = {
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "use_activation": self.use_activation,
            "prompt_name": self.prompt_name,
            "add_special_tokens": self.add_special_tokens is not False,
        }
        params = PoolingParams(**fields | overrides)
        model.input_processor.pooling.check_params(params, model.limits)
        return params

    def prepared(self, model: ServedModel, prompts: Sequence[PoolingPrompt], reply: PoolingReply) -> PreparedPooling:
        salt = tenant_salt(model.tenant, self.cache_salt)
        adapter = model.adapter_digest(self.model)
        requests = [
            model.input_processor.pooling.request(
                prompt, model.limits, priority=self.priority or 0, cache_salt=salt, adapter=adapter
            )
            for prompt in prompts
        ]
        return PreparedPooling(model_id=model.id, requests=requests, reply=reply)


class InputsBody(PoolingBody):
    input: str | TokenIds | Texts | Annotated[list[TokenIds], FAIL_FAST]

    @property
    def inputs(self) -> list[str | list[int]]:
        is_batch = isinstance(self.input, list) and not (self.input and isinstance(self.input[0], int))
        return cast(list[str | list[int]], self.input if is_batch else [self.input])

    def prompts(self, model: ServedModel, params: PoolingParams) -> list[PoolingPrompt]:
        return model.input_processor.pooling.tokenize_all(self.inputs, params, model.limits)


class EmbeddingBody(InputsBody):
    unsupported: ClassVar[UnsupportedFields] = {
        **PoolingBody.unsupported,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


def prepare_embeddings(body: EmbeddingBody, model: ServedModel) -> PreparedPooling:
    params = body.pooling_params(model, len(body.inputs), dimensions=body.dimensions)
    reply = EmbeddingReply(model.name_in_reply(body.model), params, is_base64=body.encoding_format == "base64")
    return body.prepared(model, body.prompts(model, params), reply)


@dataclass(frozen=True)
class EmbeddingReply:
    model: str
    params: PoolingParams
    is_base64: bool

    def whole(self, pooling: PoolingProcessor, results: Sequence[Vector], usage: Usage) -> Json:
        def entry(index: int, pooled: Vector) -> Json:
            vector = pooling.embedding(pooled, self.params)
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self.is_base64 else vector.tolist()
            return {"index": index, "object": "embedding", "embedding": embedding}

        data = (entry(index, pooled) for index, pooled in enumerate(results))
        return list_fields("embd", self.model, usage) | {"data": data}


def list_fields(id_prefix: str, model: str, usage: Usage) -> Json:
    """Returns the fields around the `data` of a reply."""
    return {
        "id": f"{id_prefix}-{secrets.token_hex(16)}",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "usage": {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens, "completion_tokens": 0},
    }
