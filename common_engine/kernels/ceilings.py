"""Measures a machine's peak memory bandwidth and arithmetic rate, for the roofline report."""

import time
from collections.abc import Callable

import torch

from common_engine.kernels.interface import Ceilings

# This is far larger than any CPU's cache.
PROBE_BYTES = 512 << 20
_NUM_TRIALS = 6


def best_rate(work: Callable[[], float]) -> float:
    """Returns the highest rate per second over several trials. `work` returns the bytes or operations it did."""
    rates = []
    for _ in range(_NUM_TRIALS):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def torch_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """Measures the bandwidth and the FLOP/s that torch's own kernels reach."""
    size = 512 if device.type == "cpu" else 8192
    # On a GPU, a trial must be long enough that its one synchronisation is negligible.
    num_rounds = 1 if device.type == "cpu" else 50
    # The values are random, because a GPU runs faster on constant data.
    data = torch.rand(PROBE_BYTES // 4, device=device)
    square = torch.randn(size, size, dtype=dtype, device=device)

    def repeated(work: Callable[[], torch.Tensor], amount: int) -> float:
        for _ in range(num_rounds - 1):
            work()
        work().flatten()[0].item()
        return num_rounds * amount

    flops = best_rate(lambda: repeated(lambda: square @ square, 2 * size**3))
    sum_bandwidth = best_rate(lambda: repeated(data.sum, PROBE_BYTES))
    # A sum may not saturate the memory, so a copy is timed too. Both its reads and its writes count.
    target, source = data.chunk(2)
    copy_bandwidth = best_rate(lambda: repeated(lambda: target.copy_(source), PROBE_BYTES))
    return Ceilings(max(sum_bandwidth, copy_bandwidth), flops, flops)
