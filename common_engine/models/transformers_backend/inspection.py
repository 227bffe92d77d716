"""Finds out, from its config alone, whether transformers' own module for a model can run on Baton."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import HostedConfig, ModelConfig
from common_engine.models.config_file import ConfigFile
from common_engine.support.digests import digest_of, file_digest
from common_engine.support.errors import StartupError, first_line

ADVICE = "docs/models.md lists what Baton serves."
_NEEDS = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "an encoder",
    "vision_config": "images",
    "audio_config": "audio",
    "kv_lora_rank": "latent attention",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "num_kv_shared_layers": "layers that share their KV",
}


def describe(checkpoint: Checkpoint, file: ConfigFile) -> ModelConfig:
    _check_needs(file)
    if file["model_type"] not in transformers.CONFIG_MAPPING and not (
        file.get("auto_map") and checkpoint.source.trust_remote_code
    ):
        if file.get("auto_map"):
            raise ValueError("it brings code of its own. Read that code, and if you trust it, add --trust-remote-code.")
        raise ValueError(f"transformers {transformers.__version__} knows no {file['model_type']} models. Upgrade it.")
    module = blank_module(checkpoint)
    config = module.config
    named = (file.get("architectures") or [type(module).__name__])[0]
    if named != type(module).__name__ and not named.endswith(("ForCausalLM", "LMHeadModel")):
        raise ValueError(f"it is a {named}, and not a decoder that writes text. {ADVICE}")
    if any(isinstance(part, torch.nn.Conv1d) for part in module.modules()):
        raise ValueError(f"it needs state-space or other recurrent layers. {ADVICE}")
    if not module._can_set_attn_implementation():
        raise ValueError(f"{named} has attention of its own, which does not use transformers' interface. {ADVICE}")
    # A config may know a size by another name, or work it out.
    sizes = (
        "hidden_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "num_hidden_layers",
        "max_position_embeddings",
    )
    own = ConfigFile(config.to_dict() | {key: getattr(config, key, None) for key in (*sizes, "layer_types")})
    if own.get("multi_query") and not own["num_key_value_heads"]:
        own["num_key_value_heads"] = 1
    return ModelConfig(
        architecture=type(module).__name__,
        **own.shape(),
        max_positions=_max_positions(own),
        windows=own.windows() if own.get("use_sliding_window", True) or own["layer_types"] else (0,) * own.layers,
        dtype=own.dtype,
        hosted=_sizes(module, _digest(checkpoint, file)),
    )


def blank_module(checkpoint: Checkpoint) -> Any:
    """With no weights, and with no word of quantisation, which Baton's own layers see to."""
    trusts = checkpoint.source.trust_remote_code
    folder = checkpoint.with_code().folder if trusts else checkpoint.folder
    with refusing("transformers cannot build it"), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts)
        _check_needs(config.to_dict())
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
            raise Unfit(f"{config.model_type} models are not decoders that write text. {ADVICE}")
        vars(config).pop("quantization_config", None)
        return transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=trusts, attn_implementation="eager"
        )


def linear_layers(module: torch.nn.Module) -> dict[str, Any]:
    """A subclass may compute anything, so it is left as it is."""
    return {name: part for name, part in module.named_modules() if type(part) in (torch.nn.Linear, Conv1D)}


class Unfit(ValueError):
    """A reason in Baton's own words."""


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns any failure of transformers into a one-line reason, and keeps its own reports off the terminal."""
    logs = transformers.logging
    verbosity = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    except (Unfit, StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unfit(f"{what} ({' '.join(str(error).split())[:300] or first_line(error)}). {ADVICE}") from None
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


def _check_needs(config: Mapping[str, Any]) -> None:
    for key, need in _NEEDS.items():
        if config.get(key):
            raise Unfit(f"it needs {need}. {ADVICE}")


def _max_positions(config: ConfigFile) -> int:
    """Past its first length, LongRoPE changes every position's angles, and so KV that is stored already."""
    rope = config.get("rope_parameters") or {}
    longest = config.size("max_position_embeddings", 2048)
    if rope.get("rope_type") != "longrope":
        return longest
    return ConfigFile(config | rope).size("original_max_position_embeddings", longest)


def _sizes(module: Any, digest: str) -> HostedConfig:
    ends = {id(part.weight) for part in (module.get_input_embeddings(), module.get_output_embeddings())}
    linear = {id(layer.weight) for layer in linear_layers(module).values()} - ends
    sizes = {id(weight): weight.numel() for weight in module.parameters() if id(weight) not in ends}
    in_linear = sum(sizes[key] for key in linear)
    return HostedConfig(digest=digest, linear_weights=in_linear, other_weights=sum(sizes.values()) - in_linear)


def _digest(checkpoint: Checkpoint, file: ConfigFile) -> str:
    code = sorted(checkpoint.folder.glob("*.py")) if checkpoint.source.trust_remote_code else []
    return digest_of([file, *map(file_digest, code)])
