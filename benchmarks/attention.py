"""Times Baton's paged attention on a GPU against torch's fastest SDPA backend, at the shapes of Llama-3.1-8B.

torch gets contiguous keys and values. Every kernel cycles through several layers, so that the L2 cache helps little.
"""

import functools
import sys
import warnings
from collections.abc import Iterator

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.launcher.processes import one_line_errors
from benchmarks.gpu_report.item import Failed, Row, Skipped
from benchmarks.gpu_report.markdown import table
from benchmarks.gpu_report.parts import operations
from benchmarks.gpu_report.parts.operations import Operation, Timer
from benchmarks.gpu_report.plan import ATTENTION_KERNELS
from benchmarks.gpu_report.targets import compare_attention
from benchmarks.gpu_report.workloads import ON_GPU, AttentionCase, Workload
from common_engine.config import FLASH_ATTENTION_BLOCK_SIZE, EngineSettings
from common_engine.distributed.cuda import open_device
from common_engine.distributed.device import Device
from common_engine.distributed.device_selection import with_device
from common_engine.kernels.selection import select_kernels

_BLOCK_SIZES = {"triton_attn": 16, "flash_attn": FLASH_ATTENTION_BLOCK_SIZE}
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def measure(workload: Workload, kernel: str) -> Iterator[Row]:
    """`kernel` is "torch", or a value of --attention-backend."""
    if kernel == "flash_attn" and (workload.device != "cuda" or torch.__version__ < "2.13"):
        raise Skipped("flash_attn needs a GPU and torch 2.13.")
    device = open_device(workload.device)
    for case in workload.attention_cases:
        if kernel == "torch":
            seconds, backend = _fastest_sdpa(device, workload, case)
            yield case._asdict() | {"us": 1e6 * seconds, "sdpa_backend": backend}
        else:
            kernels = select_kernels("triton", operations.DTYPE, 1, device=device, attention_backend=kernel)
            operation = operations.attention(kernels, workload, case, block_size=_BLOCK_SIZES[kernel])
            yield case._asdict() | {"us": 1e6 * Timer(device, operation).seconds_per_call()}


def _fastest_sdpa(device: Device, workload: Workload, case: AttentionCase) -> tuple[float, str]:
    """Returns the time of the fastest backend, and its name."""
    num_seqs, query_len, seq_len = case
    num_kv_heads = workload.model_config["num_key_value_heads"]
    num_layers = operations.num_kv_copies(workload, case)
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device.torch_device)
    queries = randn(num_seqs, workload.model_config["num_attention_heads"], query_len, workload.head_dim)
    kv = randn(num_layers, 2, num_seqs, num_kv_heads, seq_len, workload.head_dim)
    query_layouts = [queries]
    if query_len < seq_len:
        # A short query gets no causal mask, so the heads that share a KV head can be passed as further rows of it.
        # Some backends are faster that way.
        query_layouts.append(queries.view(num_seqs, num_kv_heads, -1, workload.head_dim))

    def attend(layer: int, query: torch.Tensor) -> torch.Tensor:
        key, value = kv[layer]
        return functional.scaled_dot_product_attention(
            query, key, value, is_causal=query_len == seq_len, enable_gqa=True
        )

    times = []
    for backend in _SDPA_BACKENDS:
        for query in query_layouts:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                try:
                    attend(0, query)
                except RuntimeError:  # The backend does not support these shapes.
                    continue
                seconds = Timer(device, Operation(attend, num_layers, query)).seconds_per_call()
                times.append((seconds, backend.name.lower()))
    if not times:
        raise Failed(f"No fused backend of torch takes {case}.")
    return min(times)


def print_comparison(workload: Workload) -> None:
    rows = {}
    for kernel in ATTENTION_KERNELS:
        try:
            rows[kernel] = list(measure(workload, kernel))
        except Skipped as reason:
            print(reason, file=sys.stderr)
    print(table(compare_attention(rows)))


if __name__ == "__main__":
    with one_line_errors():
        with_device(EngineSettings(device="cuda"))
        print_comparison(ON_GPU)
