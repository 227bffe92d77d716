"""What the launches of all of a worker's Triton kernels depend on."""

import torch

from common_engine.distributed.device import Device
from common_engine.kernels.triton.tile_table import TileTable

# A launch divides its reductions only while it has too few programs for the GPU, so it needs few counters.
NUM_COUNTERS = 1 << 14


class LaunchContext:
    def __init__(self, dtype: str, device: Device, tile_table: TileTable, *, deterministic: bool) -> None:
        """With `deterministic`, every kernel must be batch-invariant."""
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.dtype_name = dtype
        self.device = device
        self.tile_table = tile_table
        self.deterministic = deterministic
        # These are for `is_last_to_finish`. Launches run one after another and leave them zero, so all can share them.
        self.counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device.torch_device)

    def view_float8(self, data: torch.Tensor) -> torch.Tensor:
        """Returns E4M3 bytes as `from_float8` takes them. GPUs from Ada on convert that type in hardware."""
        return data.view(torch.float8_e4m3fn if self.device.capability >= (8, 9) else torch.uint8)
