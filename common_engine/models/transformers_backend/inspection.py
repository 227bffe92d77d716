"""Finds out, from its config alone, whether a model can run on the Transformers backend."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import ModelConfig, TransformersBackendConfig
from common_engine.models.hf_config import HFConfig
from common_engine.support.digests import digest_of, file_digest
from common_engine.support.errors import StartupError, first_line

SEE_DOCS = "docs/models.md lists what Baton serves."
# These are read as attributes, because a config class may store one under another name or work it out.
_SHAPE_ATTRIBUTES = (
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_hidden_layers",
    "max_position_embeddings",
    "layer_types",
)


class UnsupportedModel(ValueError):
    """Its message completes the sentence "Cannot serve this model: "."""


def inspect_model(checkpoint: Checkpoint, stored: HFConfig) -> ModelConfig:
    """`stored` is the checkpoint's config.json."""
    _check_features(stored)
    _check_class_is_available(checkpoint, stored)
    module = build_meta_module(checkpoint)
    _check_is_attention_decoder(module, stored)
    attributes = {key: getattr(module.config, key, None) for key in _SHAPE_ATTRIBUTES}
    hf_config = HFConfig(module.config.to_dict() | attributes)
    if hf_config.get("multi_query") and not hf_config["num_key_value_heads"]:
        hf_config["num_key_value_heads"] = 1
    num_layers = hf_config.num_layers
    may_have_windows = hf_config.get("use_sliding_window", True) or hf_config["layer_types"]
    layer_types = hf_config.layer_types(num_layers) if may_have_windows else ["full_attention"] * num_layers
    heads = hf_config.heads()
    return ModelConfig(
        architecture=type(module).__name__,
        model_type=stored["model_type"],
        **hf_config.common_fields(),
        max_position_embeddings=_max_position_embeddings(hf_config),
        attention=tuple(dataclasses.replace(heads, window=hf_config.window_of(each)) for each in layer_types),
        config_digest=_config_digest(checkpoint, stored),
        transformers_backend=_count_params(module),
    )


def build_meta_module(checkpoint: Checkpoint) -> Any:
    """Builds transformers' module with no weights. It is not told of quantisation, which Baton's layers handle."""
    trust_remote_code = checkpoint.source.trust_remote_code
    folder = checkpoint.with_code().folder if trust_remote_code else checkpoint.folder
    with errors_as_unsupported("transformers cannot build it"), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if checkpoint.source.hf_overrides:
            values = checkpoint.json("config.json")
            is_same_type = values["model_type"] == config.model_type
            config = type(config).from_dict(values) if is_same_type else transformers.AutoConfig.for_model(**values)
        _check_features(config.to_dict())
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
            raise UnsupportedModel(f"{config.model_type} models are not decoders that write text. {SEE_DOCS}")
        vars(config).pop("quantization_config", None)
        return transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=trust_remote_code, attn_implementation="eager"
        )


def find_linear_layers(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the layers that Baton's can replace, by name. A subclass may compute anything, so it is left out."""
    return {name: layer for name, layer in module.named_modules() if type(layer) in (torch.nn.Linear, Conv1D)}


@contextlib.contextmanager
def errors_as_unsupported(summary: str) -> Iterator[None]:
    """Turns any failure of transformers into a one-line reason, and keeps its own reports off the terminal."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (UnsupportedModel, StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or first_line(error)
        raise UnsupportedModel(f"{summary} ({cause}). {SEE_DOCS}") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def _check_features(config: Mapping[str, Any]) -> None:
    if features := HFConfig(config).features_beyond_the_transformers_backend():
        raise UnsupportedModel(f"it needs {' and '.join(features)}, and has no native model. {SEE_DOCS}")


def _check_class_is_available(checkpoint: Checkpoint, stored: HFConfig) -> None:
    if stored["model_type"] in transformers.CONFIG_MAPPING:
        return
    if not stored.get("auto_map"):
        raise ValueError(f"transformers {transformers.__version__} knows no {stored['model_type']} models. Upgrade it.")
    if not checkpoint.source.trust_remote_code:
        raise ValueError("it brings code of its own. Read that code, and if you trust it, add --trust-remote-code.")


def _check_is_attention_decoder(module: Any, stored: HFConfig) -> None:
    saved_class = (stored.get("architectures") or [type(module).__name__])[0]
    if saved_class != type(module).__name__ and not saved_class.endswith(("ForCausalLM", "LMHeadModel")):
        raise ValueError(f"it is a {saved_class}, and not a decoder that writes text. {SEE_DOCS}")
    if any(isinstance(layer, torch.nn.Conv1d) for layer in module.modules()):
        raise ValueError(f"it needs state-space or other recurrent layers. {SEE_DOCS}")
    if not module._can_set_attn_implementation():
        raise ValueError(
            f"{saved_class} has attention of its own, which does not use transformers' interface. {SEE_DOCS}"
        )


def _max_position_embeddings(hf_config: HFConfig) -> int:
    """Past its original length, LongRoPE changes the angles of every position, and so KV that is already stored."""
    rope = hf_config.get("rope_parameters") or {}
    max_positions = hf_config.get_size("max_position_embeddings", 2048)
    if rope.get("rope_type") != "longrope":
        return max_positions
    return HFConfig(hf_config | rope).get_size("original_max_position_embeddings", max_positions)


def _count_params(module: Any) -> TransformersBackendConfig:
    vocab_ids = {id(layer.weight) for layer in (module.get_input_embeddings(), module.get_output_embeddings())}
    linear_ids = {id(layer.weight) for layer in find_linear_layers(module).values()} - vocab_ids
    sizes = {id(weight): weight.numel() for weight in module.parameters() if id(weight) not in vocab_ids}
    num_linear_params = sum(sizes[weight_id] for weight_id in linear_ids)
    return TransformersBackendConfig(
        num_linear_params=num_linear_params, num_other_params=sum(sizes.values()) - num_linear_params
    )


def _config_digest(checkpoint: Checkpoint, stored: HFConfig) -> str:
    code_files = sorted(checkpoint.folder.glob("*.py")) if checkpoint.source.trust_remote_code else []
    return digest_of([stored, *map(file_digest, code_files)])
