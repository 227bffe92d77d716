"""Builds a worker's part of a model from its config and its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import ModelConfig
from common_engine.layers.context import ModelContext
from common_engine.layers.weights import WeightSource
from common_engine.loading.progress import LoadProgress
from common_engine.loading.weights import DummyWeights, SafetensorsWeights
from common_engine.models.interfaces import Model
from common_engine.models.pooling import PoolingModel
from common_engine.models.registry import load_model_class


def open_weights(
    config: ModelConfig, files: Sequence[Path], device: torch.device, progress: LoadProgress | None = None
) -> WeightSource:
    """With no `files`, the weights are random."""
    if not files:
        return DummyWeights(config, device)
    weights = SafetensorsWeights(
        files, config.quantization, is_native=not config.transformers_backend, moe=config.moe, progress=progress
    )
    weights.check_fits(config)
    return weights


def load_model(ctx: ModelContext, checkpoint: Checkpoint) -> Model:
    if ctx.config.transformers_backend:
        # transformers' models take seconds to import, which a native model should not pay.
        from common_engine.models.transformers_backend.model import TransformersModel

        return TransformersModel(ctx, checkpoint)
    if ctx.config.has_encoder_layers:
        ctx.requires_eager = True
    model = load_model_class(ctx.config.model_type)(ctx)
    if ctx.config.pooler:
        return PoolingModel(ctx, model, lambda dense: SafetensorsWeights([checkpoint.folder / dense.weights_file]))
    return cast(Model, model)
