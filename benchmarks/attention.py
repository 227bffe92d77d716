"""Times Baton's paged attention on a GPU against torch's fastest SDPA backend, at the shapes of Llama-3.1-8B.

torch gets contiguous keys and values. Both sides cycle through several layers, so that the L2 cache helps little.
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
from common_engine.support.math import cdiv
from common_engine.worker.input_batch import split_short_spans

HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
BLOCK_SIZE = 16
LAYERS = 8
REPLAYS = 20
TRIALS = 7
# A case is the number of sequences, the query length of each, and its sequence length.
CASES = [(1, 1, 1024), (1, 1, 32768), (32, 1, 1024), (32, 1, 8192), (128, 1, 2048), (1, 16, 32768)]
CASES += [(1, 2048, 2048), (1, 8192, 8192)]
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def seconds_per_layer(device: Device, attend: Callable[[int], torch.Tensor]) -> float:
    def all_layers() -> torch.Tensor:
        outputs = [attend(layer) for layer in range(LAYERS)]
        return outputs[-1]

    replay = device.capture(all_layers)
    times = []
    for _ in range(TRIALS):
        device.synchronize()
        start = time.perf_counter()
        for _ in range(REPLAYS):
            result = replay()
        result.flatten()[0].item()
        times.append((time.perf_counter() - start) / (REPLAYS * LAYERS))
    return statistics.median(times)


def baton_seconds(device: Device, num_seqs: int, query_len: int, seq_len: int) -> float:
    layout = PageLayout("bfloat16", LAYERS, KV_HEADS, HEAD_DIM, BLOCK_SIZE)
    blocks_per_seq = cdiv(seq_len, BLOCK_SIZE)
    num_blocks = num_seqs * blocks_per_seq
    kv_cache = torch.randn(num_blocks, layout.block_bytes // 2, dtype=torch.bfloat16, device=device.torch_device)
    kernels = select_kernels("triton", "bfloat16", 1, device=device)
    attention = kernels.create_attention(layout, HEADS, kv_cache.view(torch.uint8), seq_len)
    spans = [(seq * query_len, query_len, seq_len - query_len, seq * blocks_per_seq) for seq in range(num_seqs)]
    metadata = AttentionMetadata(
        spans=device.upload(split_short_spans(np.array(spans, np.int32), kernels.max_decode_query_len)),
        block_tables=torch.randperm(num_blocks, device=device.torch_device).int(),
    )
    qkv = torch.randn(num_seqs * query_len, (HEADS + 2 * KV_HEADS) * HEAD_DIM, device=device.torch_device)
    return seconds_per_layer(device, lambda layer: attention.attend(qkv, layer, metadata))


def torch_seconds(device: Device, num_seqs: int, query_len: int, seq_len: int) -> tuple[float, str]:
    """Returns the time of the fastest backend, and its name."""
    queries = torch.randn(num_seqs, HEADS, query_len, HEAD_DIM, dtype=torch.bfloat16, device=device.torch_device)
    kv = queries.new_empty(LAYERS, 2, num_seqs, KV_HEADS, seq_len, HEAD_DIM).normal_()
    query_layouts = [queries]
    if query_len < seq_len:
        # A short query gets no causal mask, so the heads that share a KV head can be passed as further rows of it.
        # Some backends are faster that way.
        query_layouts.append(queries.view(num_seqs, KV_HEADS, -1, HEAD_DIM))
    best = (math.inf, "none")
    for backend in BACKENDS:
        for query in query_layouts:

            def attend(layer: int, query: torch.Tensor = query) -> torch.Tensor:
                key, value = kv[layer]
                return functional.scaled_dot_product_attention(
                    query, key, value, is_causal=query_len == seq_len, enable_gqa=True
                )

            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
                attend(0)  # This raises if the backend does not support these shapes.
                best = min(best, (seconds_per_layer(device, attend), backend.name.lower()))
    return best


def measure(device: Device, cases: list[tuple[int, int, int]]) -> None:
    print("sequences  tokens  length  Baton, µs  torch, µs  ratio  torch's kernel")
    for num_seqs, query_len, seq_len in cases:
        ours = baton_seconds(device, num_seqs, query_len, seq_len)
        theirs, backend = torch_seconds(device, num_seqs, query_len, seq_len)
        case = f"{num_seqs:9} {query_len:7} {seq_len:7}"
        print(f"{case} {1e6 * ours:10.1f} {1e6 * theirs:10.1f} {ours / theirs:6.2f}  {backend}")


if __name__ == "__main__":
    with one_line_errors():
        measure(open_device(with_device(EngineSettings(device="cuda")).device), CASES)
