"""The Triton kernels on the device of the tests."""

import torch

from common_engine.distributed.cuda import open_device
from common_engine.kernels.memory import host_bytes
from common_engine.kernels.selection import select_kernels
from tests.support.device import DEVICE


def triton_kernels(dtype, **options):
    return select_kernels("triton", dtype, 1, device=open_device(DEVICE), **options)


def empty_kv_cache(kernels, num_blocks, block_bytes):
    """On the CPU only the pages that are touched take memory, so the KV cache can be huge."""
    if kernels.device.torch_device.type == "cpu":
        return host_bytes(num_blocks * block_bytes).view(num_blocks, -1)
    return torch.empty(num_blocks, block_bytes, dtype=torch.uint8, device=kernels.device.torch_device)
