"""Starts workers by forking a process that has already imported torch, which is most of a worker's start.

They are still real processes, which talk to each other over gloo.
"""

import fcntl
import multiprocessing
import os
import pickle
import signal
from multiprocessing import reduction

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["common_engine.executor.multiproc.worker_service"])
_FIRST_SPARE_FD = 900


class ForkedChild:
    """Stands in for `ChildProcess`."""

    def __init__(self, name, inherited_fds, environment):
        receiver, self._sender = _context.Pipe(duplex=False)
        fds = {number: _Inherited(number) for number in inherited_fds}
        self._process = _context.Process(target=_run, args=(receiver, fds, environment), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.name = f"{name} (pid {self.pid})"

    def run(self, function):
        self._sender.send_bytes(pickle.dumps(function))

    def describe_end(self):
        return None if self._process.exitcode is None else f"{self.name} has ended."

    @property
    def was_killed(self):
        return (self._process.exitcode or 0) < 0

    def signal(self, signum):
        assert signum == signal.SIGKILL
        self._process.kill()

    def join(self):
        self._process.join(1)


class _Inherited:
    """It is pickled as the number that the descriptor has in the child."""

    def __init__(self, fd):
        self._fd = fd

    def __reduce__(self):
        return _detach, (reduction.DupFd(self._fd),)


def _detach(duplicate):
    return duplicate.detach()


def _run(receiver, fds, environment):
    os.environ |= environment
    function = pickle.loads(receiver.recv_bytes())
    # The function names the descriptors by their numbers in the parent, which others may have here.
    spares = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, _FIRST_SPARE_FD) for number, fd in fds.items()}
    for number, spare in spares.items():
        os.dup2(spare, number)
    function()
