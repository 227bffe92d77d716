"""How near the CPU kernels get to the roofline, for each kind of layer, with random weights in bfloat16.

    python -m benchmarks.architectures [latent] [delta-net] [mamba-2] [experts]

The models have the head and state sizes of published ones, and are otherwise scaled down to under a billion parameters.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from baton.bench.limits import Roofline
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_size import ModelSize
from common_engine.engine import Engine
from common_engine.engine_builder import load_engine
from common_engine.kernels.interface import Ceilings
from common_engine.kernels.selection import select_kernels
from common_engine.loading.model_config import read_config
from common_engine.scheduler.output import Chunk
from common_engine.support.resources import usable_cores

CONTEXT = 256
PROMPT_TOKENS = 512
NUM_ROUNDS = 5
COMMON = {"vocab_size": 32000, "hidden_size": 1536, "intermediate_size": 4096, "dtype": "bfloat16"}
MODELS: dict[str, dict[str, Any]] = {
    "latent": {"model_type": "deepseek_v3", "num_hidden_layers": 20, "first_k_dense_replace": 20}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 768},
    "delta-net": {"model_type": "qwen3_5_text", "num_hidden_layers": 20, "num_attention_heads": 8}
    | {"num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "mamba-2": {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M-M*-" * 6, "intermediate_size": 6144}
    | {"num_attention_heads": 12, "num_key_value_heads": 2, "mamba_num_heads": 32, "n_groups": 4},
    "experts": {"model_type": "gpt_oss", "num_hidden_layers": 8, "num_local_experts": 32, "intermediate_size": 640}
    | {"num_attention_heads": 24, "num_key_value_heads": 4},
}


def with_random_tokens(chunks: list[Chunk], vocab_size: int) -> list[Chunk]:
    """Equal tokens would all choose the same experts."""
    for chunk in chunks:
        chunk.token_ids = [random.randrange(vocab_size) for _ in chunk.token_ids]
    return chunks


def steps_to_time(engine: Engine) -> dict[str, list[Chunk]]:
    dummy_steps = engine.dummy_steps
    steps = {
        "batch 1": dummy_steps.decode(1, CONTEXT),
        "batch 32": dummy_steps.decode(32, CONTEXT),
        "prefill": dummy_steps.prefill(0, PROMPT_TOKENS),
    }
    for chunks in steps.values():
        dummy_steps.write_blocks(chunks)
    return {name: with_random_tokens(chunks, engine.limits.vocab_size) for name, chunks in steps.items()}


def measure(name: str, folder: Path) -> str:
    (folder / "config.json").write_text(json.dumps(COMMON | MODELS[name]))
    settings = EngineSettings(model=str(folder), load_format="dummy", device="cpu", kv_cache_size="4GiB")
    checkpoint = Checkpoint.open(settings)
    config = read_config(checkpoint, settings)
    engine = load_engine(settings, checkpoint, owns_process=True)
    kernels = select_kernels(engine.kernels, config.dtype, usable_cores())
    steps = steps_to_time(engine)
    times: dict[str, list[float]] = {step: [] for step in steps}
    samples = []
    for _ in range(NUM_ROUNDS):
        samples.append(kernels.ceilings(integer_bits=0))
        for step, chunks in steps.items():
            times[step] += [engine.dummy_steps.seconds_per_step(chunks) for _ in range(2)]
    # Other work on the machine can only slow a step and lower a ceiling, so the best sample of each counts.
    roofline = Roofline(config, Ceilings(*map(max, zip(*samples, strict=True))))
    limits = [roofline.step(1, CONTEXT), roofline.step(32, CONTEXT), roofline.prompt(PROMPT_TOKENS)]
    cells = [
        f"{step}: {1e3 * min(times[step]):.0f} ms, {limit / min(times[step]):.0%}"
        for step, limit in zip(steps, limits, strict=True)
    ]
    return f"{name} ({ModelSize(config).weight_bytes / 2e9:.2f} B, {engine.kernels}) | {' | '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    names = parser.parse_args().models or MODELS
    if unknown := set(names) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(name, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
