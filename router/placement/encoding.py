"""Chooses where each image or audio of a request is encoded, and predicts how long its prompt waits for that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from router.placement.node_view import NodeView


class MediaPlacement(NamedTuple):
    key: int  # the short form of its `embeddings_key`
    end: int  # the position after its last token
    num_tokens: int
    # This node has its embeddings, or will compute them. With None, the node that computes the prompt does.
    source: NodeView | None = None
    ready_in: float = 0  # The source will have them this long from now.


def choose_sources(
    items: Sequence[MediaPlacement], nodes: Sequence[NodeView], encode_nodes: Sequence[NodeView], now: float
) -> list[MediaPlacement]:
    """An item comes from any of `nodes` that has it, or else from the encode node that would finish it first."""
    # An encode node has no estimate of its speed before its first item.
    usual_speed = max((node.encoder.seconds_per_token for node in nodes), default=0)
    num_queued = {node: node.encoder.queued_tokens for node in encode_nodes}
    placements: dict[int, MediaPlacement] = {}
    for item in items:
        if item.key in placements:
            continue
        available_at = {node: node.encoder.cache.available_at(item.key) for node in nodes}
        holder = min(nodes, key=available_at.__getitem__, default=None)
        if holder and available_at[holder] < math.inf:
            placements[item.key] = item._replace(source=holder, ready_in=max(available_at[holder] - now, 0))
        elif encode_nodes:
            seconds = {
                node: (num_queued[node] + item.num_tokens) * (node.encoder.seconds_per_token or usual_speed)
                for node in encode_nodes
            }
            source = min(encode_nodes, key=lambda node: (seconds[node], num_queued[node]))
            num_queued[source] += item.num_tokens
            placements[item.key] = item._replace(source=source, ready_in=seconds[source])
        else:
            placements[item.key] = item
    return [placements[item.key]._replace(end=item.end) for item in items]


def estimate_encoding(
    node: NodeView, placements: Sequence[MediaPlacement], num_cached_tokens: int
) -> tuple[float, float]:
    """Returns how long a prompt on this node waits for its embeddings, and how long the node itself encodes them."""
    needed = _needed(placements, num_cached_tokens)
    remote_seconds = max((placement.ready_in for placement in needed), default=0)
    num_own_tokens = sum(placement.num_tokens for placement in needed if placement.source is None)
    if not num_own_tokens:
        return remote_seconds, 0
    encoder = node.encoder
    local_seconds = (encoder.queued_tokens + num_own_tokens) * encoder.seconds_per_token
    return max(remote_seconds, local_seconds), num_own_tokens * encoder.seconds_per_token


def reserve_encoding(node: NodeView, placements: Sequence[MediaPlacement], num_cached_tokens: int, now: float) -> None:
    """Counts the items of a prompt that was placed on this node, so that later requests see them before any report."""
    for placement in _needed(placements, num_cached_tokens):
        encoder = (placement.source or node).encoder
        if encoder.cache.available_at(placement.key) == math.inf:
            encoder.queued_tokens += placement.num_tokens
            encoder.cache.expect(
                [placement.key], now + max(encoder.queued_tokens * encoder.seconds_per_token, placement.ready_in)
            )


def _needed(placements: Sequence[MediaPlacement], num_cached_tokens: int) -> list[MediaPlacement]:
    """An item whose KV is cached needs no embeddings."""
    return list({placement.key: placement for placement in placements if placement.end > num_cached_tokens}.values())
