"""Converts between the engine's types and their wire messages."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from google.protobuf.message import Message

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import TRY_ELSEWHERE, FinishReason, Logprobs, Pooled, Token
from common_engine.protocol.media import MediaItem
from common_engine.protocol.membership import Role
from common_engine.protocol.params import ReasoningLimit, SamplingParams
from common_engine.protocol.request import ROUTED_TASKS, Limits, PoolingSpec, Request, SchedulingHints, Task
from common_engine.support.errors import RequestError

# Nodes count their steps in a histogram with these edges.
STEP_SECONDS_EDGES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
# A node runs those of its model's tasks that are listed for its role.
TASKS_BY_ROLE: dict[Role, frozenset[Task]] = {
    "encode": frozenset({Task.ENCODE}),
    "prefill": frozenset({Task.PREFILL, Task.ENCODE}),
    "decode": ROUTED_TASKS | {Task.ENCODE},
}

_PARAM_NAMES = tuple(pb.Params.DESCRIPTOR.fields_by_name)
_WIRE_TASKS = {task: getattr(pb, f"TASK_{task.name}") for task in Task}
_TASKS = {number: task for task, number in _WIRE_TASKS.items()}
_IMPLIED_TASKS = {"prefill": frozenset({Task.PREFILL}), "decode": frozenset({Task.GENERATE})}


def fields_of(message: Message) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}


def encode_request(request: Request) -> pb.Request:
    params = None
    if request.task is Task.GENERATE:
        fields = {name: getattr(request.params, name) for name in _PARAM_NAMES}
        fields["bad_words_token_ids"] = [pb.TokenIds(tokens=ids) for ids in request.params.bad_words_token_ids or ()]
        if limit := request.params.reasoning_limit:
            fields["reasoning_limit"] = pb.ReasoningLimit(**vars(limit))
        params = pb.Params(**fields)
    return pb.Request(
        task=_WIRE_TASKS[request.task],
        prompt=request.prompt,
        params=params,
        priority=request.priority,
        cache_salt=request.cache_salt,
        grammar=request.grammar,
        resumed=request.resumed,
        output_tokens={choice: pb.TokenIds(tokens=ids) for choice, ids in (request.output_tokens or {}).items()},
        hints=pb.SchedulingHints(**dataclasses.asdict(request.hints)),
        adapter=request.adapter,
        media=map(encode_media_item, request.media),
        encoder_prompt=request.encoder_prompt,
        pooling=pb.PoolingSpec(**vars(request.pooling)) if request.pooling else None,
    )


def encode_media_item(item: MediaItem) -> pb.MediaItem:
    return pb.MediaItem(**vars(item))


def decode_media_item(message: pb.MediaItem) -> MediaItem:
    return MediaItem(**fields_of(message))


def decode_request(message: pb.Request) -> Request:
    task = _decode_task(message)
    output_tokens = {choice: list(message.output_tokens[choice].tokens) for choice in sorted(message.output_tokens)}
    return Request(
        task=task,
        prompt=list(message.prompt),
        params=_decode_params(message.params) if task is Task.GENERATE else SamplingParams(),
        priority=message.priority,
        cache_salt=message.cache_salt,
        grammar=message.grammar,
        resumed=message.resumed,
        output_tokens=output_tokens or None,
        hints=_decode_hints(message.hints) if message.HasField("hints") else SchedulingHints(),
        adapter=message.adapter,
        media=tuple(map(decode_media_item, message.media)),
        encoder_prompt=tuple(message.encoder_prompt),
        pooling=PoolingSpec(**fields_of(message.pooling)) if message.HasField("pooling") else None,
    )


def _decode_hints(message: pb.SchedulingHints) -> SchedulingHints:
    fields = fields_of(message)
    fields["media_sources"] = tuple(message.media_sources)
    fields["tenant_weight"] = message.tenant_weight or 1
    return SchedulingHints(**fields)


def _decode_task(message: pb.Request) -> Task:
    if message.task == pb.TASK_UNSPECIFIED:
        return Task.GENERATE if message.HasField("params") else Task.PREFILL
    if message.task not in _TASKS:
        raise RequestError(f"This node does not know task number {message.task}.", status=TRY_ELSEWHERE)
    return _TASKS[message.task]


def _decode_params(message: pb.Params) -> SamplingParams:
    fields = fields_of(message)
    fields |= {name: None for name in ("logprobs", "prompt_logprobs") if not message.HasField(name)}
    fields["logit_bias"] = dict(message.logit_bias)
    fields["stop_token_ids"] = list(message.stop_token_ids)
    fields["allowed_token_ids"] = list(message.allowed_token_ids) or None
    fields["bad_words_token_ids"] = [list(word.tokens) for word in message.bad_words_token_ids] or None
    has_limit = message.HasField("reasoning_limit")
    fields["reasoning_limit"] = _decode_reasoning_limit(message.reasoning_limit) if has_limit else None
    return SamplingParams(**fields)


def _decode_reasoning_limit(message: pb.ReasoningLimit) -> ReasoningLimit:
    return ReasoningLimit(
        max_tokens=message.max_tokens,
        space_token_ids=list(message.space_token_ids),
        start_token_ids=list(message.start_token_ids),
        end_token_ids=list(message.end_token_ids),
        tool_call_token_ids=list(message.tool_call_token_ids),
    )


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
        _EncodedLogprobs(message.prompt_logprobs) if message.prompt_logprobs else [],
        message.queue_seconds,
        message.transfer_seconds,
    )


def add_pooled(outputs: pb.Outputs, wire_id: int, pooled: Pooled) -> None:
    values = pooled.values.astype("<f4").tobytes()
    outputs.pooled.add(
        id=wire_id, values=values, cached_tokens=pooled.cached_tokens, queue_seconds=pooled.queue_seconds
    )


def decode_pooled(message: pb.Pooled) -> Pooled:
    return Pooled(message.id, np.frombuffer(message.values, "<f4"), message.cached_tokens, message.queue_seconds)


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
    fields = dataclasses.asdict(limits)
    del fields["runtime_adapters"]  # These change, so a router asks for them apart.
    fields["tasks"] = sorted(_WIRE_TASKS[task] for task in limits.tasks)
    return pb.Limits(**fields)


def decode_limits(message: pb.Limits, role: Role) -> Limits:
    """A node of the previous release lists no tasks, and a node of the next may list some that this one lacks."""
    tasks = frozenset(_TASKS[number] for number in message.tasks if number in _TASKS)
    fields = fields_of(message)
    fields["adapters"] = dict(message.adapters)
    fields["tasks"] = tasks if message.tasks else _IMPLIED_TASKS.get(role, frozenset())
    return Limits(**fields)
