"""Runs the engine for Llama-3.1-8B on meta tensors, compiles each kernel launch for a GPU, and prints a JSON report.

A meta tensor has no data, so reading a value back raises.
This needs a process of its own, in which Triton's interpreter is off.
"""

import json
import random
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.distributed import cuda, device_selection
from common_engine.distributed.cuda import CudaDevice
from common_engine.distributed.device import Device
from common_engine.engine_builder import load_engine
from common_engine.kernels.interface import (
    AttentionMetadata,
    PartialAttention,
    RMSNormParams,
    ScanParams,
)
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.kv_cache.page_layout import LatentLayout, PageLayout, StateLayout
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request, Task
from tests.support.dataless_matmuls import launch_matmuls

# By compute capability. sm_80 is given the least that any GPU of its generation has.
SHARED_MEMORY = {"80": 99 << 10, "90": 227 << 10, "100": 227 << 10}
launches = {}


class OneDevice(TorchDispatchMode):
    """Fails an operation that mixes devices. torch allows that with meta tensors, but a GPU would wait for the copy."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        devices = {leaf.device.type for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)}
        assert len(devices) < 2, f"{operation} mixes devices"
        return operation(*arguments, **keywords or {})


class Dataless(CudaDevice):
    num_waits = 0

    def __init__(self):
        Device.__init__(self, "meta")

    def upload(self, array):
        return torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, device="meta")

    def upload_into(self, target, array):
        assert target.shape == array.shape

    def download(self, tensors):
        def arrays():
            Dataless.num_waits += 1
            return [torch.zeros(tensor.shape, dtype=tensor.dtype).numpy() for tensor in tensors]

        return arrays

    def allocate_pinned(self, size):
        buffer = torch.empty(size, dtype=torch.uint8, device="meta")
        buffer.numpy = lambda: np.zeros(size, np.uint8)
        return buffer

    def begin_profile(self):
        pass

    def available_kv_cache_bytes(self, gpu_memory_utilization):
        return 60 << 30

    transfer_stream = Device.transfer_stream
    start_transfer = Device.start_transfer
    capture = Device.capture
    synchronize = Device.synchronize


def specialisation(parameter, argument):
    """Returns the properties of an argument for which Triton compiles a kernel again."""
    if parameter.do_not_specialize or isinstance(argument, float):
        return mangle_type(argument), False
    value = argument.storage_offset() * argument.element_size() if torch.is_tensor(argument) else argument
    return mangle_type(argument), value % 16 == 0, value == 1


def record_launch(kernel, *arguments, grid, warmup, **keywords):
    assert {argument.device.type for argument in arguments if torch.is_tensor(argument)} == {"meta"}
    assert all(0 < size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False)), grid
    specialisations = tuple(map(specialisation, kernel.params, arguments))
    launches[kernel, specialisations, *keywords.items()] = kernel, specialisations, keywords


def serve(dtype, deterministic):
    """Serves some requests. It reports the steps, the host's waits, and the kernels that the warm-up did not use."""
    settings = EngineSettings(
        model="benchmarks/llama-8b",
        load_format="dummy",
        dtype=dtype,
        deterministic=deterministic,
        max_num_seqs=5,
        max_num_batched_tokens=100,
        max_model_len=4096,
    )
    engine = load_engine(settings, Checkpoint.open(settings))
    warm_launches = set(launches)
    Dataless.num_waits = 0
    rng = random.Random(0)
    kinds = [{}, {"temperature": 0, "logprobs": 3}, {"prompt_logprobs": 0, "frequency_penalty": 1}, {"n": 3}]
    for number, kind in enumerate(kinds):
        prompt = rng.choices(range(100), k=rng.randint(1, 130))
        engine.add_request(number, Request(prompt, SamplingParams(seed=1, max_tokens=number + 2, **kind)))
    engine.add_request(len(kinds), Request([1] * 160, task=Task.PREFILL))
    submit = engine._executor.submit
    steps = []

    def record_and_submit(chunks, matchers):
        steps.append(chunks)
        submit(chunks, matchers)

    engine._executor.submit = record_and_submit
    events = []
    while engine.step(events.extend):
        pass
    engine.memory.write([9, 3], engine.memory.read([5, 1]))
    return {
        "num_waits": Dataless.num_waits,
        "num_steps": len(steps),
        "num_async_steps": sum(any(chunk.has_placeholder for chunk in step) for step in steps),
        "failures": [event.message for event in events if hasattr(event, "message")],
        "cold": [key[0].__name__ for key in launches.keys() - warm_launches],
    }


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_attention(dtype, head_dim, kv_dtype, sliding_window=0, logits_soft_cap=0, qk_norm=None):
    layout = PageLayout(kv_dtype, num_layers=32, num_kv_heads=8, head_dim=head_dim, block_size=16)
    metadata = five_spans()
    kv_cache = blank(30_000, layout.block_bytes, dtype=torch.uint8)
    kernels = TritonKernels(dtype, Dataless(), deterministic=False)
    attention = kernels.create_attention(layout, num_heads=32, kv_cache=kv_cache, max_model_len=8192)
    qkv = blank(100, 48 * head_dim)
    attention.rotate_and_store(qkv, 3, metadata, blank(8192, head_dim), qk_norm)
    attention.attend(qkv, 3, metadata, sliding_window, logits_soft_cap)


