"""What the back ends share in measuring a machine."""

import time
from collections.abc import Callable

import torch

from common_engine.kernels.interface import Ceilings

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


def torch_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """As far as torch reaches them. On a GPU, the one wait for a trial's result is a small part of it."""
    side, rounds = (512, 1) if device.type == "cpu" else (8192, 50)
    # Random values, on which a GPU is slower than on equal ones.
    data, square = torch.rand(PROBE_BYTES // 4, device=device), torch.randn(side, side, dtype=dtype, device=device)

    def repeated(work: Callable[[], torch.Tensor], amount: int) -> float:
        for _ in range(rounds - 1):
            work()
        work().flatten()[0].item()
        return rounds * amount

    peak = best_rate(lambda: repeated(lambda: square @ square, 2 * side**3))
    reading = best_rate(lambda: repeated(data.sum, PROBE_BYTES))
    # A sum may not read as fast as the memory allows. A copy's bytes count both ways.
    low, high = data.chunk(2)
    return Ceilings(max(reading, best_rate(lambda: repeated(lambda: low.copy_(high), PROBE_BYTES))), peak, peak)
