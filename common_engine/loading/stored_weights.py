"""Applies transformers' rules for what the weights decide, such as a tied head or the dtype. It needs no torch."""

import dataclasses
import logging
import re

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import PrecisionSettings
from common_engine.config.model_config import EMBEDDING_NAME, LM_HEAD_NAME, ModelConfig
from common_engine.loading.safetensors_header import StoredTensor, read_header
from common_engine.loading.weight_names import KV_SCALE, native_name
from common_engine.support.errors import StartupError

log = logging.getLogger("baton.engine")

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_COMPARED_BYTES = 1 << 20
_STACKED_EXPERT_WEIGHTS = re.compile(r"(model\.layers|mtp)\..*\.experts\.(?P<projection>gate_up|down)_proj(_blocks)?")


def match_stored_weights(config: ModelConfig, checkpoint: Checkpoint, precision: PrecisionSettings) -> ModelConfig:
    """Returns the config as transformers would load it, given the checkpoint's weights files."""
    tensors = _read_headers(checkpoint)
    file = checkpoint.text_config()
    if precision.dtype == "auto" and not (file.get("dtype") or file.get("torch_dtype")):
        # The first floats of a quantised checkpoint may be scales, which are wider than its plain weights.
        names = [f"{EMBEDDING_NAME}.weight", *tensors] if config.quantization else tensors
        stored_dtypes = (tensors[name].dtype for name in names if name in tensors)
        dtype = next((_DTYPES[each] for each in stored_dtypes if each in _DTYPES), config.dtype)
        config = config.with_precision(dtype, precision)
    config = dataclasses.replace(config, has_kv_scales=any(map(KV_SCALE.fullmatch, tensors)))
    own_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_mtp_prefixes(config))}
    return _match_tied_head(_match_experts(config, own_tensors), tensors, checkpoint.source.model)


def match_stored_mtp_weights(config: ModelConfig, checkpoint: Checkpoint) -> tuple[ModelConfig, int]:
    """Returns the config of the layer for multi-token prediction, and its bytes. It may be stored unlike the model."""
    tensors = {name: each for name, each in _read_headers(checkpoint).items() if name.startswith(_mtp_prefixes(config))}
    if not tensors:
        raise StartupError(
            f"The weights of {checkpoint.source.model} have no layer for multi-token prediction. "
            "Use another --speculative method, or a checkpoint that has kept that layer."
        )
    # DeepSeek stores copies of the embedding and the LM head with it, which are not loaded.
    own_sizes = (each.size for name, each in tensors.items() if not re.search(r"\.(embed_tokens|head)\.", name))
    return _match_experts(config, tensors), sum(own_sizes)


def _mtp_prefixes(config: ModelConfig) -> tuple[str, ...]:
    return "mtp.", f"model.layers.{config.hf_config.get('num_hidden_layers')}."


def _match_experts(config: ModelConfig, tensors: dict[str, StoredTensor]) -> ModelConfig:
    matches = filter(None, map(_STACKED_EXPERT_WEIGHTS.fullmatch, tensors))
    stacked = {match["projection"]: tensors[match[0]] for match in matches}
    if config.moe is None:
        return config
    output_sizes = {"down": config.moe.latent_size or config.hidden_size, "gate_up": 2 * config.moe.intermediate_size}
    # Either tensor may be square, and then only the other shows which way round they are.
    is_transposed = any(tensor.shape[1:2] != [output_sizes[name]] for name, tensor in stacked.items())
    return dataclasses.replace(
        config, moe=dataclasses.replace(config.moe, is_stacked="down" in stacked, is_transposed=is_transposed)
    )


def _match_tied_head(config: ModelConfig, tensors: dict[str, StoredTensor], model: str) -> ModelConfig:
    has_head = any(name.startswith((f"{LM_HEAD_NAME}.weight", f"{LM_HEAD_NAME}.qweight")) for name in tensors)
    if not (config.tie_word_embeddings and has_head) or config.pooler:
        return config
    embedding = tensors.get(f"{EMBEDDING_NAME}.weight")
    head = tensors.get(f"{LM_HEAD_NAME}.weight")
    if embedding is None:
        return dataclasses.replace(config, embedding_name=LM_HEAD_NAME)
    if head is not None and _are_equal(embedding, head):
        return config
    log.warning(f"{model} sets tie_word_embeddings, but stores a head of its own, which is used.")
    return dataclasses.replace(config, tie_word_embeddings=False)


def _read_headers(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    headers = map(read_header, checkpoint.weight_files())
    return {native_name(name): tensor for header in headers for name, tensor in header.items()}


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.dtype, first.size) != (second.dtype, second.size):
        return False
    with first.path.open("rb") as first_file, second.path.open("rb") as second_file:
        first_file.seek(first.start)
        second_file.seek(second.start)
        sizes = (min(_COMPARED_BYTES, first.size - done) for done in range(0, first.size, _COMPARED_BYTES))
        return all(first_file.read(size) == second_file.read(size) for size in sizes)
