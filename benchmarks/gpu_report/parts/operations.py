"""Operations of the kernel interface on random data, and how to time one."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.gpu_report.workloads import AttentionCase, Workload
from common_engine.distributed.device import Device
from common_engine.kernels.interface import (
    AttentionMetadata,
    AttentionOptions,
    ExpertWeights,
    Kernels,
    MoERouting,
    RopeParams,
)
from common_engine.kernels.quantization import Weight
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.layers.activation import SiluAndMul
from common_engine.support.math import cdiv
from tests.support.weights import random_weight

DTYPE = "bfloat16"
# Calls cycle through this much data, so that the L2 cache helps as little as it does in a model.
_CYCLED_BYTES = 256 << 20
# These are the usual ones of each format. 0 stands for one scale in each row.
_GROUP_SIZES = {"float8": 128, "int8": 0, "int4": 128, "mxfp4": 32}
_NUM_TRIALS = 7
_MIN_TRIAL_SECONDS = 0.002
_MAX_TIMING_SECONDS = 0.1


class Operation(NamedTuple):
    # It takes the index of a call, which decides the weights or the KV that are read, and an input.
    call: Callable[[int, torch.Tensor], torch.Tensor]
    num_calls: int
    input: torch.Tensor


class Timer:
    """Times an operation's calls as one CUDA graph, so that no launch's cost on the host counts."""

    def __init__(self, device: Device, operation: Operation) -> None:
        def all_calls() -> torch.Tensor:
            for index in range(operation.num_calls):
                output = operation.call(index, operation.input)
            return output

        # The graph reads the operation's tensors, but does not keep them alive.
        self._operation = operation
        self._replay = device.capture(all_calls)

    def seconds_per_call(self) -> float:
        """Returns the best of several trials, because other work on the machine can only add to a time."""
        start = time.perf_counter()
        best = self._seconds_per_replay(1)
        for _ in range(_NUM_TRIALS):
            best = min(best, self._seconds_per_replay(math.ceil(_MIN_TRIAL_SECONDS / best)))
            if time.perf_counter() - start > _MAX_TIMING_SECONDS:
                break
        return best / self._operation.num_calls

    def _seconds_per_replay(self, num_replays: int) -> float:
        start = time.perf_counter()
        for _ in range(num_replays):
            output = self._replay()
        output[(0,) * output.dim()].item()
        return (time.perf_counter() - start) / num_replays


def num_copies(workload: Workload, num_bytes: float) -> int:
    return min(math.ceil(_CYCLED_BYTES / num_bytes), workload.max_calls_per_graph)


def num_kv_copies(workload: Workload, case: AttentionCase) -> int:
    return num_copies(workload, case.num_seqs * case.seq_len * workload.kv_bytes_per_token_and_layer)


def attention(
    kernels: Kernels,
    workload: Workload,
    case: AttentionCase,
    kv_dtype: str = DTYPE,
    block_size: int = 16,
    *,
    stores_kv: bool = False,
) -> Operation:
    """Each call attends in another layer, over blocks that are scattered through the KV cache."""
    device = kernels.device.torch_device
    num_heads = workload.model_config["num_attention_heads"]
    num_kv_heads = workload.model_config["num_key_value_heads"]
    layout = PageLayout(kv_dtype, num_kv_copies(workload, case), num_kv_heads, workload.head_dim, block_size)
    blocks_per_seq = cdiv(case.seq_len, block_size)
    num_blocks = case.num_seqs * blocks_per_seq
    stored_dtype = torch.float8_e4m3fn if kv_dtype == "float8" else getattr(torch, kv_dtype)
    values = torch.randn(num_blocks, layout.block_bytes // stored_dtype.itemsize, dtype=torch.bfloat16, device=device)
    paged = kernels.create_attention(layout, num_heads, values.to(stored_dtype).view(torch.uint8), case.seq_len)
    first_position = case.seq_len - case.query_len
    spans = [(i * case.query_len, case.query_len, first_position, i * blocks_per_seq) for i in range(case.num_seqs)]
    metadata = AttentionMetadata(
        spans=kernels.device.upload(np.array(spans, np.int32)),
        block_tables=torch.randperm(num_blocks, device=device).int(),
        max_query_len=case.query_len,
    )
    qkv_size = (num_heads + 2 * num_kv_heads) * workload.head_dim
    qkv = torch.randn(case.num_seqs * case.query_len, qkv_size, dtype=torch.bfloat16, device=device)
    rope = RopeParams(cos_sin_cache=torch.rand(case.seq_len, workload.head_dim, device=device))

    def attend(layer: int, x: torch.Tensor) -> torch.Tensor:
        if stores_kv:
            return paged.store_and_attend(x, layer, metadata, rope, AttentionOptions())
        return paged.attend(x, layer, metadata, AttentionOptions())

    return Operation(attend, layout.num_layers, qkv)


def linear(kernels: Kernels, workload: Workload, layer: str, weights: str, num_tokens: int) -> Operation:
    """The layer has the options that it has in a Llama, because they can change which kernel runs."""
    hidden_size = workload.model_config["hidden_size"]
    intermediate_size = workload.model_config["intermediate_size"]
    kv_size = workload.model_config["num_key_value_heads"] * workload.head_dim
    layers: dict[str, tuple[int, int, dict[str, Any]]] = {
        "qkv": (hidden_size + 2 * kv_size, hidden_size, {"narrow_output": True}),
        "o": (hidden_size, hidden_size, {}),
        "gate_up": (2 * intermediate_size, hidden_size, {"activation": SiluAndMul()}),
        "down": (hidden_size, intermediate_size, {}),
    }
    output_size, input_size, options = layers[layer]
    weight = _weight(output_size, input_size, weights)
    num_bytes = weight.nbytes if isinstance(weight, torch.Tensor) else weight.values.nbytes
    copies = [kernels.create_linear(weight, None, **options) for _ in range(num_copies(workload, num_bytes))]
    x = torch.randn(num_tokens, input_size, dtype=torch.bfloat16, device=kernels.device.torch_device)
    return Operation(lambda index, x: copies[index](x), len(copies), x)


def experts(kernels: Kernels, workload: Workload, weights: str, num_tokens: int) -> Operation:
    """Each call routes its tokens to other experts."""
    num_experts, top_k, hidden_size, intermediate_size = workload.experts
    expert = ExpertWeights(
        _weight(2 * intermediate_size, hidden_size, weights), _weight(hidden_size, intermediate_size, weights)
    )
    # Generating every expert would take longer than the sweep. A few will show a row that went to the wrong one.
    distinct = [expert, *(expert._replace(down=_weight(hidden_size, intermediate_size, weights)) for _ in range(6))]
    routing = MoERouting(num_experts, range(num_experts), top_k, renormalize=True)
    moe = kernels.create_moe(itertools.islice(itertools.cycle(distinct), num_experts), routing, SiluAndMul())
    randn = functools.partial(torch.randn, device=kernels.device.torch_device)
    logits = [randn(num_tokens, num_experts) for _ in range(min(workload.max_calls_per_graph, 4))]
    x = randn(num_tokens, hidden_size)
    return Operation(lambda index, x: moe(x, logits[index], norm=None, residual=None), len(logits), x)


def _weight(output_size: int, input_size: int, weight_format: str) -> Weight:
    if weight_format == DTYPE:
        return random_weight(output_size, input_size).bfloat16()
    return random_weight(output_size, input_size, weight_format, _GROUP_SIZES[weight_format] or input_size)
