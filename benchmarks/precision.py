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
from benchmarks.quantize import quantize, usual_formats
from benchmarks.turns import generating, median_seconds
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings

PASSAGES, CHARACTERS, ROUNDS = 16, 2400, 9
# The default model's hidden size is no multiple of 128.
GROUP = 64


def logprobs(llm: LLM) -> list[float]:
    texts = sorted({text[:CHARACTERS] for text in topics.values() if len(text) >= CHARACTERS})[:PASSAGES]
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    pairs = (pair for r in results for pair in zip(r.prompt_token_ids[1:], r.prompt_logprobs[1:], strict=True))
    return [scores[token].logprob for token, scores in pairs]


def weight_bytes(model: Path, settings: dict[str, Any]) -> int:
    """What is resident in the kernels' own mappings, which ask for huge pages. The pool is untouched."""
    llm, resident, total = LLM(model, kv_cache_size="64MiB", **settings), 0, 0
    for line in Path("/proc/self/smaps").read_text().splitlines():
        resident = int(line.split()[1]) << 10 if line.startswith("Rss:") else resident
        total += resident if line.startswith("VmFlags:") and " hg" in line else 0
    del llm
    return total


def measure(source: Path, folder: Path) -> None:
    torch.set_num_threads(1)
    cases: dict[str, tuple[Path, dict[str, Any]]] = {
        "bfloat16": (source, {}),
        "--kv-cache-dtype fp8": (source, {"kv_cache_dtype": "fp8"}),
        "--quantization int8": (source, {"quantization": "int8"}),
    }
    for name, each in usual_formats(GROUP).items():
        cases[name] = quantize(source, each, folder / name, dequantized=folder / f"{name}-dequantized"), {}
    cases["gptq --quantization int8"] = folder / "gptq", {"quantization": "int8"}
    engines = {name: LLM(model, kv_cache_size="512MiB", **settings) for name, (model, settings) in cases.items()}
    seconds = median_seconds({name: generating(llm, 1, 128, 128) for name, llm in engines.items()}, ROUNDS)

    table = Table("", "Perplexity", "Mean logprob error", "File, MB", "In memory, MB", "Tokens/s", box=None)
    for name, (model, settings) in cases.items():
        scores, error = logprobs(engines.pop(name)), ""
        if (plain := folder / f"{name}-dequantized").exists():
            own, wanted = (logprobs(LLM(each, dtype="float32", kv_cache_size="512MiB")) for each in (model, plain))
            error = f"{statistics.fmean(abs(a - b) for a, b in zip(own, wanted, strict=True)):.1e}"
        with multiprocessing.get_context("spawn").Pool(1) as process:
            sizes = (model / "model.safetensors").stat().st_size, process.apply(weight_bytes, (model, settings))
        megabytes, perplexity = (f"{size / 1e6:.0f}" for size in sizes), math.exp(-statistics.fmean(scores))
        table.add_row(name, f"{perplexity:.3f}", error, *megabytes, f"{128 / seconds[name]:.0f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        measure(Checkpoint.open(ModelSettings()).with_weights().folder, Path(temporary))
