"""What the back ends share in measuring a machine."""

import time
from collections.abc import Callable

# Well above any CPU's cache.
PROBE_BYTES = 512 << 20
_TRIALS = 6


def best_rate(work: Callable[[], float]) -> float:
    """`work` returns how much it has done."""
    rates = []
    for _ in range(_TRIALS):
        begun = time.perf_counter()
        rates.append(work() / (time.perf_counter() - begun))
    return max(rates)
