"""vLLM's own routes, for tokenising and scoring. They have OpenAI's keys and errors."""

from typing import Annotated

from pydantic import Field

from common_engine.frontend.chat.messages import Messages
from common_engine.protocol.request import Limits, check_token_ids
from common_engine.support.errors import RequestError
from router.api.interface import Body, ConversionRoute, Dialect, InferenceRoute, Json, ServedModel
from router.api.openai.chat import ChatFields
from router.api.openai.embeddings import InputsBody
from router.api.openai.protocol import TokenIds
from router.api.openai.routes import DIALECT as OPENAI
from router.api.vllm.scoring import RerankBody, ScoreBody, prepare_classification, prepare_rerank, prepare_score

# A text need not fit the context, since one use of these routes is to find where to cut it.
MAX_CHARACTERS = 4 << 20
MAX_TOKENIZED = 1 << 18  # A model with a longer context has that as its limit instead.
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
    chat = None
    text = body.prompt
    if text is None:
        chat = model.input_processor.render_chat(body.chat(is_streamed=False))
        text = chat.text
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The prompt is above the limit of {MAX_CHARACTERS} characters.", "prompt")
    max_tokens = max(MAX_TOKENIZED, model.max_model_len or 0)
    too_long = RequestError(f"The prompt is above the limit of {max_tokens} tokens.", "prompt")
    if tokenizer.is_far_longer(text, max_tokens):
        raise too_long
    if chat and chat.images:
        # The limits are only a bound on the work, so those of no particular node will do.
        limits = Limits(model.input_processor.vocab_size, max_tokens, max_tokens, takes_priorities=False)
        add_special_tokens = bool(body.add_special_tokens)
        encoded = model.input_processor.encode_chat(
            chat, limits, add_special_tokens=add_special_tokens, fetched=model.fetched_media
        )
        token_ids = list(encoded.token_ids)
    elif chat and chat.encode:
        token_ids = chat.encode()
    else:
        # A chat template writes its own special tokens, so by default only a plain prompt gets them added.
        add_special_tokens = chat is None if body.add_special_tokens is None else body.add_special_tokens
        token_ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if len(token_ids) > max_tokens:
        raise too_long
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
