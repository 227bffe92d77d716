"""Finds `--speculative-model`, and refuses one that does not suit the model. It needs no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from common_engine.checkpoint.files import Checkpoint, parse_source
from common_engine.config import EngineSettings, PrecisionSettings
from common_engine.config.model_config import ModelConfig
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.loading.model_config import read_config
from common_engine.loading.stored_weights import match_stored_weights
from common_engine.support.errors import StartupError
from common_engine.worker.memory_plan import Footprint


class DrafterFiles(NamedTuple):
    checkpoint: Checkpoint | None
    config: ModelConfig | None  # if it has KV
    files: list[Path]  # none, for random weights
    footprint: Footprint


def find_drafter(settings: EngineSettings, checkpoint: Checkpoint, model: ModelConfig) -> DrafterFiles:
    if settings.speculative_model is None:
        return DrafterFiles(None, None, [], Footprint())
    source = parse_source(settings.speculative_model, trust_remote_code=settings.trust_remote_code)
    shared: dict[str, Any] = settings.shared_with(PrecisionSettings) | {"dtype": model.dtype}
    precision = PrecisionSettings(**shared)
    config = None
    if settings.speculative == "draft":
        own = Checkpoint.open(source)
        config = read_config(own, precision)
        _check_vocabulary(own, config, checkpoint, model)
        files = []
        if settings.load_format != "dummy":
            files = own.with_weights().weight_files()
            config = match_stored_weights(config, own, precision)
        weight_bytes = config.weight_bytes
    elif model.hosted:
        raise StartupError(f"--speculative {settings.speculative} needs a native family. Use ngram or draft.")
    else:
        own = Checkpoint.of_heads(source)
        files = _head_files(own)
        config = _eagle_config(own, model, precision) if settings.speculative == "eagle" else None
        weight_bytes = sum(path.stat().st_size for path in files)
        if settings.workers > 1:  # it cannot borrow the workers' embedding and output layer
            weight_bytes += 2 * model.head_bytes
    block_bytes = PageLayout.of(config, settings.block_size).block_bytes if config else 0
    return DrafterFiles(own, config, files, Footprint(weight_bytes, block_bytes, has_own_runtime=settings.workers > 1))


def _check_vocabulary(own: Checkpoint, config: ModelConfig, checkpoint: Checkpoint, model: ModelConfig) -> None:
    fault = f"It has {config.vocab_size} tokens, and the model {model.vocab_size}"
    if config.vocab_size == model.vocab_size:
        if not (checkpoint.folder / "tokenizer.json").is_file():  # as in a benchmark of random weights
            return
        ours = Tokenizer(own).name_of
        theirs = Tokenizer(checkpoint).name_of
        if (token := next((token for token in range(model.vocab_size) if ours(token) != theirs(token)), None)) is None:
            return
        fault = f"Its token {token} is {ours(token)!r}, and the model's is {theirs(token)!r}"
    raise StartupError(f"{own.source.model} has another vocabulary. {fault}. Choose a drafter of the model's family.")


def _head_files(own: Checkpoint) -> list[Path]:
    if files := sorted(own.folder.glob("*.safetensors")):
        return files
    raise StartupError(
        f"{own.source.model} has no safetensors, and Baton loads no pickles. See docs/speculation.md to convert it."
    )


def _eagle_config(own: Checkpoint, model: ModelConfig, precision: PrecisionSettings) -> ModelConfig:
    raw = own.json("config.json")
    if "num_attention_heads" not in raw or raw.get("num_hidden_layers") == model.layers > 1:
        raise StartupError(f"{own.source.model} is no EAGLE head. For other kinds, use --speculative medusa or draft.")
    if "draft_vocab_size" in raw or "eagle3" in str(raw.get("architectures")).lower():
        raise StartupError(f"{own.source.model} is an EAGLE-3 head. Choose one for EAGLE or EAGLE-2.")
    as_llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "auto_map": None}
    config = read_config(own, precision, **as_llama, max_position_embeddings=model.max_positions)
    if config.hosted:
        raise StartupError(f"{own.source.model} has layers that are not Llama's. Choose another EAGLE head.")
    if (config.hidden_size, config.vocab_size) != (model.hidden_size, model.vocab_size):
        raise StartupError(
            f"{own.source.model} is for a hidden size of {config.hidden_size} and {config.vocab_size} tokens, and the "
            f"model has {model.hidden_size} and {model.vocab_size}. Choose the head that was trained for it."
        )
    return config
