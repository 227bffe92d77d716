"""OpenAI's API: completions, chat completions, responses, embeddings, audio, and the list of models."""

import time

from router.api.interface import Dialect, GetRoute, InferenceRoute, Json, KeyHeader
from router.api.openai.audio import AudioBody, prepare_transcription, prepare_translation
from router.api.openai.chat import ChatBody, prepare_chat
from router.api.openai.completions import CompletionBody, prepare_completion
from router.api.openai.embeddings import EmbeddingBody, prepare_embeddings
from router.api.openai.protocol import error_body
from router.api.openai.responses import ResponsesBody, prepare_response
from router.api.served_models import ServedModel, ServedModels

_START_TIME = int(time.time())


def list_models(models: ServedModels) -> Json:
    return {"object": "list", "data": [_model_card(model, name) for model, name in models.listed()]}


def retrieve_model(models: ServedModels, name: str) -> Json:
    model = models.find(name)
    return _model_card(model, name or model.name)


def _model_card(model: ServedModel, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": _START_TIME,
        "owned_by": "baton",
        "root": model.root,
        "parent": None if name in model.names else model.name,
        "max_model_len": model.max_model_len,
    }


DIALECT = Dialect(
    # Anthropic's clients list the models too, with their own header.
    key_headers=[KeyHeader("Authorization", scheme="Bearer"), KeyHeader("x-api-key")],
    error_body=error_body,
    post_routes=[
        InferenceRoute("/v1/chat/completions", ChatBody, prepare_chat),
        InferenceRoute("/v1/completions", CompletionBody, prepare_completion),
        InferenceRoute("/v1/responses", ResponsesBody, prepare_response),
        InferenceRoute("/v1/embeddings", EmbeddingBody, prepare_embeddings, task="embed"),
        InferenceRoute("/v1/audio/transcriptions", AudioBody, prepare_transcription, task="transcription"),
        InferenceRoute("/v1/audio/translations", AudioBody, prepare_translation, task="transcription"),
    ],
    get_routes=[
        GetRoute("/v1/models", list_models),
        GetRoute("/v1/models/{name:path}", retrieve_model),
    ],
)
