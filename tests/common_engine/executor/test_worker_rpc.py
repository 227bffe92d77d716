"""The RPC between a node and its workers. Each worker here is a thread."""

import socket
import threading
from concurrent.futures import Future

import pytest

from common_engine.executor.multiproc import worker_group
from common_engine.executor.multiproc.channel import Channel, WorkerChannels
from common_engine.executor.multiproc.data_parallel import DataParallelPeers
from common_engine.executor.multiproc.local_workers import WorkerLink
from common_engine.executor.multiproc.worker_api import WorkerStats
from common_engine.executor.multiproc.worker_group import WorkerClient, WorkerGroup, wait_for_results
from common_engine.executor.multiproc.worker_server import WorkerServer
from common_engine.support.errors import EngineLost


class Extension:
    async def name(self):
        return "extension"


class Service:
    def __init__(self, rank):
        self.extension = Extension()
        self.rank = rank
        self.items = []

    def append(self, item):
        self.items.append(item)

    def contents(self, *, prefix):
        return [prefix, self.rank, *self.items]

    def never_finish(self):
        return Future()

    def fail_in_step(self):
        raise ValueError("bad step")

    async def fail_in_coroutine(self):
        raise ValueError("bad coroutine")

    async def name(self):
        return "service"

    async def stats(self):
        return WorkerStats(cpu_seconds=0)


class WorkerThreads:
    def __init__(self, num_workers):
        self.peers = DataParallelPeers.alone()
        self.links = []
        for rank in range(num_workers):
            pairs = (socket.socketpair(), socket.socketpair())
            node_ends, worker_ends = (WorkerChannels(*map(Channel, ends)) for ends in zip(*pairs, strict=True))
            threading.Thread(target=WorkerServer(worker_ends).serve, args=[Service(rank)], daemon=True).start()
            self.links.append(WorkerLink(f"Worker {rank}", 0, node_ends))

    def describe_loss(self):
        return None

    def kill(self, cause):
        pass

    def join(self):
        pass


@pytest.fixture
def group():
    group = WorkerGroup(WorkerThreads(num_workers=2))
    yield group
    group.close()


def test_calls_reach_the_chosen_ranks_in_order(group):
    WorkerClient(group).notify(Service.append, "all")
    WorkerClient(group, ranks=[1]).notify(Service.append, "one")
    replies = WorkerClient(group).call(Service.contents, prefix="rank")
    assert wait_for_results(replies) == [["rank", 0, "all"], ["rank", 1, "all", "one"]]


def test_a_client_calls_either_the_worker_or_its_extension(group):
    assert wait_for_results(WorkerClient(group).call(Service.name)) == ["service"] * 2
    assert wait_for_results(WorkerClient(group, to_extension=True).call(Extension.name)) == ["extension"] * 2


def test_an_error_in_a_coroutine_fails_only_its_call(group):
    workers = WorkerClient(group)
    with pytest.raises(RuntimeError, match="bad coroutine"):
        wait_for_results(workers.call(Service.fail_in_coroutine))
    assert wait_for_results(workers.call(Service.name)) == ["service"] * 2


def test_an_error_that_escapes_a_plain_method_fails_every_pending_and_later_call(group):
    pending = WorkerClient(group, ranks=[0]).call(Service.never_finish)
    WorkerClient(group, ranks=[1]).notify(Service.fail_in_step)
    with pytest.raises(EngineLost, match=r"Worker 1 has failed: bad step"):
        wait_for_results(pending)
    with pytest.raises(EngineLost, match="bad step"):
        wait_for_results(WorkerClient(group).call(Service.name))


def test_workers_that_use_no_cpu_time_during_a_step_are_given_up(group, monkeypatch):
    monkeypatch.setattr(worker_group, "HANG_SECONDS", 1)
    replies = WorkerClient(group).call(Service.never_finish)
    group.expect_work_until(replies)
    group.watch()
    with pytest.raises(EngineLost, match="have done nothing on a step for 1 s"):
        wait_for_results(replies)
