"""Describes a stream in the terms that the placement policy needs."""

import math
from typing import cast

from common_engine.protocol.block_keys import short_key
from common_engine.protocol.media import embeddings_key
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import BACKGROUND_TENANT, Request, Task
from router.cluster.cluster import ClusterSnapshot
from router.cluster.remote_node import RemoteNode
from router.placement.encoding import MediaPlacement, choose_sources
from router.placement.estimates import PlacementRequest
from router.placement.placer import OutputLengthEstimator
from router.streams.generation import Stream

# A pooling request is over once its prompt is computed, like one for a single token.
_POOLING_PARAMS = SamplingParams(max_tokens=1)


def expected_output_tokens(params: SamplingParams, output_length: OutputLengthEstimator, num_done: int = 0) -> float:
    """Predicts how many more tokens each choice will get."""
    max_tokens = params.max_tokens or 1
    min_tokens = params.min_tokens if params.stop_token_ids else max_tokens
    return output_length.estimate(min_tokens, max_tokens, num_done)


def make_placement_request(
    stream: Stream,
    decode_node: RemoteNode,
    snapshot: ClusterSnapshot,
    output_length: OutputLengthEstimator,
    *,
    default_tpot: float,
    now: float,
) -> PlacementRequest:
    """`decode_node` may be any of the nodes that could take the stream."""
    request = stream.request
    hints = stream.hints
    timeline = stream.timeline
    params = request.params if request.task is Task.GENERATE else _POOLING_PARAMS
    if stream.is_new and hints.admission_params:
        params = hints.admission_params
    longest_output = max(stream.output_token_ids.values(), key=len)
    # Prompt logprobs come with the first choice's first token. They need the logits of every position, which only
    # computing the whole prompt can give.
    is_before_first_token = 0 in stream.output_token_ids and not stream.output_token_ids[0]
    needs_prompt_logprobs = params.prompt_logprobs is not None and is_before_first_token
    pooling = request.pooling
    pools_whole_prompt = pooling is not None and (pooling.is_bidirectional or pooling.end - pooling.start > 1)
    decoder_start = request.decoder_start(decode_node.capacity.block_size)
    return PlacementRequest(
        num_tokens=decoder_start + len(request.prompt) + len(longest_output),
        keys=lambda node: stream.block_keys(cast(RemoteNode, node), longest_output),
        expected_output_tokens=expected_output_tokens(params, output_length, len(longest_output)),
        num_choices=params.n if stream.is_new else len(stream.output_token_ids),
        priority=request.priority,
        adapter=request.adapter,
        tenant=BACKGROUND_TENANT if hints.is_batch_request else hints.tenant,
        tenant_weight=hints.tenant_weight,
        is_resumed=not stream.is_new,
        waited=now - timeline.arrival_time,
        ttft=timeline.ttft_limit,
        tpot=timeline.tpot_limit if (params.max_tokens or 1) > 1 else math.inf,
        has_custom_tpot=timeline.tpot_limit < default_tpot,
        mode=hints.mode,
        uses_caches=not needs_prompt_logprobs and not pools_whole_prompt,
        media=_place_media(request, decode_node, snapshot, now) if request.media else (),
    )


def _place_media(
    request: Request, decode_node: RemoteNode, snapshot: ClusterSnapshot, now: float
) -> list[MediaPlacement]:
    encoder = decode_node.encoder
    items = [
        MediaPlacement(
            short_key(embeddings_key(encoder.identity, request.cache_salt, item)), item.end, item.num_embeddings
        )
        for item in request.media
    ]
    nodes = [
        node for node in snapshot.reachable if node.ready and node.encoder.transfer_group == encoder.transfer_group
    ]
    return choose_sources(items, nodes, [node for node in snapshot.encode_nodes if node in nodes], now)
