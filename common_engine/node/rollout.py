"""A node's part in a rolling update to another model: when it is ready, and how long it serves while it drains.

A router uses only the nodes of its own model. Each of its status requests carries a verdict, which says whether it
accepts this node, and whether it has any other.
"""

import math
import time
from collections.abc import Callable

from common_engine.protocol import node_pb2 as pb

# A verdict is remembered for this long. A router asks at least once a second, so one that is silent for longer is gone.
MEMORY_SECONDS = 10.0


class RouterVerdicts:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_heard_at: dict[int, float] = {}  # The key is a verdict.

    def note(self, verdict: int) -> None:
        self._last_heard_at[verdict] = self._clock()

    @property
    def in_use(self) -> bool:
        """Whether a running router accepts this node."""
        return self._heard_recently(pb.VERDICT_ACCEPTED) or self._heard_recently(pb.VERDICT_NEEDED)

    @property
    def lacks_a_router(self) -> bool:
        """Whether routers are running, and none has ever accepted this node.

        Such a node must not pass its readiness probe, or Kubernetes would stop a node that those routers do use.
        """
        if pb.VERDICT_ACCEPTED in self._last_heard_at or pb.VERDICT_NEEDED in self._last_heard_at:
            return False
        return self._heard_recently(pb.VERDICT_UNDECIDED) or self._heard_recently(pb.VERDICT_EXCLUDED)

    @property
    def must_stay(self) -> bool:
        """Whether this is the last node of a router that a router of another model is about to replace."""
        return self._heard_recently(pb.VERDICT_NEEDED) and self._heard_recently(pb.VERDICT_EXCLUDED)

    def begin_drain(self) -> None:
        """Assumes for a while that the router needs this node.

        The router's other nodes may have begun to drain at the same moment, and it would not have noticed yet.
        """
        if self.in_use:
            self.note(pb.VERDICT_NEEDED)

    def _heard_recently(self, verdict: int) -> bool:
        return self._clock() - self._last_heard_at.get(verdict, -math.inf) < MEMORY_SECONDS
