"""Shrinks the TTFT that plans may use while admitted requests come late. No model foresees every delay."""

# These two settle where about one admitted request in fifty is late.
_AFTER_A_MISS, _AFTER_A_HIT = 0.95, 1.001
_LEAST = 0.5
# So that it also recovers when nothing is admitted.
_RECOVERY_PER_SECOND = 0.001


class TtftMargin:
    def __init__(self) -> None:
        self._share = 1.0
        self._updated_at = 0.0

    def share(self, now: float) -> float:
        return min(self._share + (now - self._updated_at) * _RECOVERY_PER_SECOND, 1)

    def learn(self, in_time: bool, now: float) -> None:
        self._share = min(max(self.share(now) * (_AFTER_A_HIT if in_time else _AFTER_A_MISS), _LEAST), 1)
        self._updated_at = now
