"""`baton`, with faults that a test switches on by making files in the folder that FAULTS names."""

import itertools
import os
import signal
import time
from pathlib import Path

from baton.__main__ import main
from common_engine.executor.dummy_steps import DummySteps
from common_engine.executor.multiproc import local_workers
from common_engine.kv_cache import page_layout
from common_engine.media_encoder.loader import _LazyMediaEncoder
from common_engine.node import lora_service, rollout
from common_engine.protocol.node_pb2 import LeaseCommand
from common_engine.scheduler.scheduler import Scheduler
from common_engine.scheduler.step_time import StepTime
from common_engine.scheduler.step_timer import StepTimeFit
from kv_store.connectors import nixl_agent, tcp_copy
from kv_store.connectors.interface import TransferError
from kv_store.transfer import producer
from tests.support import faulty_workers

# Token ids that the tiny models have and their tokenisers never make.
OUT_OF_MEMORY = 516
CRASH = 517


def _take(name):
    """The switch's content, once."""
    path = Path(os.environ["FAULTS"], name)
    if path.exists():
        content = path.read_text()
        path.unlink()
        return content
    return None


def _before_a_step(inputs):
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
    time.sleep(float(os.environ.get("TOKEN_SECONDS", 0)) * len(inputs.input_ids))
    _hold_while("block")
    starts = {inputs.input_ids[row] for row, _, position, _ in inputs.spans if position == 0}
    if CRASH in starts:
        os.kill(os.getpid(), signal.SIGKILL)
    if OUT_OF_MEMORY in starts:
        raise MemoryError


def _hold_while(*names):
    """Waits while one of these switches is on. The file `held` tells the test that the node got this far."""
    while any(Path(os.environ["FAULTS"], name).exists() for name in names):
        Path(os.environ["FAULTS"], "held").touch()
        time.sleep(0.05)


def _held(scheduled):
    """`hold_at_N` stops the node before it computes position N, also where workers run the model."""
    _hold_while(*(f"hold_at_{chunk.start}" for chunk in scheduled.chunks))
    return scheduled


def _before_a_read():
    if pid := _take("freeze"):
        os.kill(int(pid), signal.SIGSTOP)
        time.sleep(0.05)
    return _take("break") is not None


def _install():
    page_layout.LAYOUT_VERSION = os.environ.get("LAYOUT_VERSION", page_layout.LAYOUT_VERSION)
    from common_engine.layers.lora import LoRAManager
    from common_engine.worker.model_runner import ModelRunner

    receive = tcp_copy.BlockReceiver._system_call
    post = nixl_agent.NixlAgent._post

    if "FAULTY_RANK" in os.environ:
        local_workers._run_worker = faulty_workers.run_worker

    if "FIXED_COSTS" in os.environ:
        factor = float(os.environ["FIXED_COSTS"])
        StepTimeFit.solve = lambda _: StepTime(base=0.02, per_token=1e-4, per_draw=1e-4).scaled(factor)

    if "BRIEF_CALIBRATION" in os.environ:
        calibrate = DummySteps.calibrate
        DummySteps.calibrate = lambda *arguments: itertools.islice(calibrate(*arguments), 1)

    if "ALWAYS_DRAFT" in os.environ:
        from tests.support.drafters import draft_regardless

        draft_regardless()

    load = LoRAManager.load

    def load_when_let(*arguments):
        _hold_while("slow_disk")
        load(*arguments)

    LoRAManager.load = load_when_let
    lora_service._LOAD_SECONDS = float(os.environ.get("LOAD_SECONDS", lora_service._LOAD_SECONDS))

    rollout.MEMORY_SECONDS = float(os.environ.get("ROUTER_MEMORY_SECONDS", rollout.MEMORY_SECONDS))

    def receive_half(receiver, views):
        if _before_a_read():
            receive(receiver, [views[0][: len(views[0]) // 2]])
            raise ConnectionResetError("cut in the middle of a block")
        return receive(receiver, views)

    def post_or_fail(agent, read):
        if _before_a_read():
            raise ConnectionResetError("broken")
        return post(agent, read)

    async def lapse_before_confirming(*arguments):
        item = await next_item(*arguments)
        if isinstance(item, LeaseCommand) and _take("lapse") is not None:
            raise TransferError("the lease lapsed")
        return item

    next_item = producer._next_item
    producer._next_item = lapse_before_confirming
    forward = ModelRunner.forward
    schedule = Scheduler.schedule
    Scheduler.schedule = lambda *arguments: _held(schedule(*arguments))
    ModelRunner.forward = lambda runner, inputs: _before_a_step(inputs) or forward(runner, inputs)
    encode = _LazyMediaEncoder.encode
    _LazyMediaEncoder.encode = lambda *arguments: _hold_while("hold_encoder") or encode(*arguments)
    tcp_copy.BlockReceiver._system_call = receive_half
    nixl_agent.NixlAgent._post = post_or_fail


if __name__ == "__main__":
    _install()
    main()
