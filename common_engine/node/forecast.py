"""What a node tells routers so that they can predict it: its cost model, and the work before it."""

import dataclasses
import time

from common_engine.executor.step_timer import StepTimer
from common_engine.protocol import node_pb2 as pb
from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.scheduler import Scheduler


def write_forecast(status: pb.NodeStatus, scheduler: Scheduler, meter: StepTimer) -> None:
    config, now = scheduler.config, time.monotonic()
    status.step_time.CopyFrom(pb.StepTime(**dataclasses.asdict(scheduler.step_time)))
    status.capacity.block_size, status.capacity.blocks = config.block_size, config.num_blocks
    status.capacity.max_num_seqs = config.max_num_seqs
    status.capacity.max_num_batched_tokens = config.max_num_batched_tokens
    backlog = Backlog.of(scheduler, now)
    queue = [pb.QueuedPrefill(**entry._asdict()) for entry in backlog.queue]
    status.backlog.CopyFrom(
        pb.Backlog(sequences=backlog.sequences, context=backlog.context, tpot=backlog.tpot, queue=queue)
    )
    status.backlog.step_age = now - (meter.step_begun or now)
    status.steps.CopyFrom(
        pb.Steps(counts=meter.counts, total_seconds=meter.total_seconds, total_tokens=meter.total_tokens)
    )
