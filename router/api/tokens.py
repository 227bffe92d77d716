"""POST /tokenize and /detokenize, in vLLM's shapes. They need no node."""

from typing import Annotated

from pydantic import Field, SkipValidation

from common_engine.protocol.request import check_token_ids
from common_engine.support.errors import RequestError
from router.api import shapes
from router.api.bodies import Body, Tokens
from router.api.chat import ChatFields
from router.api.endpoint import Json, ServedModel

# Text need not fit the context, since one use of these routes is to find where to cut it.
MAX_CHARACTERS = 4 << 20
MAX_TOKENIZED = 1 << 18  # or the context, if that is longer
MAX_TOKENS = 1 << 20


class TokenizeBody(ChatFields):
    prompt: str | None = None
    messages: SkipValidation[list[shapes.Message] | None] = None  # type: ignore[assignment]
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: Annotated[Tokens, Field(max_length=MAX_TOKENS)]


def tokenize(data: bytes, model: ServedModel, context: int | None) -> Json:
    body = TokenizeBody.parse(data, model)
    tokenizer = model.frontend.tokenizer
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    chat = model.frontend.render_chat(body.chat()) if body.prompt is None else None
    text = chat.text if chat else body.prompt or ""
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The prompt is above the limit of {MAX_CHARACTERS} characters.", "prompt")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    limit = max(MAX_TOKENIZED, context or 0)
    too_long = RequestError(f"The prompt is above the limit of {limit} tokens.", "prompt")
    if tokenizer.is_far_longer(text, limit):
        raise too_long
    tokens = chat.encode() if chat and chat.encode else tokenizer.encode(text, add_special_tokens=special)
    if len(tokens) > limit:
        raise too_long
    names = [tokenizer.name_of(token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names}


def detokenize(data: bytes, model: ServedModel, context: int | None) -> Json:
    tokens = DetokenizeBody.parse(data, model).tokens
    tokenizer = model.frontend.tokenizer
    check_token_ids("tokens", tokens, model.frontend.vocab_size)
    return {"prompt": tokenizer.decode(tokens)}
