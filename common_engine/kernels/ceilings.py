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
    """As far as torch reaches them. Reading a result waits for the device."""
    data, side = torch.ones(PROBE_BYTES // 4, device=device), 512 if device.type == "cpu" else 8192
    square = torch.ones(side, side, dtype=dtype, device=device)
    peak = best_rate(lambda: 2 * side**2 * (square @ square)[0, 0].item())
    return Ceilings(best_rate(lambda: data.sum().item() * 0 + PROBE_BYTES), peak, peak)
