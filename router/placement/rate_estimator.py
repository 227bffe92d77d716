"""An exponential moving average of a rate."""

import math


class RateEstimator:
    def __init__(self, average_seconds: float) -> None:
        self._average_seconds = average_seconds
        self._rate = 0.0
        self._updated_at = -math.inf

    def count(self, amount: float, now: float) -> float:
        """Adds what has happened since the last call, and returns the amount per second."""
        decay = math.exp((self._updated_at - now) / self._average_seconds)
        self._rate = decay * self._rate + amount / self._average_seconds
        self._updated_at = now
        return self._rate
