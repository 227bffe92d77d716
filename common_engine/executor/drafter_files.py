"""Finds `--speculative-model`, and refuses one that does not suit the target model. It needs no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from common_engine.checkpoint.files import Checkpoint, parse_source
from common_engine.config import EngineSettings, PrecisionSettings
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.loading.model_config import read_config
from common_engine.loading.stored_weights import match_stored_weights
from common_engine.support.errors import StartupError
from common_engine.worker.memory_plan import DrafterMemory


class DrafterFiles(NamedTuple):
    checkpoint: Checkpoint | None
    config: ModelConfig | None  # Only a drafter with a KV cache has one.
    files: list[Path]  # This is empty for random weights.
    memory: DrafterMemory


def find_drafter(settings: EngineSettings, target: Checkpoint, target_config: ModelConfig) -> DrafterFiles:
    if settings.speculative_model is None:
        return DrafterFiles(checkpoint=None, config=None, files=[], memory=DrafterMemory())
    if settings.speculative in ("draft", "eagle") and not any(target_config.attention):
        raise StartupError(
            f"--speculative {settings.speculative} keeps its KV beside the model's attention layers, and "
            f"{target.source.model} has none. Use --speculative ngram."
        )
    source = parse_source(settings.speculative_model, beside=settings)
    precision_values: dict[str, Any] = settings.shared_with(PrecisionSettings) | {"dtype": target_config.dtype}
    precision = PrecisionSettings(**precision_values)
    config = None
    if settings.speculative == "draft":
        checkpoint = Checkpoint.open(source)
        config = read_config(checkpoint, precision)
        _check_vocabulary(checkpoint, config, target, target_config)
        _check_fits_one_group(checkpoint, config, settings.block_size)
        files = []
        if settings.load_format != "dummy":
            files = checkpoint.with_weights().weight_files()
            config = match_stored_weights(config, checkpoint, precision)
        weight_bytes = ModelSize(config).weight_bytes
    elif target_config.transformers_backend:
        raise StartupError(f"--speculative {settings.speculative} needs a native model. Use ngram or draft.")
    else:
        checkpoint = Checkpoint.of_draft_heads(source)
        files = _head_files(checkpoint)
        if settings.speculative == "eagle":
            config = _read_eagle_config(checkpoint, target_config, precision)
        weight_bytes = sum(path.stat().st_size for path in files)
        if settings.world_size > 1:
            # The heads cannot reach the workers' embedding and LM head, so they get copies.
            weight_bytes += 2 * ModelSize(target_config).lm_head_bytes
    bytes_per_token = BlockLayout(config, settings.block_size).bytes_per_token if config else 0
    memory = DrafterMemory(weight_bytes, bytes_per_token, has_own_runtime=settings.world_size > 1)
    return DrafterFiles(checkpoint, config, files, memory)


def _check_fits_one_group(drafter: Checkpoint, config: ModelConfig, block_size: int) -> None:
    """A draft model has one block table, which it shares with the target model's first KV cache group."""
    has_kv_in_every_layer = all(layer and layer.kv_source is None for layer in config.attention)
    if not (has_kv_in_every_layer and BlockLayout(config, block_size).is_uniform):
        raise StartupError(
            f"{drafter.source.model} cannot be a draft model, because its layers keep caches of different shapes. "
            "Choose another, or use --speculative ngram."
        )


def _check_vocabulary(
    drafter: Checkpoint, drafter_config: ModelConfig, target: Checkpoint, target_config: ModelConfig
) -> None:
    def mismatch(detail: str) -> StartupError:
        return StartupError(
            f"{drafter.source.model} has another vocabulary. {detail}. Choose a drafter of the model's family."
        )

    if drafter_config.vocab_size != target_config.vocab_size:
        raise mismatch(f"It has {drafter_config.vocab_size} tokens, and the model {target_config.vocab_size}")
    if not (target.folder / "tokenizer.json").is_file():  # A benchmark with random weights may have no tokeniser.
        return
    drafter_tokenizer = Tokenizer(drafter)
    target_tokenizer = Tokenizer(target)
    for token_id in range(target_config.vocab_size):
        drafter_token = drafter_tokenizer.id_to_token(token_id)
        target_token = target_tokenizer.id_to_token(token_id)
        if drafter_token != target_token:
            raise mismatch(f"Its token {token_id} is {drafter_token!r}, and the model's is {target_token!r}")


def _head_files(checkpoint: Checkpoint) -> list[Path]:
    files = sorted(checkpoint.folder.glob("*.safetensors"))
    if not files:
        raise StartupError(
            f"{checkpoint.source.model} has no safetensors, and Baton loads no pickles. "
            "See docs/speculation.md to convert it."
        )
    return files


def _read_eagle_config(checkpoint: Checkpoint, target_config: ModelConfig, precision: PrecisionSettings) -> ModelConfig:
    name = checkpoint.source.model
    stored = checkpoint.json("config.json")
    is_whole_model = stored.get("num_hidden_layers") == target_config.num_layers > 1
    if "num_attention_heads" not in stored or is_whole_model:
        raise StartupError(f"{name} is no EAGLE head. For other kinds, use --speculative medusa or draft.")
    if "draft_vocab_size" in stored or "eagle3" in str(stored.get("architectures")).lower():
        raise StartupError(f"{name} is an EAGLE-3 head. Choose one for EAGLE or EAGLE-2.")
    config = read_config(
        checkpoint,
        precision,
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        auto_map=None,
        max_position_embeddings=target_config.max_position_embeddings,
    )
    if config.transformers_backend:
        raise StartupError(f"{name} has layers that are not Llama's. Choose another EAGLE head.")
    if config.hidden_size != target_config.hidden_size or config.vocab_size != target_config.vocab_size:
        raise StartupError(
            f"{name} is for a hidden size of {config.hidden_size} and {config.vocab_size} tokens, and the model has "
            f"{target_config.hidden_size} and {target_config.vocab_size}. Choose the head that was trained for it."
        )
    return config
