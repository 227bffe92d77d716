"""Reads what the engine must know of a model's vision tower. It needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import MediaEncoderConfig, ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.frontend.multimodal.families import image_processor_class


def with_vision_tower(config: ModelConfig, checkpoint: Checkpoint, vision: Mapping[str, Any]) -> ModelConfig:
    """`vision` is the tower's config, with transformers' defaults filled in."""
    processor_class = image_processor_class(checkpoint)
    if processor_class is None:
        return config
    processor = processor_class(checkpoint)
    width = vision["hidden_size"]
    num_layers = vision.get("depth") or vision["num_hidden_layers"]
    num_layer_params = num_layers * width * (4 * width + processor.num_mlp_matrices * vision["intermediate_size"])
    num_features = 1 + len(vision.get("deepstack_visual_indexes") or ())
    # A projector takes the patches of one token side by side, and has at most two layers.
    merged_width = math.ceil(processor.patches_per_token * width)
    num_projector_params = num_features * min(merged_width, 4 * width) * (merged_width + config.hidden_size)
    encoder = MediaEncoderConfig(
        modality="image",
        embedding_size=num_features * config.hidden_size,
        num_params=num_layer_params + num_projector_params,
        cost_in_tokens=num_layer_params * processor.patches_per_token / ModelSize(config).num_layer_params(1),
        max_bidirectional_tokens=processor.max_bidirectional_tokens,
        has_mrope=processor.default_mrope_section is not None,
    )
    hf_config = config.hf_config
    if encoder.has_mrope:
        rope = {"mrope_section": processor.default_mrope_section} | hf_config["rope_parameters"]
        hf_config = {**hf_config, "rope_parameters": rope}
    return replace(config, media_encoder=encoder, hf_config=hf_config)
