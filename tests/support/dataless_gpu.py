"""Runs the engine for Llama-3.1-8B on tensors with no data, and compiles each launch for GPUs. It prints JSON.

Reading a value back from such a tensor raises. It needs a process of its own, in which Triton's interpreter is off.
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

from common_engine import engine_builder as loader
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.distributed import cuda
from common_engine.distributed import device_selection as selection
from common_engine.distributed.cuda import CudaDevice
from common_engine.distributed.device import Device
from common_engine.kernels.interface import AttentionMetadata, LoRAShape, MoERouting, RMSNormParams
from common_engine.kernels.quantization import QuantizedWeight
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request, Task

# sm_80 is given the least of its family.
SHARED_MEMORY = {"80": 99 << 10, "90": 227 << 10}
launches = {}


class OneDevice(TorchDispatchMode):
    """torch itself lets a product mix devices here, and a GPU would wait for the copy of a plain number."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        places = {each.device.type for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)}
        assert len(places) < 2, f"{operation} mixes devices"
        return operation(*arguments, **keywords or {})


class Dataless(CudaDevice):
    waits = 0

    def __init__(self):
        Device.__init__(self, "meta")

    def upload(self, array):
        return torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, device="meta")

    def upload_into(self, target, array):
        assert target.shape == array.shape

    def download(self, tensors):
        def arrays():
            Dataless.waits += 1
            return [torch.zeros(each.shape, dtype=each.dtype).numpy() for each in tensors]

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
    capture = Device.capture
    synchronize = Device.synchronize


def specialisation(parameter, argument):
    """What Triton compiles a kernel anew for."""
    if parameter.do_not_specialize or isinstance(argument, float):
        return mangle_type(argument), False
    value = argument.storage_offset() * argument.element_size() if torch.is_tensor(argument) else argument
    return mangle_type(argument), value % 16 == 0, value == 1


def note_launch(kernel, *arguments, grid, warmup, **keywords):
    assert {argument.device.type for argument in arguments if torch.is_tensor(argument)} == {"meta"}
    assert all(0 < size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False)), grid
    known = tuple(map(specialisation, kernel.params, arguments))
    launches[kernel, known, *keywords.items()] = kernel, known, keywords


def serve(dtype, deterministic):
    """Returns how often the host waited, the steps, and the kernels that were first used after the start."""
    settings = EngineSettings(
        model="benchmarks/llama-8b",
        load_format="dummy",
        dtype=dtype,
        deterministic=deterministic,
        max_num_seqs=5,
        max_num_batched_tokens=100,
        max_model_len=4096,
    )
    engine, chance = loader.load_engine(settings, Checkpoint.open(settings)), random.Random(0)
    warmed, Dataless.waits, steps = set(launches), 0, []
    kinds = [{}, {"temperature": 0, "logprobs": 3}, {"prompt_logprobs": 0, "frequency_penalty": 1}, {"n": 3}]
    for number, kind in enumerate(kinds):
        prompt = chance.choices(range(100), k=chance.randint(1, 130))
        engine.add_request(number, Request(prompt, SamplingParams(seed=1, max_tokens=number + 2, **kind)))
    engine.add_request(len(kinds), Request([1] * 160, task=Task.PREFILL))
    submit = engine._executor.submit
    engine._executor.submit = lambda chunks, matchers: steps.append(chunks) or submit(chunks, matchers)
    events = []
    while engine.step(events.extend):
        pass
    engine.memory.write([9, 3], engine.memory.read([5, 1]))
    return {
        "waits": Dataless.waits,
        "steps": len(steps),
        "steps_that_follow": sum(any(chunk.has_placeholder for chunk in step) for step in steps),
        "failures": [event.message for event in events if hasattr(event, "message")],
        "cold": [key[0].__name__ for key in launches.keys() - warmed],
    }


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(dtype, head_size, kv_dtype, sliding_window=0, logits_soft_cap=0, qk_norm=None):
    layout, runs = PageLayout(kv_dtype, 32, 8, head_size, 16), AttentionMetadata(*(blank(5, 4, dtype=torch.int32),) * 2)
    pool, kernels = (
        blank(30_000, layout.block_bytes, dtype=torch.uint8),
        TritonKernels(dtype, Dataless(), deterministic=False),
    )
    attention = kernels.create_attention(layout, 32, pool, 8192)
    attention.rotate_and_store(qkv := blank(100, 48 * head_size), 3, runs, blank(8192, head_size), qk_norm)
    attention.attend(qkv, 3, runs, sliding_window, logits_soft_cap)


def multiply(dtype):
    """Quantised weights, adapters and experts."""

    def weight(kind, outputs, inputs, order=None):
        values = blank(outputs, inputs // (2 if kind == "int4" else 1), dtype=torch.uint8)
        return QuantizedWeight(kind, values, blank(outputs, inputs // 128), 128, inputs, order)

    kernels, x = TritonKernels(dtype, Dataless(), deterministic=False), blank(100, 4096)
    kernels.create_linear(weight("int4", 28672, 4096), None)(x)
    kernels.create_linear(weight("int8", 4096, 4096), None)(x[:5])
    layer = kernels.create_linear(weight("float8", 6144, 4096), None, lora=LoRAShape(4, 16, (4096, 1024, 1024)))
    layer(x, lora_indices=blank(100, dtype=torch.int32))
    pair = weight("int4", 1536, 4096, blank(4096, dtype=torch.int32)), blank(4096, 768)
    kernels.create_moe([pair] * 8, MoERouting(128, range(8), 8, True))(
        x, blank(100, 128), norm=RMSNormParams(blank(4096), 1e-6), residual=x
    )


def compile_launch(kernel, known, keywords, capability):
    constants = {name: value for name, value in keywords.items() if name in kernel.arg_names}
    signature = dict(zip(kernel.arg_names, (each[0] for each in known), strict=False))
    aligned = {(index,): [["tt.divisibility", 16]] for index, each in enumerate(known) if each[1]}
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
    JITFunction.run, selection.find_gpus, cuda.CudaDevice = note_launch, lambda: (["0"], ""), Dataless
    Dataless.shared_memory = SHARED_MEMORY[capability]
    with OneDevice():
        runs = [serve(dtype, deterministic) for deterministic in (False, True)]
        of_the_model = len(launches)
        attend(dtype, 64, "float8", sliding_window=4096, qk_norm=RMSNormParams(blank(2, 64), 1e-6))
        attend(dtype, 256, dtype, logits_soft_cap=50.0)
        multiply(dtype)
    kernels = [describe(compile_launch(*launch, int(capability))) for launch in launches.values()]
    print(json.dumps({"runs": runs, "kernels": kernels, "of_the_model": of_the_model}))


if __name__ == "__main__":
    main(*sys.argv[1:])
