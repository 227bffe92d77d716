"""Tokenises a text or a chat for the routes that only count tokens or return them."""

from common_engine.frontend.chat.renderer import ChatPrompt
from common_engine.protocol.request import Limits
from common_engine.support.errors import RequestError
from router.api.served_models import ServedModel

# A text need not fit the context, since one use of these routes is to find where to cut it.
MAX_CHARACTERS = 4 << 20
MAX_TOKENIZED = 1 << 18  # A model with a longer context has that as its limit instead.


def encode_prompt(prompt: str | ChatPrompt, model: ServedModel, *, add_special_tokens: bool) -> list[int]:
    input_processor = model.input_processor
    text = prompt if isinstance(prompt, str) else prompt.text
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The prompt is above the limit of {MAX_CHARACTERS} characters.", "prompt")
    max_tokens = max(MAX_TOKENIZED, model.max_model_len or 0)
    too_long = RequestError(f"The prompt is above the limit of {max_tokens} tokens.", "prompt")
    if input_processor.tokenizer.is_far_longer(text, max_tokens):
        raise too_long
    if isinstance(prompt, ChatPrompt) and prompt.images:
        # The limits are only a bound on the work, so those of no particular node will do.
        limits = Limits(input_processor.vocab_size, max_tokens, max_tokens, takes_priorities=False)
        encoded = input_processor.encode_chat(
            prompt, limits, add_special_tokens=add_special_tokens, fetched=model.fetched_media
        )
        token_ids = list(encoded.token_ids)
    elif isinstance(prompt, ChatPrompt) and prompt.encode:
        token_ids = prompt.encode()
    else:
        token_ids = input_processor.tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if len(token_ids) > max_tokens:
        raise too_long
    return token_ids
