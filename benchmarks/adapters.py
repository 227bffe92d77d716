"""What a batch of three LoRA adapters and the base model costs, against the same batch with no adapter."""

import itertools
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from baton import LLM
from benchmarks.interleaved import batch_runner, median_seconds
from common_engine.config import DEFAULT_MODEL

NAMES = ["one", "two", "three"]
# Clients, prompt tokens, output tokens and rounds.
WORKLOADS = [(4, 128, 128, 9), (32, 256, 128, 3)]


def save_adapters(model: str, rank: int, folder: Path) -> list[str]:
    """With random weights, on every projection."""
    for name in NAMES:
        config = peft.LoraConfig(r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(
            folder / name
        )
    return [f"{name}={folder / name}" for name in NAMES]


def measure(model: str, rank: int, workloads: list[tuple[int, int, int, int]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        modules = save_adapters(model, rank, Path(folder))
        plain, adapted = (LLM(model, kv_cache_size="512MiB", lora_modules=own) for own in (None, modules))
    print(f"An adapter of rank {rank} loads in {1e3 * adapted._engine.lora_stats().load_seconds:.0f} ms.")
    for *shape, rounds in workloads:
        mixed = list(itertools.islice(itertools.cycle([*NAMES, None]), shape[0]))
        runs = {"base": batch_runner(plain, *shape), "mixed": batch_runner(adapted, *shape, lora_request=mixed)}
        base, with_adapters = median_seconds(runs, rounds).values()
        print(f"{shape}: {base:.2f} s, and {with_adapters:.2f} s with adapters: {with_adapters / base - 1:+.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure(DEFAULT_MODEL, int(sys.argv[1]) if sys.argv[1:] else 16, WORKLOADS)
