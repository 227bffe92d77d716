"""Sends steps to the workers, in step with the other data-parallel ranks, and recovers from a step that fails.

Every rank's experts serve every other rank, so all must run as many steps. A rank with work runs its own steps, and an
idle one runs an empty step for each that another has started. When none has work, none steps.

A worker in which a step fails leaves the others waiting in a collective. So all the workers of all the ranks then form
a new process group, which starts a new epoch, and the steps that were in flight are run again.

A step can fail through any rank's tokens, in any rank's worker. So an epoch after a failure begins with one step for
each rank, in which all the others are empty. Only a step that fails there counts as that rank's own failure.
"""

import contextlib
import operator
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NoReturn

from common_engine.config.pooler import PoolingMode
from common_engine.executor.multiproc.data_parallel import DataParallelPeers
from common_engine.executor.multiproc.messages import StepFailure
from common_engine.executor.multiproc.worker_api import WorkerAPI
from common_engine.executor.multiproc.worker_group import WorkerClient, WorkerGroup, wait_for_results
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.support.errors import EngineLost, StepInterrupted
from common_engine.worker.input_batch import InputBatch

_PROGRESS = operator.attrgetter("epoch", "num_steps")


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
        # While this is set, the engine has yet to learn of a new epoch. Its steps may depend on ones that were lost,
        # so they are not sent.
        self._is_interrupted = False
        self._error = ""  # what ended the previous epoch
        self._reconnects: list[Future[None]] = []  # the workers' replies to the start of this epoch
        self._step_index = 0  # that of the engine's latest step, or -1 if that was not sent
        workers.on_step_failure = self._on_step_failure
        peers.listen(self._follow_peers)

    def forward(self, inputs: InputBatch) -> None:
        with self._lock:
            if self._is_idle:
                self._is_idle = False
                self._is_interrupted = False
            if self._is_interrupted:
                self._step_index = -1
                return
            while self._owner_of(self._peers.own.epoch, self._peers.own.num_steps) not in (None, self._peers.dp_rank):
                self._run_empty_step()
            self._all_workers.notify(WorkerAPI.forward, inputs)
            self._step_index = self._peers.own.num_steps
            self._peers.publish(num_steps=self._step_index + 1)

    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """Every worker of the last stage samples the same tokens. The step's KV is complete only once all reply."""
        return self._request_output(lambda: self._last_stage.call(WorkerAPI.sample, metadata))

    def pool(self, lengths: list[int], mode: PoolingMode) -> Callable[[], SamplerOutput]:
        return self._request_output(lambda: self._last_stage.call(WorkerAPI.pool, lengths, mode))

    def synchronize(self) -> None:
        with self._lock:
            self._is_interrupted = False
        self._workers.check()

    def set_idle(self) -> None:
        """Says that the engine has no step to run, until its next `forward`."""
        self._is_idle = True
        self._follow_peers()

    def _request_output(self, request: Callable[[], list[Future[SamplerOutput | None]]]) -> Callable[[], SamplerOutput]:
        with self._lock:
            if self._is_interrupted:
                return partial(self._raise_failure, self._peers.own.epoch - 1, self._step_index)
            epoch = self._peers.own.epoch
            raise_failure = partial(self._raise_failure, epoch, self._step_index)
            replies = request()
        self._workers.expect_work_until(replies)

        def wait_for_output() -> SamplerOutput:
            output = wait_for_results(replies)[0]
            # A GPU whose collectives were aborted still gives an output, which is worthless.
            return raise_failure() if output is None or self._peers.own.epoch != epoch else output

        return wait_for_output

    def _raise_failure(self, epoch: int, step_index: int) -> NoReturn:
        with self._lock:
            reconnects = self._reconnects
        # A worker that has died also fails the others' collectives. This then raises EngineLost, with the true cause.
        wait_for_results(reconnects)
        with self._lock:
            state = self._peers.own
            is_failed_step = (state.epoch, state.failed_step) == (epoch + 1, step_index)
            if not self._peers.others or (is_failed_step and self._owner_of(epoch, step_index) == self._peers.dp_rank):
                raise RuntimeError(self._error)
            raise StepInterrupted(self._error)

    def _owner_of(self, epoch: int, step_index: int) -> int | None:
        """Returns the only rank that may have tokens in this step, or None if all may."""
        return step_index if epoch > 0 and step_index <= len(self._peers.others) else None

    def _run_empty_step(self) -> None:
        self._all_workers.notify(WorkerAPI.run_empty_step)
        self._peers.publish(num_steps=self._peers.own.num_steps + 1)

    def _on_step_failure(self, failure: StepFailure) -> None:
        with self._lock, contextlib.suppress(EngineLost):
            self._enter_epoch(failure.epoch + 1, failure.step_index, failure.message)

    def _follow_peers(self) -> None:
        if not self._peers.others:
            return
        foremost = max(self._peers.others.values(), key=_PROGRESS)
        with self._lock, contextlib.suppress(EngineLost):
            self._enter_epoch(foremost.epoch, foremost.failed_step, "a worker of another data-parallel rank failed")
            while self._is_idle and _PROGRESS(self._peers.own) < _PROGRESS(foremost):
                self._run_empty_step()

    def _enter_epoch(self, epoch: int, failed_step: int, error: str) -> None:
        """The first report of a failure is of its cause. The others follow from the new epoch, and are ignored."""
        old_epoch = self._peers.own.epoch
        if epoch <= old_epoch:
            return
        self._is_interrupted = True
        self._error = error
        self._peers.publish(epoch=epoch, num_steps=0, failed_step=failed_step)
        self._reconnects = self._all_workers.call(WorkerAPI.reconnect, epoch)
        self._workers.expect_work_until(self._reconnects)
        self._all_workers.notify(WorkerAPI.abort_collectives, old_epoch)
