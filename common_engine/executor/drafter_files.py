"""Finds the drafter's files, and refuses one that does not suit the target model. It needs no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from common_engine.checkpoint.files import Checkpoint, parse_source
from common_engine.config import EngineSettings, PrecisionSettings
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.loading.draft_head_configs import (
    mtp_config,
    read_eagle3_aux_layers,
    read_eagle3_config,
    read_eagle_config,
)
from common_engine.loading.model_config import read_config
from common_engine.loading.quantized.config import read_quantization_config
from common_engine.loading.safetensors_header import read_header
from common_engine.loading.stored_weights import match_stored_mtp_weights, match_stored_weights
from common_engine.support.errors import StartupError
from common_engine.worker.memory_plan import DrafterMemory


class DrafterFiles(NamedTuple):
    checkpoint: Checkpoint | None = None  # This is None if the drafter has no files of its own.
    config: ModelConfig | None = None  # Only a drafter with a KV cache has one.
    files: tuple[Path, ...] = ()  # This is empty for random weights too.
    memory: DrafterMemory = DrafterMemory()
    aux_layers: tuple[int, ...] = ()  # the target model's layers whose outputs it takes


def find_drafter(
    settings: EngineSettings, target: Checkpoint, target_config: ModelConfig, target_files: tuple[Path, ...]
) -> DrafterFiles:
    """`target_files` is empty until the target model's weights have been downloaded."""
    if not settings.has_drafter_weights:
        return DrafterFiles()
    if settings.speculative != "medusa" and not any(target_config.attention):
        raise StartupError(
            f"--speculative {settings.speculative} keeps its KV beside the model's attention layers, and "
            f"{target.source.model} has none. Use --speculative ngram."
        )
    if settings.speculative == "draft":
        drafter = _find_draft_model(settings, target, target_config)
    elif settings.speculative == "mtp":
        drafter = _find_mtp_head(target, target_config, target_files)
    else:
        drafter = _find_separate_heads(settings, target_config)
    weight_bytes = drafter.memory.weight_bytes
    if settings.speculative != "draft" and settings.world_size_across_dp > 1:
        # The heads cannot reach the workers' embedding and LM head, so they get copies.
        weight_bytes += 2 * ModelSize(target_config).lm_head_bytes
    bytes_per_token = BlockLayout(drafter.config, settings.block_size).bytes_per_token if drafter.config else 0
    memory = DrafterMemory(weight_bytes, bytes_per_token, has_own_runtime=settings.world_size_across_dp > 1)
    return drafter._replace(memory=memory)


def _find_draft_model(settings: EngineSettings, target: Checkpoint, target_config: ModelConfig) -> DrafterFiles:
    assert settings.speculative_model
    checkpoint = Checkpoint.open(parse_source(settings.speculative_model, beside=settings))
    precision = _precision(settings, target_config)
    if precision.quantization == "fp8" and read_quantization_config(checkpoint):
        precision = replace(precision, quantization=None)  # The flag is for the model, and this drafter needs none.
    config = read_config(checkpoint, precision)
    _check_vocabulary(checkpoint, config, target, target_config)
    _check_fits_one_group(checkpoint, config, settings.block_size)
    files = []
    if settings.load_format != "dummy":
        files = checkpoint.with_weights().weight_files()
        config = match_stored_weights(config, checkpoint, precision)
    return DrafterFiles(checkpoint, config, tuple(files), DrafterMemory(ModelSize(config).weight_bytes))


def _find_mtp_head(target: Checkpoint, target_config: ModelConfig, files: tuple[Path, ...]) -> DrafterFiles:
    config = mtp_config(target, target_config)
    weight_bytes = ModelSize(config).layer_bytes()
    if files:
        config, stored_bytes = match_stored_mtp_weights(config, target)
        weight_bytes = max(weight_bytes, stored_bytes)
    # With hyper-connections, the head takes the last layer's streams and not their sum.
    aux_layers = (target_config.num_layers - 1,) if config.num_residual_streams > 1 else ()
    return DrafterFiles(config=config, files=files, memory=DrafterMemory(weight_bytes), aux_layers=aux_layers)


def _find_separate_heads(settings: EngineSettings, target_config: ModelConfig) -> DrafterFiles:
    assert settings.speculative_model
    if target_config.transformers_backend:
        raise StartupError(f"--speculative {settings.speculative} needs a native model. Use ngram or draft.")
    checkpoint = Checkpoint.of_draft_heads(parse_source(settings.speculative_model, beside=settings))
    files = _head_files(checkpoint)
    memory = DrafterMemory(sum(path.stat().st_size for path in files))
    precision = _precision(settings, target_config)
    if settings.speculative == "eagle":
        return DrafterFiles(checkpoint, read_eagle_config(checkpoint, target_config, precision), files, memory)
    if settings.speculative == "eagle3":
        config = read_eagle3_config(checkpoint, target_config, precision)
        if not any(name.endswith(".hidden_norm.weight") for path in files for name in read_header(path)):
            raise StartupError(f"{checkpoint.source.model} is no EAGLE-3 head. Use --speculative eagle.")
        return DrafterFiles(checkpoint, config, files, memory, read_eagle3_aux_layers(checkpoint, target_config))
    return DrafterFiles(checkpoint, None, files, memory)


def _precision(settings: EngineSettings, target_config: ModelConfig) -> PrecisionSettings:
    values: dict[str, Any] = settings.shared_with(PrecisionSettings) | {"dtype": target_config.dtype}
    return PrecisionSettings(**values)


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


def _head_files(checkpoint: Checkpoint) -> tuple[Path, ...]:
    files = tuple(sorted(checkpoint.folder.glob("*.safetensors")))
    if not files:
        raise StartupError(
            f"{checkpoint.source.model} has no safetensors, and Baton loads no pickles. "
            "See docs/speculation.md to convert it."
        )
    return files
