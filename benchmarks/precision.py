"""The default model in each precision: its perplexity, its memory, and its speed on `single`.

The text is Python's own language reference, which comes with the interpreter.
"""

import math
import multiprocessing
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from baton import LLM, SamplingParams
from benchmarks.interleaved import batch_runner, median_seconds
from benchmarks.quantize import quantize, usual_formats
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings

NUM_PASSAGES = 16
PASSAGE_CHARACTERS = 2400
NUM_ROUNDS = 9
# The default model's hidden size is no multiple of 128.
GROUP_SIZE = 64


def prompt_logprobs(llm: LLM) -> list[float]:
    texts = sorted({text[:PASSAGE_CHARACTERS] for text in topics.values() if len(text) >= PASSAGE_CHARACTERS})[
        :NUM_PASSAGES
    ]
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return [
        logprobs[token_id].logprob
        for result in results
        for token_id, logprobs in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]


def mean_logprob_error(quantized: Path, dequantized: Path) -> float:
    """Compares the quantised kernels with the plain ones, on the same rounded weights."""
    actual = prompt_logprobs(LLM(quantized, dtype="float32", kv_cache_size="512MiB"))
    expected = prompt_logprobs(LLM(dequantized, dtype="float32", kv_cache_size="512MiB"))
    return statistics.fmean(abs(a - b) for a, b in zip(actual, expected, strict=True))


def weight_bytes(model: Path, settings: dict[str, Any]) -> int:
    """Sums what is resident in the huge-page mappings, which hold the weights and a KV cache that is still empty."""
    llm = LLM(model, kv_cache_size="64MiB", **settings)
    resident = 0
    total = 0
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if line.startswith("Rss:"):
            resident = int(line.split()[1]) << 10
        elif line.startswith("VmFlags:") and " hg" in line:
            total += resident
    del llm
    return total


def measure(source: Path, folder: Path) -> None:
    torch.set_num_threads(1)
    cases: dict[str, tuple[Path, dict[str, Any]]] = {
        "bfloat16": (source, {}),
        "--kv-cache-dtype fp8": (source, {"kv_cache_dtype": "fp8"}),
        "--quantization int8": (source, {"quantization": "int8"}),
        "--quantization fp8": (source, {"quantization": "fp8"}),
    }
    for name, quantized_format in usual_formats(GROUP_SIZE).items():
        cases[name] = quantize(source, quantized_format, folder / name, dequantized=folder / f"{name}-dequantized"), {}
    cases["gptq --quantization int8"] = folder / "gptq", {"quantization": "int8"}
    engines = {name: LLM(model, kv_cache_size="512MiB", **settings) for name, (model, settings) in cases.items()}
    seconds = median_seconds({name: batch_runner(llm, 1, 128, 128) for name, llm in engines.items()}, NUM_ROUNDS)

    table = Table("", "Perplexity", "Mean logprob error", "File, MB", "In memory, MB", "Tokens/s", box=None)
    for name, (model, settings) in cases.items():
        perplexity = math.exp(-statistics.fmean(prompt_logprobs(engines.pop(name))))
        dequantized = folder / f"{name}-dequantized"
        error = f"{mean_logprob_error(model, dequantized):.1e}" if dequantized.exists() else ""
        file_bytes = (model / "model.safetensors").stat().st_size
        with multiprocessing.get_context("spawn").Pool(1) as process:
            memory_bytes = process.apply(weight_bytes, (model, settings))
        sizes = [f"{size / 1e6:.0f}" for size in (file_bytes, memory_bytes)]
        table.add_row(name, f"{perplexity:.3f}", error, *sizes, f"{128 / seconds[name]:.0f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        measure(Checkpoint.open(ModelSettings()).with_weights().folder, Path(temporary))
