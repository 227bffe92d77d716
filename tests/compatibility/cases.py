"""The models and requests whose outputs are recorded.

This module also runs under the previous release, so it uses only what `from baton import ...` offers.
"""

import dataclasses
import hashlib
import json
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.torch
import torch

from tests.support.models import FAMILIES, TRANSFORMERS_FAMILIES, random_prompt, save_adapter, save_tiny_model
from tests.support.results import chosen, exact

RECORDING = Path(__file__).with_name("recording.json")
STORED_BLOCKS = Path(__file__).with_name("stored_blocks")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each instruction set rounds in its own way. Every x86-64 server can run this one.
KERNELS = "avx2"

# The prompt is longer than every sliding window, and the output crosses into a new block.
PROMPT = random_prompt(108, seed=1)
NUM_PROMPT_BLOCKS = 6
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
SAMPLED = {
    "seed": 7,
    "n": 2,
    "max_tokens": 8,
    "ignore_eos": True,
    "temperature": 0.9,
    "top_p": 0.9,
    "top_k": 200,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
}


@dataclasses.dataclass(frozen=True)
class Case:
    config: dict | None  # The arguments of `save_tiny_model`, or None for the real model.
    settings: dict = dataclasses.field(default_factory=dict)
    checkpoint_format: str | None = None
    has_adapter: bool = False
    # The Transformers backend computes norms, RoPE and activations in torch, whose bits depend on the CPU.
    runs_torch: bool = False
    has_changed_backend: bool = False


_FLOAT32 = {"dtype": "float32"}
_PACKABLE = {"intermediate_size": 96}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 8192}
_INTERLEAVED = FAMILIES["Qwen3"] | {
    "head_dim": 16,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"],
}
CASES = {
    "SmolLM2": Case(None),
    "SmolLM2-int8-fp8_kv": Case(None, {"quantization": "int8", "kv_cache_dtype": "fp8"}),
    "Llama": Case({}),
    "Llama-float16": Case({"dtype": "float16"}),
    "Llama-biases": Case(_FLOAT32 | {"attention_bias": True, "mlp_bias": True}),
    "Llama-llama3_rope": Case(_FLOAT32 | {"rope_parameters": _LLAMA3_ROPE}),
    "Llama-yarn_rope": Case(_FLOAT32 | {"rope_parameters": _YARN_ROPE}),
    "Llama-adapter": Case({}, has_adapter=True),
    "Llama-int8": Case({}, {"quantization": "int8"}),
    "Llama-fp8_kv": Case({}, {"kv_cache_dtype": "fp8"}),
    "Llama-fp8_checkpoint": Case(_PACKABLE, checkpoint_format="fp8"),
    "Qwen2-gptq": Case(FAMILIES["Qwen2"] | _PACKABLE, checkpoint_format="gptq"),
    "Mixtral-awq": Case(FAMILIES["Mixtral"] | _PACKABLE, checkpoint_format="awq"),
    "Qwen3-interleaved": Case(_INTERLEAVED),
    "Qwen3-interleaved-fp8_kv": Case(_INTERLEAVED, {"kv_cache_dtype": "fp8"}),
}
_RELEASED_FAMILIES = ["Qwen2", "Qwen3", "Mistral", "Mixtral", "Qwen3Moe"]
CASES |= {name: Case(FAMILIES[name] | _FLOAT32) for name in _RELEASED_FAMILIES}
CASES |= {
    name.replace(" ", ""): Case(config | _FLOAT32, runs_torch=True) for name, config in TRANSFORMERS_FAMILIES.items()
}
# That release ran Gemma 3 on the Transformers backend. It is native now, so its last bits differ.
CASES["Gemma3"] = Case(FAMILIES["Gemma3Text"] | _FLOAT32, has_changed_backend=True)
# In the first, all layers attend to every position. The others mix sliding-window and full layers.
STORED_CASES = ["Llama", "Qwen3-interleaved", "Qwen3-interleaved-fp8_kv"]


