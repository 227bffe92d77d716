"""Finds the native models. A file in this folder is registered by its name and by the class that it defines.

models/qwen3.py defines `Qwen3ForCausalLM`, so it serves the checkpoints whose `model_type` is "qwen3". For a
multimodal checkpoint, that of its `text_config` counts. The files are parsed and not imported, because they need torch,
and the launcher and the simulator read configs without it. The few models that have an encoder are listed by hand.
"""

import ast
import functools
import importlib
from pathlib import Path
from typing import Any, NamedTuple

from common_engine import models

# This has the file and the class for each `model_type`.
_MODELS_WITH_ENCODERS = {
    "bert": ("bert", "BertModel"),
    "roberta": ("bert", "RobertaModel"),
    "xlm-roberta": ("bert", "RobertaModel"),
    "t5": ("t5", "T5ForConditionalGeneration"),
    "whisper": ("whisper", "WhisperForConditionalGeneration"),
}


class NativeModel(NamedTuple):
    class_name: str
    # This is the file's `OPTIONAL_FEATURES`, which may list "partial_rope", "per_layer_heads" and "mtp". A checkpoint
    # that uses one of the first two runs on the Transformers backend unless it is listed.
    optional_features: tuple[str, ...]


@functools.cache
def native_architectures() -> dict[str, NativeModel]:
    """Returns each native model by its `model_type`, which is also how transformers chooses a class."""
    architectures = {}
    for folder in models.__path__:
        for path in Path(folder).glob("*.py"):
            features = ()
            for statement in ast.parse(path.read_bytes()).body:
                if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "OPTIONAL_FEATURES":
                    features = ast.literal_eval(statement.value)
                if isinstance(statement, ast.ClassDef) and statement.name.endswith("ForCausalLM"):
                    architectures[path.stem] = NativeModel(statement.name, features)
    return architectures


def load_model_class(model_type: str) -> Any:
    """Imports a native model's file, and torch with it."""
    if model_type in _MODELS_WITH_ENCODERS:
        file, class_name = _MODELS_WITH_ENCODERS[model_type]
    else:
        file = model_type
        class_name = native_architectures()[model_type].class_name
    return getattr(importlib.import_module(f"{models.__name__}.{file}"), class_name)