def five_spans():
    return AttentionMetadata(spans=blank(5, 4, dtype=torch.int32), block_tables=blank(20, dtype=torch.int32))


def launch_published_attention(dtype):
    """These are the shapes of gpt-oss, Llama 4, Qwen3.5 and the full-attention layers of Gemma 4."""
    kernels = TritonKernels(dtype, Dataless(), deterministic=False)
    for num_heads, num_kv_heads, head_dim, rotary_dim, options in (
        (64, 8, 64, 64, {"sliding_window": 128, "sinks": blank(64)}),
        (40, 8, 128, 0, {"sliding_window": 8192, "is_chunked": True}),
        (24, 4, 256, 64, {}),
        (16, 2, 512, 512, {}),
    ):
        layout = PageLayout(dtype, 8, num_kv_heads, head_dim, 16)
        attention = kernels.create_attention(layout, num_heads, blank(9, layout.block_bytes, dtype=torch.uint8), 65536)
        qkv = blank(100, (num_heads + 2 * num_kv_heads) * head_dim)
        norm = RMSNormParams(blank(2, head_dim), 1e-6)
        attention.rotate_and_store(qkv, 3, five_spans(), blank(99, rotary_dim), norm, position_scales=blank(99))
        attention.attend(qkv, 3, five_spans(), **options)


def launch_latent_attention(dtype):
    """These are the shapes of DeepSeek-V3.2."""
    kernels = TritonKernels(dtype, Dataless(), deterministic=False)
    layout = LatentLayout(dtype, 61, latent_dim=512, rope_dim=64, index_dim=128, block_size=16)
    attention = kernels.create_latent_attention(layout, 128, blank(9, layout.block_bytes, dtype=torch.uint8), 163840)
    _, q_rope = blank(100, 128 * 192).split((128 * 128, 128 * 64), dim=1)
    kernels.rotate(q_rope, 64, five_spans(), blank(99, 64))
    attention.store(blank(100, 576), 3, five_spans())
    q_latent = blank(100, 128 * 512)
    positions = attention.select_positions(blank(100, 64 * 128), blank(100, 64), 3, five_spans(), top_k=2048)
    for selected in (None, positions):
        attention.attend(q_latent, q_rope, 3, five_spans(), 0.1, selected)


def launch_recurrent(dtype):
    """These are the shapes of Qwen3.5-27B and of Nemotron 3 Nano."""
    kernels = TritonKernels(dtype, Dataless(), deterministic=False)
    for layout, is_delta_rule in (
        (StateLayout(12, 4, 128, 128, 2560, 4, num_slices=4, num_layers=16, page_bytes=800 * 1024), True),
        (StateLayout(32, 4, 128, 64, 3072, 4, num_slices=2, num_layers=6, page_bytes=2128 * 512), False),
    ):
        recurrent = kernels.create_recurrent(layout, blank(9, layout.block_bytes, dtype=torch.uint8))
        num_channels = layout.num_slices * layout.num_channels
        num_heads = layout.num_slices * layout.num_heads
        qkv = recurrent.conv(blank(100, num_channels), blank(4, num_channels), blank(num_channels), 3, five_spans())
        dt = blank(100, num_heads)
        recurrent.scan(qkv, dt, dt if is_delta_rule else None, ScanParams(*[blank(num_heads)] * 3), 3, five_spans())


