"""What the data-parallel ranks of one model tell each other. Their engines are processes on one host.

Each rank sends its whole state to all the others as a datagram, whenever that changes and again at intervals. So no
send waits for a rank that is slow, and one that is lost does no harm.
"""

import contextlib
import enum
import math
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_STATE = struct.Struct("<qqqqdqqd256p")
_REPEAT_SECONDS = 0.1


class Phase(enum.IntEnum):
    LOADING = 0
    LOADED = 1
    SERVING = 2
    DRAINING = 3
    DRAINED = 4


class RankState(NamedTuple):
    epoch: int = 0  # how often the workers have connected anew, after a failed step
    num_steps: int = 0  # those that the rank has started in this epoch, empty ones too
    failed_step: int = 0  # the index of the step that ended the previous epoch
    cpu_seconds: float = 0  # the time that the rank's workers have spent on steps
    phase: int = Phase.LOADING
    num_step_tokens: int = 0  # in the larger of its last two steps, since a rank may be one step ahead of another
    strictest_tpot: float = math.inf
    failure: bytes = b""  # why the rank is about to exit, in UTF-8


class DataParallelPeers:
    """Implements `Lockstep`."""

    def __init__(self, dp_rank: int, inbox: socket.socket | None, outboxes: Sequence[socket.socket]) -> None:
        """There is an outbox for each rank, and this rank's own leads to `inbox`."""
        self.dp_rank = dp_rank
        self.own = RankState()
        self.others = {rank: RankState() for rank in range(len(outboxes)) if rank != dp_rank}
        # These add up intervals, so the time that this process was frozen does not count.
        self.silent_seconds = dict.fromkeys(self.others, 0.0)
        self._inbox = inbox
        self._outboxes = outboxes
        self._lock = threading.Lock()
        self._previous_step_tokens = 0

    @classmethod
    def alone(cls) -> "DataParallelPeers":
        return cls(0, None, ())

    def listen(self, on_change: Callable[[], None]) -> None:
        """`on_change` runs on a thread of its own, after each message."""
        if self.others:
            threading.Thread(target=self._receive_loop, args=(on_change,), name="peers", daemon=True).start()
            threading.Thread(target=self._repeat_loop, name="peers", daemon=True).start()

    def publish(self, **changes: Any) -> None:
        with self._lock:
            self.own = self.own._replace(**changes)
            message = _STATE.pack(self.dp_rank, *self.own)
            for rank in self.others:
                with contextlib.suppress(OSError):
                    self._outboxes[rank].send(message, socket.MSG_DONTWAIT)

    @property
    def strictest_tpot(self) -> float:
        return min(state.strictest_tpot for state in self.others.values())

    @property
    def num_step_tokens(self) -> int:
        return max(state.num_step_tokens for state in self.others.values())

    def announce_step(self, num_tokens: int, strictest_tpot: float) -> None:
        """The others hear of it when the step starts."""
        recent_tokens = max(num_tokens, self._previous_step_tokens) if num_tokens else 0
        self._previous_step_tokens = num_tokens
        with self._lock:
            self.own = self.own._replace(num_step_tokens=recent_tokens, strictest_tpot=strictest_tpot)

    def have_all_reached(self, phase: Phase) -> bool:
        return all(state.phase >= phase for state in self.others.values())

    def has_any_reached(self, phase: Phase) -> bool:
        return any(state.phase >= phase for state in self.others.values())

    def _receive_loop(self, on_change: Callable[[], None]) -> None:
        assert self._inbox
        while True:
            rank, *fields = _STATE.unpack(self._inbox.recv(_STATE.size))
            self.others[rank] = RankState(*fields)
            self.silent_seconds[rank] = 0
            on_change()

    def _repeat_loop(self) -> None:
        while True:
            time.sleep(_REPEAT_SECONDS)
            self.publish()
            for rank in self.others:
                self.silent_seconds[rank] += _REPEAT_SECONDS
