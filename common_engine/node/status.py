"""Writes an engine's state into the status that routers poll, from which they predict and report on the node."""

import time

from common_engine.kv_cache.spec import (
    ChunkedLocalAttentionSpec,
    KVCacheConfig,
    KVCacheSpec,
    RecurrentSpec,
    SlidingWindowSpec,
)
from common_engine.node.engine_client import EngineClient
from common_engine.protocol import node_pb2 as pb


def add_engine_status(status: pb.NodeStatus, engine: EngineClient) -> None:
    stats = engine.stats
    load = pb.Load(
        running=stats.num_running,
        waiting=stats.num_waiting,
        blocks_total=stats.num_blocks,
        blocks_held=stats.num_held_blocks,
        blocks_cached=stats.num_evictable_blocks,
        blocks_quarantined=stats.num_quarantined_blocks,
        prompt_tokens_computed=stats.num_prompt_tokens_computed,
        blocks_from_pool=stats.num_reused_blocks,
        preemptions=stats.num_preemptions,
        draft_tokens=stats.num_draft_tokens,
        draft_tokens_accepted=stats.num_accepted_draft_tokens,
    )
    config = engine.config
    capacity = pb.Capacity(
        block_size=config.kv_cache.block_size,
        blocks=config.kv_cache.num_blocks_per_group,
        state_blocks=config.kv_cache.state_blocks_per_sequence,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
    )
    steps = engine.step_stats()
    backlog = engine.backlog()
    status.kv_cache_grouping = config.kv_cache.grouping_digest
    status.window_groups.extend(window_groups(config.kv_cache))
    status.load.CopyFrom(load)
    experts = engine.workers.expert_stats
    if experts.imbalance:
        status.experts.CopyFrom(pb.Experts(imbalance=experts.imbalance, moved=experts.num_moved))
    status.capacity.CopyFrom(capacity)
    status.step_time.CopyFrom(engine.step_time().to_message(backlog.sequences))
    status.steps.CopyFrom(
        pb.Steps(counts=steps.histogram, total_seconds=steps.total_seconds, total_tokens=steps.total_tokens)
    )
    status.backlog.CopyFrom(
        pb.Backlog(
            sequences=backlog.sequences,
            context=backlog.context,
            tpot=backlog.tpot,
            queue=[pb.QueuedPrefill(**entry._asdict()) for entry in backlog.queue],
            total_prefill_seconds=backlog.total_prefill_seconds,
            total_output_tokens=backlog.total_output_tokens,
            step_age=0 if steps.busy_since is None else time.monotonic() - steps.busy_since,
        )
    )


def window_groups(kv_cache: KVCacheConfig) -> list[pb.WindowGroup]:
    return [_window_group(index, spec) for index, spec in kv_cache.distinct_window_specs.items()]


def _window_group(index: int, spec: KVCacheSpec) -> pb.WindowGroup:
    if isinstance(spec, ChunkedLocalAttentionSpec):
        return pb.WindowGroup(index=index, sliding_window=spec.attention_chunk_size, is_chunked=True)
    if isinstance(spec, RecurrentSpec):
        # A hit needs the block of the token before it, exactly as it does with a window of two positions.
        return pb.WindowGroup(index=index, sliding_window=2)
    assert isinstance(spec, SlidingWindowSpec)
    return pb.WindowGroup(index=index, sliding_window=spec.sliding_window)
