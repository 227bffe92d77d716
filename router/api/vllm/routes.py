"""vLLM's own routes, for tokenising and scoring. They have OpenAI's keys and errors."""

from typing import Annotated

from pydantic import Field

from common_engine.frontend.chat.messages import Messages
from common_engine.protocol.request import check_token_ids
from common_engine.support.errors import RequestError
from router.api.interface import Body, ConversionRoute, Dialect, InferenceRoute, Json
from router.api.openai.chat import ChatFields
from router.api.openai.embeddings import InputsBody
from router.api.openai.protocol import TokenIds
from router.api.openai.routes import DIALECT as OPENAI
from router.api.served_models import ServedModel
from router.api.tokenizing import encode_prompt
from router.api.vllm.scoring import RerankBody, ScoreBody, prepare_classification, prepare_rerank, prepare_score

MAX_DETOKENIZED = 1 << 20


class TokenizeBody(ChatFields):
    prompt: str | None = None
    messages: Messages | None = None  # type: ignore[assignment]
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: Annotated[TokenIds, Field(max_length=MAX_DETOKENIZED)]


def tokenize(body: TokenizeBody, model: ServedModel) -> Json:
    tokenizer = model.input_processor.tokenizer
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    prompt = model.input_processor.render_chat(body.chat(is_streamed=False)) if body.prompt is None else body.prompt
    # A chat template writes its own special tokens, so by default only a plain prompt gets them added.
    add_special_tokens = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
    token_ids = encode_prompt(prompt, model, add_special_tokens=add_special_tokens)
    return {
        "count": len(token_ids),
        "max_model_len": model.max_model_len,
        "tokens": token_ids,
        "token_strs": [tokenizer.id_to_token(token_id) for token_id in token_ids] if body.return_token_strs else None,
    }


def detokenize(body: DetokenizeBody, model: ServedModel) -> Json:
    check_token_ids("tokens", body.tokens, model.input_processor.vocab_size)
    return {"prompt": model.input_processor.tokenizer.decode(body.tokens)}


DIALECT = Dialect(
    key_headers=OPENAI.key_headers,
    error_body=OPENAI.error_body,
    post_routes=[
        ConversionRoute("/tokenize", TokenizeBody, tokenize),
        ConversionRoute("/detokenize", DetokenizeBody, detokenize),
        InferenceRoute("/classify", InputsBody, prepare_classification, task="classify"),
        *(InferenceRoute(path, ScoreBody, prepare_score, task="score") for path in ("/v1/score", "/score")),
        *(
            InferenceRoute(path, RerankBody, prepare_rerank, task="score")
            for path in ("/v1/rerank", "/v2/rerank", "/rerank")
        ),
    ],
)
