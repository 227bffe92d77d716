"""Baton's paged attention on a GPU against the fastest kernel that torch has there, at Llama-3.1-8B's shapes.

torch gets contiguous keys and values. Each side goes through several layers, so that the GPU's cache helps little.
"""

import contextlib
import math
import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.launcher.processes import one_line_errors
from common_engine.config import EngineSettings
from common_engine.distributed.cuda import open_device
from common_engine.distributed.device import Device
from common_engine.distributed.device_selection import with_device
from common_engine.kernels.interface import AttentionMetadata
from common_engine.kernels.selection import select_kernels
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.worker.input_batch import split_short_spans

HEADS, KV_HEADS, SIZE, BLOCK = 32, 8, 128, 16
LAYERS, REPLAYS, TRIALS = 8, 20, 7
# Sequences, the tokens that each computes, and its length.
CASES = [(1, 1, 1024), (1, 1, 32768), (32, 1, 1024), (32, 1, 8192), (128, 1, 2048), (1, 16, 32768)]
CASES += [(1, 2048, 2048), (1, 8192, 8192)]
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def seconds_per_layer(device: Device, attend: Callable[[int], torch.Tensor]) -> float:
    replay, times = device.capture(lambda: [attend(layer) for layer in range(LAYERS)].pop()), []
    for _ in range(TRIALS):
        device.synchronize()
        begun = time.perf_counter()
        for _ in range(REPLAYS):
            result = replay()
        result.flatten()[0].item()
        times.append((time.perf_counter() - begun) / (REPLAYS * LAYERS))
    return statistics.median(times)


def baton_seconds(device: Device, sequences: int, tokens: int, length: int) -> float:
    layout, count, place = (
        PageLayout("bfloat16", LAYERS, KV_HEADS, SIZE, BLOCK),
        -(-length // BLOCK),
        device.torch_device,
    )
    pool = torch.randn(sequences * count, layout.block_bytes // 2, dtype=torch.bfloat16, device=place).view(torch.uint8)
    kernels = select_kernels("triton", "bfloat16", 1, device=device)
    attention = kernels.create_attention(layout, HEADS, pool, length)
    spans = [(index * tokens, tokens, length - tokens, index * count) for index in range(sequences)]
    runs = AttentionMetadata(
        device.upload(split_short_spans(np.array(spans, np.int32), kernels.max_decode_query_len)),
        torch.randperm(len(pool), device=place).int(),
    )
    qkv = torch.randn(sequences * tokens, (HEADS + 2 * KV_HEADS) * SIZE, device=place)
    return seconds_per_layer(device, lambda layer: attention.attend(qkv, layer, runs))


def torch_seconds(device: Device, sequences: int, tokens: int, length: int) -> tuple[float, str]:
    queries = torch.randn(sequences, HEADS, tokens, SIZE, dtype=torch.bfloat16, device=device.torch_device)
    pages = queries.new_empty(LAYERS, 2, sequences, KV_HEADS, length, SIZE).normal_()
    # A short run's heads can also go in as the rows of their KV head, which some kernels read faster. It gets no mask.
    forms = [queries, queries.view(sequences, KV_HEADS, -1, SIZE)] if tokens < length else [queries]
    best = math.inf, "none"
    for backend in BACKENDS:
        for form in forms:

            def attend(layer: int, form: torch.Tensor = form) -> torch.Tensor:
                return functional.scaled_dot_product_attention(
                    form, *pages[layer], is_causal=tokens == length, enable_gqa=True
                )

            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
                attend(0)  # it raises if this kernel does not take these shapes
                best = min(best, (seconds_per_layer(device, attend), backend.name.lower()))
    return best


def measure(device: Device, cases: list[tuple[int, int, int]]) -> None:
    print("sequences  tokens  length  Baton, µs  torch, µs  ratio  torch's kernel")
    for case in cases:
        ours, (theirs, name) = baton_seconds(device, *case), torch_seconds(device, *case)
        print("{:9} {:7} {:7}".format(*case), f"{1e6 * ours:10.1f} {1e6 * theirs:10.1f} {ours / theirs:6.2f}  {name}")


if __name__ == "__main__":
    with one_line_errors():
        measure(open_device(with_device(EngineSettings(device="cuda")).device), CASES)