def launch_selective_scan(dtype):
    """These are the shapes of Jamba."""
    layout = StateLayout(64, 1, 16, 16, 1024, 4, num_slices=8, num_layers=4, page_bytes=80 << 10)
    kernels = TritonKernels(dtype, Dataless(), deterministic=False)
    recurrent = kernels.create_recurrent(layout, blank(9, layout.block_bytes, dtype=torch.uint8))
    x = blank(100, 8192)
    recurrent.selective_scan(x, x, blank(100, 288)[:, 256:], blank(512, 16, 16), blank(8192), 3, five_spans())


def launch_compressed_attention(dtype):
    """These are the shapes of DeepSeek-V4-Flash, with its hyper-connections and its routing."""
    kernels = TritonKernels(dtype, Dataless(), deterministic=False)
    kv_cache = blank(9, 860 << 10, dtype=torch.uint8)
    q = blank(100, 64 * 512)
    result = PartialAttention(None, blank(1, 64).expand(100, -1))
    for ratio, index_dim, sliding_window in ((1, 0, 128), (4, 128, 0), (128, 0, 0)):
        layout = LatentLayout(dtype, 1, 512, 0, index_dim, block_size=128, compress_ratio=ratio)
        attention = kernels.create_latent_attention(layout, 64, kv_cache[:, : layout.block_bytes], 1 << 20)
        attention.store(blank(100, 512), 0, five_spans())
        positions = None
        if index_dim:
            positions = attention.select_positions(blank(100, 64 * 128), blank(100, 64), 0, five_spans(), top_k=512)
        options = {"positions": positions, "sliding_window": sliding_window}
        result = attention.attend_and_merge(q, 0, five_spans(), 0.1, result, **options)
        kernels.rotate(q, 512, five_spans(), blank(99, 64), position_step=ratio, inverse=ratio == 1)
    for ratio, head_dim, width in ((4, 512, 1024), (4, 128, 256), (128, 512, 512)):
        states = kv_cache.view(torch.float32)[:, : 3 * width]
        kernels.compress(blank(100, 2 * width), blank(ratio, width), head_dim, states, five_spans())
    weights = kernels.hyper_connection_weights(blank(100, 24), 4, 20, 1e-6)
    streams = kernels.mix_streams(blank(100, 4 * 4096), weights[:, 8:], 4096)
    x = kernels.mix_streams(streams, weights[:, :4], 4096)
    kernels.mix_streams(x, weights[:, 4:8], 4096, residual=streams)


def compile_launch(kernel, specialisations, keywords, capability):
    constants = {name: value for name, value in keywords.items() if name in kernel.arg_names}
    signature = dict(zip(kernel.arg_names, (entry[0] for entry in specialisations), strict=False))
    aligned = {(index,): [["tt.divisibility", 16]] for index, entry in enumerate(specialisations) if entry[1]}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {name: value for name, value in keywords.items() if name not in constants}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def describe(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    figures = {name.lower(): int(re.search(rf"\b{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}
    return figures | {
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "fits": compiled.metadata.shared <= Dataless.shared_memory,
        "loads_ahead": bool(re.search(r"async_wait.*num = [1-9]", compiled.asm["ttgir"])),
        "tensor_cores": bool(re.search(r"\bmma\.sync|\bwgmma\.mma_async", compiled.asm["ptx"])),
    }


def main(capability, dtype):
    JITFunction.run = record_launch
    device_selection.find_gpus = lambda: ([device_selection.Gpu("0", "NVIDIA H100", 80 << 30, (9, 0))], "")
    cuda.CudaDevice = Dataless
    Dataless.shared_memory = SHARED_MEMORY[capability]
    Dataless.capability = divmod(int(capability), 10)
    Dataless.num_sms = 132
    with OneDevice():
        runs = [serve(dtype, deterministic) for deterministic in (False, True)]
        num_model_kernels = len(launches)
        launch_attention(dtype, 64, "float8", sliding_window=4096, qk_norm=RMSNormParams(blank(2, 64), 1e-6))
        launch_attention(dtype, 256, dtype, logits_soft_cap=50.0)
        launch_matmuls(dtype, Dataless())
        if capability == "90":
            launch_published_attention(dtype)
            launch_latent_attention(dtype)
            launch_recurrent(dtype)
            launch_selective_scan(dtype)
            launch_compressed_attention(dtype)
    kernels = [describe(compile_launch(*launch, int(capability))) for launch in launches.values()]
    print(
        json.dumps({"capability": capability, "runs": runs, "kernels": kernels, "num_model_kernels": num_model_kernels})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
