"""What a node tells routers so that they can predict it: its cost model, and the work before it."""

import dataclasses
import time

from common_engine.execution.step_meter import StepMeter
from common_engine.protocol import node_pb2 as pb
from common_engine.scheduling.outlook import Outlook
from common_engine.scheduling.scheduler import Scheduler


def write_forecast(status: pb.NodeStatus, scheduler: Scheduler, meter: StepMeter) -> None:
    config, now = scheduler.config, time.monotonic()
    status.step_time.CopyFrom(pb.StepTime(**dataclasses.asdict(scheduler.step_time)))
    status.capacity.block_size, status.capacity.blocks = config.block_size, config.num_blocks
    status.capacity.max_num_seqs = config.max_num_seqs
    status.capacity.max_num_batched_tokens = config.max_num_batched_tokens
    outlook = Outlook.of(scheduler, now)
    queue = [pb.Queued(**entry._asdict()) for entry in outlook.queue]
    status.outlook.CopyFrom(
        pb.Outlook(sequences=outlook.sequences, context=outlook.context, tpot=outlook.tpot, queue=queue)
    )
    status.outlook.step_age = now - (meter.step_begun or now)
    status.steps.CopyFrom(
        pb.Steps(counts=meter.counts, total_seconds=meter.total_seconds, total_tokens=meter.total_tokens)
    )
