"""Runs one layer of Llama-3.1-8B on tensors with no data, and compiles each launch for a GPU. It prints JSON.

It needs a process of its own, in which Triton's interpreter is off.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from common_engine.kernels.interface import DrawSettings, Norm, Runs
from common_engine.kernels.pages import PageLayout
from common_engine.kernels.triton import sampling
from common_engine.kernels.triton.backend import TritonKernels

HIDDEN, INNER, VOCAB, HEADS, KV_HEADS = 4096, 14336, 128256, 32, 8


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(kernels, dtype, head_size):
    layout, runs = PageLayout(dtype, 32, KV_HEADS, head_size, 16), Runs(*(blank(5, 4, dtype=torch.int32),) * 2)
    pool = blank(30_000, layout.block_bytes, dtype=torch.uint8)
    attention = kernels.attention(layout, HEADS, pool, blank(8192, head_size))
    attention.rotate_and_store(qkv := blank(100, (HEADS + 2 * KV_HEADS) * head_size), 3, runs)
    attention.attend(qkv, 3, runs)


def run_layer(kernels, dtype):
    attend(kernels, dtype, HIDDEN // HEADS)
    x, norm = blank(100, HIDDEN), Norm(blank(HIDDEN), 1e-5)
    inner = kernels.pack(blank(2 * INNER, HIDDEN), None, gated=True)(x, norm=norm)
    kernels.pack(blank(HIDDEN, INNER), None)(inner, add_to=x)
    logits = kernels.log_softmax(kernels.pack(blank(VOCAB, HIDDEN), None)(x, norm=norm))
    sampling.sample(logits, [DrawSettings(1, 0, 0, 1, 0)] * len(logits))


def compile_launch(kernel, arguments, keywords, capability):
    """With what a real launch would know of the arguments."""
    constants = {name: value for name, value in keywords.items() if name in kernel.arg_names}
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, argument in enumerate(arguments)
        if torch.is_tensor(argument) and not kernel.params[index].do_not_specialize
    }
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
        "tensor_cores": bool(re.search(r"\bmma\.sync|\bwgmma\.mma_async", compiled.asm["ptx"])),
    }


def main(capability, dtype):
    launches = {}

    def note(kernel, *arguments, grid, warmup, **keywords):
        assert {argument.device.type for argument in arguments if torch.is_tensor(argument)} == {"meta"}
        launches[kernel, *map(mangle_type, arguments), *keywords.items()] = kernel, arguments, keywords

    JITFunction.run = note
    for deterministic in (False, True):
        run_layer(TritonKernels(dtype, "meta", deterministic=deterministic), dtype)
    for head_size in (64, 256):
        attend(TritonKernels(dtype, "meta", deterministic=False), dtype, head_size)
    print(json.dumps([describe(compile_launch(*launch, int(capability))) for launch in launches.values()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
