"""Says which checkpoints take images or audio. It needs neither Pillow nor transformers until one does."""

import pkgutil
from typing import TYPE_CHECKING

from common_engine.checkpoint.files import Checkpoint
from common_engine.support.extras import require_extra

if TYPE_CHECKING:
    from common_engine.frontend.multimodal.image_processors import ImageProcessor

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# This has the processor for each `model_type`, as its file and its class.
_PROCESSORS = {
    "idefics3": "image_processors:Idefics3Processor",
    "smolvlm": "image_processors:SmolVLMProcessor",
    "qwen3_vl": "image_processors:Qwen3VLProcessor",
    "qwen3_vl_moe": "image_processors:Qwen3VLProcessor",
    "qwen3_5": "image_processors:Qwen3_5Processor",
    "qwen3_5_moe": "image_processors:Qwen3_5Processor",
    "gemma3": "image_processors:Gemma3Processor",
    "gemma4": "image_processors:Gemma4Processor",
    "llama4": "pillow_processors:Llama4Processor",
    "kimi_k25": "pillow_processors:KimiK25Processor",
}


def takes_media(checkpoint: Checkpoint) -> bool:
    return checkpoint.json("config.json").get("model_type") == "whisper" or bool(image_processor_class(checkpoint))


def image_processor_class(checkpoint: Checkpoint) -> "type[ImageProcessor] | None":
    """Returns None if only the checkpoint's text is served."""
    name = _PROCESSORS.get(checkpoint.json("config.json").get("model_type", ""))
    has_processor_file = any((checkpoint.folder / file).is_file() for file in PROCESSOR_FILES)
    if name is None or not has_processor_file or checkpoint.source.language_model_only:
        return None
    require_extra("vision", f"Without --language-model-only, {checkpoint.source.model}")
    processor_class: type[ImageProcessor] = pkgutil.resolve_name(f"{__package__}.{name}")
    return processor_class
