"""POST /v1/score, /v1/rerank and /classify, in vLLM's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from common_engine.frontend.pooling import PoolingParams, PoolingProcessor, Vector
from router.api.interface import Json, PreparedPooling, UnsupportedFields
from router.api.openai.embeddings import InputsBody, PoolingBody, Texts, list_fields
from router.api.openai.protocol import FAIL_FAST
from router.api.served_models import ServedModel
from router.streams.stats import Usage


class ScoreBody(PoolingBody):
    # vLLM has had several names for each side.
    text_1: Annotated[str | Texts, Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))]
    text_2: Annotated[str | Texts, Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))]


class Document(TypedDict):
    text: str


class RerankBody(PoolingBody):
    unsupported: ClassVar[UnsupportedFields] = {
        **PoolingBody.unsupported,
        "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,),
        "rank_fields": ([], ["text"]),
    }
    advice: ClassVar[dict[str, str]] = {"max": "Use truncate_prompt_tokens."}

    query: str
    documents: Annotated[list[str | Document], FAIL_FAST]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None


def prepare_score(body: ScoreBody, model: ServedModel) -> PreparedPooling:
    queries, documents = ([side] if isinstance(side, str) else side for side in (body.text_1, body.text_2))
    params = body.pooling_params(model, len(documents))
    prompts = model.input_processor.pooling.tokenize_pairs(queries, documents, params, model.limits)
    return body.prepared(model, prompts, ScoreReply(model.name_in_reply(body.model), params, len(documents)))


def prepare_rerank(body: RerankBody, model: ServedModel) -> PreparedPooling:
    documents = [document if isinstance(document, str) else document["text"] for document in body.documents]
    params = body.pooling_params(model, len(documents))
    prompts = model.input_processor.pooling.tokenize_pairs([body.query], documents, params, model.limits)
    reply = RerankReply(
        model=model.name_in_reply(body.model),
        params=params,
        num_documents=len(documents),
        top_n=body.top_n or len(documents),
        documents=None if body.return_documents is False else documents,
    )
    return body.prepared(model, prompts, reply)


def prepare_classification(body: InputsBody, model: ServedModel) -> PreparedPooling:
    params = body.pooling_params(model, len(body.inputs))
    reply = ClassificationReply(model.name_in_reply(body.model), params)
    return body.prepared(model, body.prompts(model, params), reply)


@dataclass(frozen=True)
class ScoreReply:
    model: str
    params: PoolingParams
    num_documents: int

    def whole(self, pooling: PoolingProcessor, results: Sequence[Vector], usage: Usage) -> Json:
        scores = pooling.scores(results, self.num_documents, self.params)
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        return list_fields("score", self.model, usage) | {"data": data}


@dataclass(frozen=True, kw_only=True)
class RerankReply:
    model: str
    params: PoolingParams
    num_documents: int
    top_n: int
    documents: list[str] | None  # This is None if the reply leaves them out.

    def whole(self, pooling: PoolingProcessor, results: Sequence[Vector], usage: Usage) -> Json:
        scores = pooling.scores(results, self.num_documents, self.params)
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]

        def entry(index: int) -> Json:
            document = {"document": {"text": self.documents[index]}} if self.documents else {}
            return {"index": index, "relevance_score": scores[index], **document}

        fields = list_fields("rerank", self.model, usage)
        return {"id": fields["id"], "model": self.model, "usage": fields["usage"], "results": map(entry, best_first)}


@dataclass(frozen=True)
class ClassificationReply:
    model: str
    params: PoolingParams

    def whole(self, pooling: PoolingProcessor, results: Sequence[Vector], usage: Usage) -> Json:
        labels = pooling.config.labels

        def entry(index: int, logits: Vector) -> Json:
            probs = pooling.probabilities(logits, self.params)
            return {"index": index, "label": labels[logits.argmax()], "probs": probs, "num_classes": len(labels)}

        data = (entry(index, logits) for index, logits in enumerate(results))
        return list_fields("classify", self.model, usage) | {"data": data}
