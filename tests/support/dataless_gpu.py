"""Serves requests on a GPU with no data, compiles each kernel launch for a real one, and prints a JSON report.

This needs a process of its own, in which Triton's interpreter is off.
"""

import json
import random
import re
import subprocess
import sys
import tempfile

import torch
import transformers
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from benchmarks import dataless
from benchmarks.dataless import DatalessGpu
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.engine_builder import load_engine
from common_engine.models.llama import LlamaDecoderLayer
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request, Task
from common_engine.worker.model_runner import ModelRunner
from tests.support.dataless_caches import launch_cache_kernels
from tests.support.dataless_encoders import serve_encoder_models
from tests.support.dataless_matmuls import launch_matmuls

LLAMA_8B = "benchmarks/llama-8b"
# transformers' default configs have the published shapes of DeepSeek-V3, Qwen3-Next-80B and Qwen3-30B-A3B. Fewer layers
# and experts make them quicker to build.
OTHER_MODELS = {
    "latent": ("DeepseekV3", {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}),
    "recurrent": ("Qwen3Next", {"num_hidden_layers": 4, "num_experts": 16}),
    "experts": ("Qwen3Moe", {"num_hidden_layers": 2}),
}
# By compute capability. sm_80 is given the least that any GPU of its generation has.
SHARED_MEMORY = {"80": 99 << 10, "90": 227 << 10, "100": 227 << 10}
ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided"}
# These are the distinct Triton launches, and the names of all launches in order, torch's included.
variants = {}
launch_names = []


class OneDevice(TorchDispatchMode):
    """Fails an operation that mixes devices. torch allows that with meta tensors, but a GPU would wait for the copy."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        devices = {leaf.device.type for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)}
        assert len(devices) < 2, f"{operation} mixes devices"
        result = operation(*arguments, **keywords or {})
        name = operation.overloadpacket.__name__
        # Some operations, such as `to` and `reshape`, count as views but copy when they must.
        is_view = operation.is_view and same_storage(tree_leaves(result)[0], arguments[0])
        if devices == {"meta"} and not is_view and name not in ALLOCATIONS:
            launch_names.append(name)
        return result


def same_storage(first, second):
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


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
    variants[kernel, specialisations, *keywords.items()] = kernel, specialisations, keywords
    launch_names.append(kernel.__name__)


def record_launches_of(owner, method_name):
    """Returns a list that gets, for each call of the method, its arguments and the names of what it launched."""
    method = getattr(owner, method_name)
    calls = []

    def record(self, *arguments):
        start = len(launch_names)
        result = method(self, *arguments)
        calls.append((arguments, launch_names[start:]))
        return result

    setattr(owner, method_name, record)
    return calls


layer_calls = record_launches_of(LlamaDecoderLayer, "forward")
forward_calls = record_launches_of(ModelRunner, "forward")


def serve(model, dtype, **settings):
    """Serves some requests, and reports what the steps did."""
    settings = {"max_num_seqs": 5, "max_num_batched_tokens": 40, "max_model_len": 4096} | settings
    settings = EngineSettings(model=model, load_format="dummy", dtype=dtype, **settings)
    layer_calls.clear()
    engine = load_engine(settings, Checkpoint.open(settings))
    decode_layers = [names for (_, batch), names in layer_calls if batch.attn_metadata[0].max_query_len == 1]
    warm_variants = set(variants)
    forward_calls.clear()
    DatalessGpu.num_waits = 0
    DatalessGpu.num_replays = 0
    rng = random.Random(0)
    kinds = [{"top_k": 5}, {"temperature": 0, "logprobs": 3}, {"prompt_logprobs": 0, "frequency_penalty": 1}, {"n": 3}]
    for number, kind in enumerate(kinds):
        prompt = rng.choices(range(100), k=rng.randint(1, 130))
        engine.add_request(number, Request(prompt, SamplingParams(seed=1, max_tokens=number + 2, **kind)))
    engine.add_request(len(kinds), Request([1] * engine.block_layout.block_size, task=Task.PREFILL))
    events = []
    while engine.step(events.extend):
        pass
    engine.memory.write([9], engine.memory.read([5]))
    steps = [inputs for (inputs,), _ in forward_calls]
    return {
        "num_steps": len(steps),
        "num_mixed_steps": sum(bool(step.spans[:, 1].min() == 1 < step.spans[:, 1].max()) for step in steps),
        "num_async_steps": sum(step.placeholders is not None for step in steps),
        "num_waits": DatalessGpu.num_waits,
        "num_replays": DatalessGpu.num_replays,
        "launches_beside_graphs": sorted({name for _, names in forward_calls for name in names}),
        # The first layer also makes the step's attention plan.
        "decode_layer": decode_layers[-1] if decode_layers else None,
        "failures": [event.message for event in events if hasattr(event, "message")],
        "cold": [key[0].__name__ for key in variants.keys() - warm_variants],
    }


def serve_other_model(family, shape, dtype):
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(transformers, f"{family}Config")(architectures=[f"{family}ForCausalLM"], **shape)
        config.save_pretrained(folder)
        return serve(folder, dtype)


def compile_launch(kernel, specialisations, keywords, capability):
    constants = {name: value for name, value in keywords.items() if name in kernel.arg_names}
    signature = dict(zip(kernel.arg_names, (entry[0] for entry in specialisations), strict=False))
    aligned = {(index,): [["tt.divisibility", 16]] for index, entry in enumerate(specialisations) if entry[1]}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {name: value for name, value in keywords.items() if name not in constants}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def describe(compiled, keywords):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    figures = {name.lower(): int(re.search(rf"\b{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}
    return figures | {
        "name": compiled.name,
        "constants": str(keywords),
        "is_float32": "*fp32" in compiled.src.signature.get("out", "") and compiled.name == "attend",
        "converts_fp8_in_hardware": "cvt.rn.f16x2.e4m3x2" in compiled.asm["ptx"],
        "shared": compiled.metadata.shared,
        "fits": compiled.metadata.shared <= DatalessGpu.shared_memory,
        "loads_ahead": bool(re.search(r"async_wait.*num = [1-9]", compiled.asm["ttgir"])),
        "tensor_cores": bool(re.search(r"\bmma\.sync|\bwgmma\.mma_async|\btcgen05\.mma", compiled.asm["ptx"])),
    }


def main(capability, dtype):
    DatalessGpu.shared_memory = SHARED_MEMORY[capability]
    DatalessGpu.capability = divmod(int(capability), 10)
    dataless.install(record_launch)
    with OneDevice():
        runs = {"8B": serve(LLAMA_8B, dtype), "deterministic": serve(LLAMA_8B, dtype, deterministic=True)}
        num_model_kernels = len(variants)
        launch_cache_kernels(dtype, DatalessGpu())
        launch_matmuls(dtype, DatalessGpu())
        encoder_events = serve_encoder_models(dtype) if capability == "90" else {}
        launches = list(variants.values())
        if capability == "90":
            runs["large steps"] = serve(LLAMA_8B, dtype, max_cudagraph_capture_size=8)
            runs |= {name: serve_other_model(*model, dtype) for name, model in OTHER_MODELS.items()}
    kernels = [describe(compile_launch(*launch, int(capability)), launch[2]) for launch in launches]
    report = {"capability": capability, "runs": runs, "kernels": kernels, "num_model_kernels": num_model_kernels}
    print(json.dumps(report | {"encoder_events": encoder_events}))


if __name__ == "__main__":
    main(*sys.argv[1:])