@dataclasses.dataclass(frozen=True)
class SavedModel:
    model: Path | str
    settings: dict  # These suit both `LLM` and a node.
    adapter: str | None
    weights_digest: str


def save(case, folder):
    settings = {"kernels": KERNELS, "max_model_len": 256, "max_num_seqs": 4} | case.settings
    if case.config is None:
        weights = Path(huggingface_hub.hf_hub_download(REAL_MODEL, "model.safetensors"))
        return SavedModel(REAL_MODEL, settings | {"kv_cache_size": "32MiB"}, None, _digest_of_files([weights]))

    settings["kv_cache_size"] = "2MiB"
    model = save_tiny_model(folder / "model", **case.config)
    _replace_weights(model / "model.safetensors")
    adapter = None
    if case.has_adapter:
        adapter = "red"
        save_adapter(model, folder / "adapter")
        _replace_weights(folder / "adapter" / "adapter_model.safetensors")
        settings["lora_modules"] = [f"{adapter}={folder / 'adapter'}"]
    if case.checkpoint_format:
        from benchmarks import quantize

        model = quantize.quantize(model, quantize.usual_formats(32)[case.checkpoint_format], folder / "packed")
    return SavedModel(model, settings, adapter, _digest_of_files(sorted(folder.glob("*/*.safetensors"))))


def run(saved):
    """Returns what the recording holds for a model: tokens, their logprobs, and digests of the longer lists."""
    from baton import LLM, SamplingParams

    llm = LLM(saved.model, max_num_batched_tokens=64, **saved.settings)
    options = {"use_tqdm": False, "lora_request": saved.adapter}
    [greedy] = llm.generate([PROMPT], SamplingParams(logprobs=5, prompt_logprobs=2, **GREEDY), **options)
    # The second request finds its prompt in the prefix cache.
    [sampled] = llm.generate([PROMPT], SamplingParams(logprobs=5, **SAMPLED), **options)
    prompt_logprobs = [{token: entry.logprob for token, entry in step.items()} for step in greedy.prompt_logprobs[1:]]
    return {
        "greedy": as_lists(chosen(greedy)),
        "sampled": as_lists(chosen(sampled)),
        "top_logprobs_digest": _digest_of_json([exact(greedy), exact(sampled)]),
        "prompt_logprobs_digest": _digest_of_json(prompt_logprobs),
    }


def as_lists(choices):
    """Turns each choice's tuple into a list, as JSON does."""
    return [list(choice) for choice in choices]


def torch_digest():
    """Identifies how this CPU and this build of torch round the operations that the Transformers backend uses."""
    functional = torch.nn.functional
    values = _uniform("probe", (64, 64)) * 20
    results = [
        values.cos(),
        values.sin(),
        values.tanh(),
        values.softmax(-1),
        values.square().mean(-1).rsqrt(),
        10000 ** (values / 20),
        values @ values,
        functional.silu(values),
        functional.gelu(values),
        functional.gelu(values, approximate="tanh"),
        functional.layer_norm(values, (64,)),
    ]
    return _digest_of_json([result.tolist() for result in results])


def load_recording():
    return json.loads(RECORDING.read_text())


def _replace_weights(path):
    """torch's random numbers differ between CPUs and versions, so these come from a hash of each tensor's name."""
    tensors = {}
    for name, tensor in safetensors.torch.load_file(path).items():
        values = _uniform(name, tensor.shape) / 4
        if tensor.dim() == 1 and name.endswith("weight"):
            values += 1  # A norm's scale is near 1.
        tensors[name] = values.to(tensor.dtype)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def _uniform(name, shape):
    """Returns values from -1 to 1."""
    data = hashlib.shake_128(name.encode()).digest(2 * int(np.prod(shape)))
    return torch.from_numpy(np.frombuffer(data, "<i2").astype(np.float32) / 32768).reshape(shape)


def _digest_of_files(paths):
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return _digest_of_json(digests)


def _digest_of_json(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
