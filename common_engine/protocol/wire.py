"""Converts between the engine's types and their wire messages."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, cast

from google.protobuf.message import Message

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import FinishReason, Logprobs, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Limits, Request, SchedulingHints

_PARAMS = tuple(pb.Params.DESCRIPTOR.fields_by_name)
_PLAIN = ("priority", "cache_salt", "grammar", "resumed", "adapter")
STEP_SECONDS_EDGES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)


def fields_of(message: Message) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}


def encode_request(request: Request) -> pb.Request:
    params = pb.Params(**{name: getattr(request.params, name) for name in _PARAMS}) if request.params else None
    output_tokens = {choice: pb.TokenIds(tokens=tokens) for choice, tokens in (request.output_tokens or {}).items()}
    plain = {name: getattr(request, name) for name in _PLAIN}
    return pb.Request(
        prompt=request.prompt,
        params=params,
        output_tokens=output_tokens,
        hints=pb.SchedulingHints(**dataclasses.asdict(request.hints)),
        **plain,
    )


def decode_request(message: pb.Request) -> Request:
    params = _decode_params(message.params) if message.HasField("params") else None
    output_tokens = {choice: list(message.output_tokens[choice].tokens) for choice in sorted(message.output_tokens)}
    hints = SchedulingHints(**fields_of(message.hints)) if message.HasField("hints") else SchedulingHints()
    plain = {name: getattr(message, name) for name in _PLAIN}
    return Request(list(message.prompt), params, output_tokens=output_tokens or None, hints=hints, **plain)


def _decode_params(message: pb.Params) -> SamplingParams:
    fields = {name: getattr(message, name) for name in _PARAMS}
    fields |= {name: None for name in ("logprobs", "prompt_logprobs") if not message.HasField(name)}
    fields |= {"logit_bias": dict(message.logit_bias), "stop_token_ids": list(message.stop_token_ids)}
    return SamplingParams(**fields)


def add_token(outputs: pb.Outputs, wire_id: int, token: Token) -> None:
    outputs.tokens.add(
        id=wire_id,
        choice=token.choice,
        token=token.token,
        logprobs=token.logprobs and _encode_logprobs(token.logprobs),
        finish_reason=token.finish_reason,
        cached_tokens=token.cached_tokens,
        queue_seconds=token.queue_seconds,
        transfer_seconds=token.transfer_seconds,
        prompt_logprobs=map(_encode_logprobs, token.prompt_logprobs) if token.prompt_logprobs else None,
    )


def decode_token(message: pb.Token) -> Token:
    return Token(
        message.id,
        message.choice,
        message.token,
        _decode_logprobs(message.logprobs) if message.HasField("logprobs") else None,
        cast(FinishReason, message.finish_reason) or None,
        message.cached_tokens,
        _EncodedLogprobs(scores) if (scores := message.prompt_logprobs) else [],
        message.queue_seconds,
        message.transfer_seconds,
    )


def _encode_logprobs(entry: Logprobs) -> pb.Logprobs:
    tokens = [token for token, _ in entry.top]
    values = [value for _, value in entry.top]
    return pb.Logprobs(
        token=entry.token, logprob=entry.logprob, rank=entry.rank, top_tokens=tokens, top_logprobs=values
    )


def _decode_logprobs(message: pb.Logprobs) -> Logprobs:
    top = list(zip(message.top_tokens, message.top_logprobs, strict=True))
    return Logprobs(message.token, message.logprob, message.rank, top)


class _EncodedLogprobs(Sequence[Logprobs]):
    """A prompt's logprobs, each decoded only when it is read. As objects they would take ten times the memory."""

    def __init__(self, messages: Iterable[pb.Logprobs]) -> None:
        self._entries = [message.SerializeToString() for message in messages]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        return _decode_logprobs(pb.Logprobs.FromString(self._entries[index]))


def encode_limits(limits: Limits) -> pb.Limits:
    return pb.Limits(**dataclasses.asdict(limits))


def decode_limits(message: pb.Limits) -> Limits:
    return dataclasses.replace(Limits(**fields_of(message)), adapters=dict(message.adapters))
