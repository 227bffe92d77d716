"""Decides whether a checkpoint is a pooling model, and reads how it pools from its sentence-transformers files."""

import json
import typing
from dataclasses import replace
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.pooler import DenseConfig, PoolerConfig, PoolingMode
from common_engine.support.digests import file_digest
from common_engine.support.errors import StartupError, first_line

ENCODER_ONLY_TYPES = ("bert", "roberta", "xlm-roberta")
# sentence-transformers used to store a flag for each mode.
_MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
# A tokeniser with no limit of its own stores a far larger number than this.
_MAX_PLAUSIBLE_LENGTH = 1 << 24


def read_pooler_config(checkpoint: Checkpoint) -> PoolerConfig | None:
    """Returns None for a model that generates text."""
    try:
        return _read_pooler_config(checkpoint)
    except (ValueError, TypeError, AttributeError, LookupError, OSError) as error:
        raise StartupError(
            f"The sentence-transformers files in {checkpoint.folder} are malformed ({first_line(error)}). "
            "Fix them or fetch them again."
        ) from None


def _read_pooler_config(checkpoint: Checkpoint) -> PoolerConfig | None:
    config = checkpoint.json("config.json")
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    is_encoder = config.get("model_type") in ENCODER_ONLY_TYPES and not config.get("is_decoder")
    if checkpoint.source.runner == "generate":
        if is_encoder:
            raise StartupError(f"{checkpoint.source.model} is an encoder, and cannot generate. Drop --runner.")
        return None
    if architecture.endswith("ForSequenceClassification"):
        return _with_classifier(_input_options(checkpoint, is_encoder), checkpoint)
    modules = _read_modules(checkpoint)
    if any(kind == "Pooling" for kind, _ in modules):
        return _with_modules(_input_options(checkpoint, is_encoder), checkpoint, modules)
    if is_encoder or checkpoint.source.runner == "pooling":
        mode: PoolingMode = "mean" if is_encoder else "lasttoken"
        return replace(_input_options(checkpoint, is_encoder), mode=mode, normalizes=True)
    return None


def _read_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Returns the class and the folder of each of the modules, in the order in which they run."""
    path = checkpoint.folder / "modules.json"
    try:
        modules = json.loads(path.read_bytes()) if path.is_file() else []
        return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"modules.json is not a list of types and paths: {first_line(error)}") from None


def _input_options(checkpoint: Checkpoint, is_encoder: bool) -> PoolerConfig:
    transformer = checkpoint.json("sentence_bert_config.json")
    options = checkpoint.json("config_sentence_transformers.json")
    length = transformer.get("max_seq_length") or checkpoint.json("tokenizer_config.json").get("model_max_length")
    if length is not None and not (isinstance(length, int | float) and length > 0):
        raise ValueError(
            f"max_seq_length, or the tokeniser's model_max_length, is {length!r} and not a positive number"
        )
    prompts = {name: text or "" for name, text in (options.get("prompts") or {}).items()}
    default_prompt_name = options.get("default_prompt_name")
    if default_prompt_name is not None and default_prompt_name not in prompts:
        raise ValueError(f"the default prompt {default_prompt_name!r} is not among the prompts")
    return PoolerConfig(
        mode="cls" if is_encoder else "lasttoken",
        is_bidirectional=is_encoder,
        max_seq_length=int(length) if length and length < _MAX_PLAUSIBLE_LENGTH else None,
        lowercases=bool(transformer.get("do_lower_case")),
        prompts=tuple(prompts.items()),
        default_prompt_name=default_prompt_name,
    )


def _with_classifier(pooler: PoolerConfig, checkpoint: Checkpoint) -> PoolerConfig:
    config = checkpoint.json("config.json")
    names = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    labels = tuple(str(names[str(index)]) for index in range(len(names)))
    # A cross-encoder with one label may name its activation, in a place that depends on the release that saved it.
    named = (
        checkpoint.json("config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if len(labels) == 1 and named:
        if not named.endswith((".Identity", ".Sigmoid")):
            raise _unsupported(checkpoint, f"the activation {named}")
        return replace(pooler, labels=labels, activation="identity" if named.endswith(".Identity") else "sigmoid")
    if config.get("problem_type") == "regression":
        return replace(pooler, labels=labels, activation="identity")
    are_independent = len(labels) == 1 or config.get("problem_type") == "multi_label_classification"
    return replace(pooler, labels=labels, activation="sigmoid" if are_independent else "softmax")


def _with_modules(pooler: PoolerConfig, checkpoint: Checkpoint, modules: list[tuple[str, str]]) -> PoolerConfig:
    kinds = [kind for kind, _ in modules]
    dense_folders = [folder for kind, folder in modules if kind == "Dense"]
    usual_kinds = ["Transformer", "Pooling", *["Dense"] * len(dense_folders)]
    if kinds not in (usual_kinds, [*usual_kinds, "Normalize"]):
        raise _unsupported(checkpoint, f"the modules {', '.join(kinds)}")
    options = _read_module_config(checkpoint, modules[1][1])
    modes = options.get("pooling_mode") or [mode for flag, mode in _MODES_BY_FLAG.items() if options.get(flag)]
    mode: Any = modes if isinstance(modes, str) else " and ".join(modes) or "mean"
    include_prompt = options.get("include_prompt", True)
    if mode not in typing.get_args(PoolingMode):
        raise _unsupported(checkpoint, f"the pooling mode {mode}")
    if mode == "weightedmean" and not include_prompt:
        raise _unsupported(checkpoint, "a weighted mean without its prompt")
    return replace(
        pooler,
        mode=mode,
        dense_layers=tuple(_read_dense(checkpoint, folder) for folder in dense_folders),
        normalizes="Normalize" in kinds,
        include_prompt=include_prompt,
    )


def _read_module_config(checkpoint: Checkpoint, folder: str) -> dict[str, Any]:
    name = checkpoint.checked_name(f"{folder}/config.json", "modules.json")
    checkpoint.file(name)
    return checkpoint.json(name)


def _read_dense(checkpoint: Checkpoint, folder: str) -> DenseConfig:
    options = _read_module_config(checkpoint, folder)
    activation = options["activation_function"].rpartition(".")[2]
    if activation not in ("Identity", "Tanh") or options.get("use_residual"):
        raise _unsupported(
            checkpoint, f"a dense layer with {'a residual' if options.get('use_residual') else activation}"
        )
    weights_file = f"{folder}/model.safetensors"
    return DenseConfig(
        weights_file=weights_file,
        weights_digest=file_digest(checkpoint.safetensors(weights_file)),
        input_size=options["in_features"],
        output_size=options["out_features"],
        has_bias=options.get("bias", True),
        has_tanh=activation == "Tanh",
    )


def _unsupported(checkpoint: Checkpoint, what: str) -> StartupError:
    return StartupError(
        f"Cannot serve {checkpoint.source.model}: it has {what}. docs/embeddings.md lists the pooling that Baton has."
    )
