"""Sends steps to the workers, in step with the other data-parallel ranks, and recovers from a step that fails.

Every rank's experts serve every other rank, so all must run as many steps. A rank with work runs its own steps, and an
idle one runs an empty step for each that another has started. When none has work, none steps.

A worker in which a step fails leaves the others waiting in a collective. So all the workers of all the ranks then form
a new process group, which starts a new epoch, and the steps that were in flight are run again.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

from common_engine.config.pooler import PoolingMode
from common_engine.executor.multiproc.data_parallel import DataParallelPeers
from common_engine.executor.multiproc.worker_api import WorkerAPI
from common_engine.executor.multiproc.worker_group import WorkerClient, WorkerGroup, wait_for_results
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.support.errors import EngineLost, StepInterrupted
from common_engine.worker.input_batch import InputBatch


class RemoteModelRunner:
    """Stands in for the workers' model runners. It only queues work, so each pipeline stage can run its own step."""

    def __init__(self, workers: WorkerGroup, last_stage_ranks: list[int], peers: DataParallelPeers) -> None:
        self._workers = workers
        self._all_workers = WorkerClient[WorkerAPI](workers)
        self._last_stage = WorkerClient[WorkerAPI](workers, last_stage_ranks)
        self._peers = peers
        # The engine's thread sends steps, and so do the threads that hear from the workers and from the other ranks.
        self._lock = threading.Lock()
        self._is_idle = False
        # These are the replies to `reconnect`. While there are any, the engine has yet to learn of the new epoch, so
        # its steps may depend on ones that were lost, and are not sent.
        self._reconnects: list[Future[str | None]] = []
        workers.on_step_failure = self._on_step_failure
        peers.listen(self._follow_peers)

    def forward(self, inputs: InputBatch) -> None:
        with self._lock:
            self._is_idle = False
            if not self._reconnects:
                self._all_workers.notify(WorkerAPI.forward, inputs)
                self._peers.publish(num_steps=self._peers.own.num_steps + 1)

    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """Every worker of the last stage samples the same tokens. The step's KV is complete only once all reply."""
        return self._request_output(lambda: self._last_stage.call(WorkerAPI.sample, metadata))

    def pool(self, lengths: list[int], mode: PoolingMode) -> Callable[[], SamplerOutput]:
        return self._request_output(lambda: self._last_stage.call(WorkerAPI.pool, lengths, mode))

    def synchronize(self) -> None:
        with self._lock:
            self._reconnects = []
        self._workers.check()

    def set_idle(self) -> None:
        """Says that the engine has no step to run, until its next `forward`."""
        self._is_idle = True
        self._follow_peers()

    def _request_output(self, request: Callable[[], list[Future[SamplerOutput | None]]]) -> Callable[[], SamplerOutput]:
        with self._lock:
            epoch = self._peers.own.epoch
            replies = [] if self._reconnects else request()
        self._workers.expect_work_until(replies)

        def wait_for_output() -> SamplerOutput:
            outputs = wait_for_results(replies)
            # A GPU whose collectives were aborted still gives an output, which is worthless.
            if not outputs or outputs[0] is None or self._peers.own.epoch != epoch:
                raise self._cause_of_new_epoch()
            return outputs[0]

        return wait_for_output

    def _cause_of_new_epoch(self) -> RuntimeError:
        with self._lock:
            reconnects = self._reconnects
        self._workers.expect_work_until(reconnects)
        own_error = next(filter(None, wait_for_results(reconnects)), None)
        return RuntimeError(own_error) if own_error else StepInterrupted("A step of another data-parallel rank failed.")

    def _on_step_failure(self, epoch: int) -> None:
        with self._lock, contextlib.suppress(EngineLost):
            self._enter_epoch(epoch + 1)

    def _follow_peers(self) -> None:
        states = list(self._peers.others.values())
        if not states:
            return
        epoch, num_steps = max((state.epoch, state.num_steps) for state in states)
        with self._lock, contextlib.suppress(EngineLost):
            self._enter_epoch(epoch)
            while self._is_idle and (self._peers.own.epoch, self._peers.own.num_steps) < (epoch, num_steps):
                self._all_workers.notify(WorkerAPI.run_empty_step)
                self._peers.publish(num_steps=self._peers.own.num_steps + 1)

    def _enter_epoch(self, epoch: int) -> None:
        old_epoch = self._peers.own.epoch
        if epoch <= old_epoch:
            return
        self._peers.publish(epoch=epoch, num_steps=0)
        self._reconnects = self._all_workers.call(WorkerAPI.reconnect, epoch)
        self._all_workers.notify(WorkerAPI.abort_collectives, old_epoch)
