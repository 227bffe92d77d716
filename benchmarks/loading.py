"""Times the start of a model of about 10 GB against a plain read of its files, each from an empty page cache.

    python -m benchmarks.loading FOLDER

The model is written to the folder if it is not there yet. This needs Linux.
"""

import json
import multiprocessing
import os
import resource
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings, ModelSettings
from common_engine.support.digests import NUM_READER_THREADS

HIDDEN_SIZE = 4096
INTERMEDIATE_SIZE = 14336
NUM_LAYERS = 21
VOCAB_SIZE = 49152


def write_model(folder: Path) -> None:
    """Writes Llama-3.1-8B's layers, but fewer of them, with one file for each."""
    import safetensors.torch
    import torch

    shutil.copytree(Checkpoint.open(ModelSettings()).folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    config |= {"hidden_size": HIDDEN_SIZE, "intermediate_size": INTERMEDIATE_SIZE, "num_hidden_layers": NUM_LAYERS}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 32, "num_key_value_heads": 8}))
    layer = {"input_layernorm": [HIDDEN_SIZE], "post_attention_layernorm": [HIDDEN_SIZE]}
    layer |= {f"self_attn.{name}_proj": [HIDDEN_SIZE // (4 if name in "kv" else 1), HIDDEN_SIZE] for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": [INTERMEDIATE_SIZE, HIDDEN_SIZE] for name in ("gate", "up")}
    layer["mlp.down_proj"] = [HIDDEN_SIZE, INTERMEDIATE_SIZE]
    shards = [{f"model.layers.{index}.{name}": shape for name, shape in layer.items()} for index in range(NUM_LAYERS)]
    shards.insert(0, dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCAB_SIZE, HIDDEN_SIZE)))
    shards[0]["model.norm"] = [HIDDEN_SIZE]
    values = (torch.randn(VOCAB_SIZE * HIDDEN_SIZE) / 50).bfloat16()
    weight_map = {}
    for number, shapes in enumerate(shards):
        tensors = {
            f"{name}.weight": values[: torch.Size(shape).numel()].view(shape).clone() for name, shape in shapes.items()
        }
        safetensors.torch.save_file(tensors, folder / f"{number:02}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{number:02}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(files: list[Path]) -> float:
    def read(path: Path) -> None:
        buffer = bytearray(1 << 20)
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    start = time.perf_counter()
    with ThreadPoolExecutor(NUM_READER_THREADS) as pool:
        list(pool.map(read, files))
    return time.perf_counter() - start


def load(folder: Path) -> tuple[float, int]:
    """Returns the seconds that loading takes once the libraries are imported, and the process's peak memory."""
    from common_engine.engine_builder import load_engine
    from common_engine.executor.preflight import Preflight
    from common_engine.worker.worker import Worker  # noqa: F401

    settings = EngineSettings(model=str(folder), kv_cache_size="64MiB")
    checkpoint = Checkpoint.open(settings)
    Preflight.of(settings, checkpoint)
    start = time.perf_counter()
    load_engine(settings, checkpoint, owns_process=True)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def measure(folder: Path) -> None:
    files = sorted(folder.glob("*.safetensors"))
    total_bytes = sum(path.stat().st_size for path in files)
    for path in files:
        path.touch()  # This makes Baton forget the file's digest.
    evict(files)
    seconds_to_read = read_seconds(files)
    print(f"Reading {total_bytes / 1e9:.1f} GB takes {seconds_to_read:.1f} s.")
    for case in ("with its digests to compute", "with its digests known"):
        evict(files)
        with multiprocessing.get_context("spawn").Pool(1) as process:
            seconds, peak_bytes = process.apply(load, (folder,))
        extra = f"{(peak_bytes - total_bytes) / 1e9:.2f} GB beyond the weights"
        print(
            f"Loading {case} takes {seconds:.1f} s, which is {seconds_to_read / seconds:.0%} of that rate, and {extra}."
        )


if __name__ == "__main__":
    model_folder = Path(sys.argv[1])
    if not model_folder.exists():
        write_model(model_folder)
    measure(model_folder)
