"""Reads a checkpoint's `ModelConfig`, and refuses one that Baton cannot serve before its weights are downloaded."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.checkpoint.pooling_files import read_pooler_config
from common_engine.config import PrecisionSettings
from common_engine.config.model_config import DTYPE_BYTES, ModelConfig
from common_engine.frontend.model_tasks import ENCODER_DECODER_TYPES
from common_engine.loading.encoder_configs import read_encoder_config
from common_engine.loading.native_config import read_native_config
from common_engine.loading.quantized.config import read_quantization_config
from common_engine.models.hf_config import HFConfig
from common_engine.support.errors import StartupError, first_line
from common_engine.support.no_torch import call_with_torch


def read_config(checkpoint: Checkpoint, precision: PrecisionSettings | None = None, **overrides: Any) -> ModelConfig:
    """Returns all that is known without the weights. `match_stored_weights` adds what they decide.

    `overrides` replace keys of config.json, for a native model.
    """
    precision = precision or PrecisionSettings()
    obstacles: list[str] = []
    with _collect_into(obstacles, "config.json"):
        stored = HFConfig(checkpoint.json("config.json") | overrides)
        config = _read_shape(checkpoint, stored, has_overrides=bool(overrides or checkpoint.source.hf_overrides))
        dtype = config.dtype if precision.dtype == "auto" else precision.dtype
        if dtype not in DTYPE_BYTES:
            raise ValueError(f"its precision is {dtype}. Set --dtype to one of {', '.join(DTYPE_BYTES)}.")
    with _collect_into(obstacles, "quantization_config or hf_quant_config.json"):
        quantization = read_quantization_config(checkpoint)
    if obstacles:
        subject = checkpoint.source.model + (" with these --hf-overrides" if checkpoint.source.hf_overrides else "")
        raise StartupError(f"Cannot serve {subject}: {' Also, '.join(dict.fromkeys(obstacles))}")
    assert config
    if precision.require_quantized and not quantization:
        raise StartupError(
            f"{checkpoint.source.model} is not quantised, as --quantization or --require-quantized says it is. "
            "Name a quantised checkpoint, or use --quantization fp8, int8 or int4."
        )
    if precision.quantization == "fp8" and quantization and "fp8" not in quantization.name:
        raise StartupError(
            f"{checkpoint.source.model} is quantised already, as {quantization.name}. Drop --quantization."
        )
    return dataclasses.replace(config, quantization=quantization).with_precision(dtype, precision)


def _read_shape(checkpoint: Checkpoint, stored: HFConfig, *, has_overrides: bool) -> ModelConfig:
    pooler = read_pooler_config(checkpoint)
    config: ModelConfig | None
    if stored.get("model_type") in ENCODER_DECODER_TYPES or (pooler and pooler.is_bidirectional):
        config = read_encoder_config(checkpoint, stored, has_overrides=has_overrides)
    else:
        stored.check_is_decoder()
        config = read_native_config(checkpoint, stored, has_overrides=has_overrides, is_pooling=pooler is not None)
    if pooler is None:
        return config or call_with_torch(_read_transformers_backend_config, checkpoint)
    if config is None or config.encoder or config.num_residual_streams > 1:
        raise ValueError(
            f"it is a pooling model of the type {stored['model_type']}. Baton pools BERT, RoBERTa, XLM-RoBERTa and "
            "the native decoders of docs/models.md."
        )
    # A pooling checkpoint often has no LM head. Declaring it tied keeps the loader from looking for that weight.
    return dataclasses.replace(config, pooler=pooler, tie_word_embeddings=True)


@contextlib.contextmanager
def _collect_into(obstacles: list[str], source: str) -> Iterator[None]:
    """Notes an error in reading the config and goes on, so that one refusal can name every obstacle."""
    try:
        yield
    except ValueError as error:
        obstacles.append(str(error))
    except (TypeError, AttributeError, LookupError) as error:
        obstacles.append(f"its {source} is malformed ({first_line(error)}). Fix it or fetch it again.")


def _read_transformers_backend_config(checkpoint: Checkpoint) -> ModelConfig:
    from common_engine.models.transformers_backend.inspection import inspect_model  # This imports torch.

    obstacles: list[str] = []
    with _collect_into(obstacles, "config.json"):
        return inspect_model(checkpoint, HFConfig(checkpoint.json("config.json")))
    # The caller may be a process without torch, which could not unpickle the backend's own class of error.
    raise ValueError(obstacles[0])
