"""Writes the response of /v1/messages, whole or as a stream of events, and Anthropic's shape of errors."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.parser import MessageDelta, PartKind
from common_engine.support.errors import RequestError
from router.api.interface import Json
from router.api.lazy_json import RawJson, server_sent_event
from router.api.openai.protocol import without_surrogates
from router.http.memory import PackedList
from router.streams.stats import Usage

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}
# For each kind of part, these are the type of its delta, and the field that holds its text.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


def error_body(error: RequestError) -> Json:
    error_type = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": without_surrogates(str(error))}}


class _Block(NamedTuple):
    first_part: MessageDelta
    texts: list[str]


class MessageReply:
    """Implements `Reply`. A message has one choice, so the index of a delta is always 0."""

    def __init__(self, model: str, *, shows_thinking: bool) -> None:
        self.model = model
        self.bytes_kept_per_token = 8
        self._shows_thinking = shows_thinking
        self._head = {"id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant", "model": model}
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._has_started = False
        self._block_index = -1
        self._block_kind: PartKind | None = None

    def start_stream(self, usage: Usage) -> Iterable[bytes]:
        return ()  # The first event reports the cached tokens, which are known only with the first token.

    def stream(self, index: int, delta: ChoiceDelta, usage: Usage) -> Iterator[bytes]:
        if not self._has_started:
            self._has_started = True
            yield from _event("message_start", message=self._message([], usage))
        for part in self._visible_parts(delta):
            if _starts_block(part, self._block_kind):
                yield from self._stop_block()
                self._block_index += 1
                self._block_kind = part.kind
                yield from _event("content_block_start", index=self._block_index, content_block=_describe(part, ""))
            if part.kind != "call":
                delta_type, field = _DELTAS[part.kind]
                block_delta = {"type": delta_type, field: part.text}
                yield from _event("content_block_delta", index=self._block_index, delta=block_delta)
        if delta.finish_reason:
            self._ending = _ending(delta)

    def relay(self, try_write: Callable[[bytes], bool], index: int, delta: ChoiceDelta) -> bool:
        continues_text = self._block_kind == "content" and [part.kind for part in delta.parts] == ["content"]
        # Such a delta changes no state, so nothing has to be undone if the write fails.
        return continues_text and try_write(b"".join(self.stream(index, delta, Usage())))

    def end_stream(self, usage: Usage) -> Iterator[bytes]:
        yield from self._stop_block()
        yield from _event("message_delta", delta=self._ending, usage=_usage_fields(usage))
        yield from _event("message_stop")

    def fail_stream(self, error: RequestError, usage: Usage) -> Iterator[bytes]:
        return _event("error", error=error_body(error)["error"])

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        blocks: list[_Block] = []
        for delta in choices[0]:
            for part in self._visible_parts(delta):
                if _starts_block(part, blocks[-1].first_part.kind if blocks else None):
                    blocks.append(_Block(part, []))
                if part.kind != "call":
                    blocks[-1].texts.append(part.text)
        self._ending = _ending(choices[0].last)
        return self._message([_describe(block.first_part, "".join(block.texts)) for block in blocks], usage)

    def _visible_parts(self, delta: ChoiceDelta) -> list[MessageDelta]:
        return [part for part in delta.parts if part.kind != "reasoning" or self._shows_thinking]

    def _stop_block(self) -> Iterable[bytes]:
        return _event("content_block_stop", index=self._block_index) if self._block_kind else ()

    def _message(self, content: list[Json], usage: Usage) -> Json:
        return self._head | {"content": content} | self._ending | {"usage": _usage_fields(usage)}


def _starts_block(part: MessageDelta, open_kind: PartKind | None) -> bool:
    return part.kind == "call" or part.kind not in (open_kind, "arguments")


def _describe(first_part: MessageDelta, text: str) -> Json:
    """Returns the block that begins with this part, and whose text or arguments are `text`."""
    if first_part.kind == "content":
        return {"type": "text", "text": text}
    if first_part.kind == "reasoning":
        # Clients send the signature back, and only Anthropic's servers check it.
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": first_part.text, "input": _input(text)}


def _input(arguments: str) -> RawJson:
    """The input must be an object even if `max_tokens` has cut the call short."""
    try:
        return RawJson(json.dumps(json.loads(arguments), allow_nan=False))
    except (ValueError, RecursionError):
        return RawJson("{}")


def _ending(last: ChoiceDelta) -> Json:
    if last.finish_reason == "stop" and isinstance(last.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
    return {"stop_reason": _STOP_REASONS[last.finish_reason or "stop"], "stop_sequence": None}


def _usage_fields(usage: Usage) -> Json:
    """Unlike OpenAI's, Anthropic's count of input tokens leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _event(event_type: str, **fields: object) -> Iterator[bytes]:
    yield f"event: {event_type}\n".encode()
    yield from server_sent_event({"type": event_type, **fields})
