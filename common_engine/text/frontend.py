"""Turns what a user sends into engine requests, for the router and `LLM` alike."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from common_engine.checkpoint import Checkpoint
from common_engine.errors import RequestError, StartupError
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Limits, Request
from common_engine.text.chat_template import ChatTemplate
from common_engine.text.messages import plain_messages
from common_engine.text.tokenizer import Tokenizer

MAX_SALT_LENGTH = 1024
_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Frontend:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = Tokenizer(checkpoint)
        self.sampling_defaults = _sampling_defaults(checkpoint)
        self._template = ChatTemplate.of(checkpoint, self.tokenizer.named_tokens)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str, limits: Limits, *, add_special_tokens: bool = True) -> list[int]:
        if not text:
            raise RequestError("The prompt is empty.", "prompt")
        # Tokenising takes time and memory, so text that cannot fit is refused by its length.
        if len(text) > limits.context * self.tokenizer.longest_token:
            raise RequestError(
                f"The maximum context length is {limits.context} tokens, and the prompt has {len(text)} characters.",
                "prompt",
                code="context_length_exceeded",
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True) -> str:
        """The template places the special tokens, so the result is encoded without adding any."""
        if self._template is None:
            raise RequestError("This model has no chat template. Send it plain prompts instead.", "messages")
        return self._template.render(plain_messages(messages), {"add_generation_prompt": add_generation_prompt})

    def request(
        self,
        prompt: list[int],
        params: SamplingParams,
        limits: Limits,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Request:
        """Fixes all that was left open, so that any node would give the same answer."""
        if cache_salt is not None and not (isinstance(cache_salt, str) and 0 < len(cache_salt) <= MAX_SALT_LENGTH):
            raise RequestError(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters.", "cache_salt")
        limits.check_tokens("stop_token_ids", params.stop_token_ids or ())
        end_ids = (
            () if params.ignore_eos else (token for token in self.tokenizer.end_ids if 0 <= token < limits.vocab_size)
        )
        fixed = dataclasses.replace(
            params,
            seed=secrets.randbits(63) if params.seed is None else params.seed,
            max_tokens=params.max_tokens or max(limits.context - len(prompt), params.min_tokens, 1),
            stop_token_ids=sorted({*end_ids, *(params.stop_token_ids or ())}),
        )
        request = Request(prompt, fixed, priority, cache_salt or "")
        limits.check(request)
        return request


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.json("generation_config.json")
    defaults = {name: config[name] for name in _DEFAULTS if config.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(f"Fix the model's generation_config.json: {error}") from None
    return defaults
