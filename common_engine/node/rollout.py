"""A node's part in a change of model: when it counts as ready, and how long it stays once it is told to leave.

Routers use only the nodes of their own model, and each status request says whether its router accepts this node.
"""

import math
import time
from collections.abc import Callable

from common_engine.protocol import node_pb2 as pb

# A router asks at least once a second. One that has been silent for this long has left.
MEMORY_SECONDS = 10.0


class RouterVerdicts:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_heard: dict[int, float] = {}  # by verdict

    def note(self, verdict: int) -> None:
        self._last_heard[verdict] = self._clock()

    @property
    def in_use(self) -> bool:
        return self._heard_recently(pb.VERDICT_ACCEPTED, pb.VERDICT_NEEDED)

    @property
    def lacks_a_router(self) -> bool:
        """Whether routers are asking and none has ever accepted this node.

        Such a node must not pass its readiness probe, or Kubernetes would stop a node that those routers do use.
        """
        was_accepted = pb.VERDICT_ACCEPTED in self._last_heard or pb.VERDICT_NEEDED in self._last_heard
        return not was_accepted and self._heard_recently(pb.VERDICT_UNDECIDED, pb.VERDICT_EXCLUDED)

    @property
    def must_stay(self) -> bool:
        """Whether a router has no other node while a router of another model is about to replace it."""
        return self._heard_recently(pb.VERDICT_NEEDED) and self._heard_recently(pb.VERDICT_EXCLUDED)

    def begin_drain(self) -> None:
        """The router's other nodes may have begun to drain at the same moment, which it has yet to notice."""
        if self.in_use:
            self.note(pb.VERDICT_NEEDED)

    def _heard_recently(self, *verdicts: int) -> bool:
        return any(self._clock() - self._last_heard.get(verdict, -math.inf) < MEMORY_SECONDS for verdict in verdicts)
