"""Which model is served, in which precision, and with which chat template."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from common_engine.config.fields import Settings, setting
from common_engine.support.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Quantised weights share a scale within a group of input channels, whose size is a multiple of this.
QUANT_GROUP_MULTIPLE = 16
LoadQuantization = Literal["int8", "int4", "fp8"]
# `--quantization` gives one scale to each group of this many input channels.
LOAD_QUANT_GROUP_SIZES: dict[LoadQuantization, int] = {"int8": 128, "int4": 32, "fp8": 128}
# A node passes these settings to the routers that discover its model, which need them to prepare its requests.
CARD_SETTINGS = (
    *("model", "served_model_name", "model_version"),
    *("hf_overrides", "trust_remote_code", "language_model_only", "mm_processor_kwargs", "runner"),
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
    *("generation_config", "override_generation_config"),
)
VERSION_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    model: str = setting(DEFAULT_MODEL, "A Hugging Face model name, or a local folder of safetensors files.")
    revision: str | None = setting(None, "The branch, tag or commit of a Hugging Face model.")
    download_dir: str | None = setting(None, "The folder for downloaded models, in place of the Hugging Face cache.")
    hf_overrides: str | None = setting(None, "A JSON object whose keys replace those of the model's config.json.")
    trust_remote_code: bool = setting(False, "Download and run the Python code that comes with the model.")
    language_model_only: bool = setting(False, "Serve only the text of a multimodal model, without its encoders.")
    mm_processor_kwargs: str | None = setting(
        None, 'A JSON object with options of the image processor, such as {"max_pixels": 1000000}.'
    )
    runner: Literal["auto", "generate", "pooling"] = setting(
        "auto", "Whether the model generates text, or pools it into embeddings or scores. auto goes by its files."
    )
    load_format: Literal["auto", "dummy"] = setting(
        "auto", "auto loads the checkpoint's weights. dummy uses random weights, for benchmarks."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.config_overrides()
        self.processor_overrides()

    @property
    def cache_dir(self) -> Path | None:
        return Path(self.download_dir).expanduser() if self.download_dir else None

    def config_overrides(self) -> dict[str, Any]:
        return _json_object(self.hf_overrides, "--hf-overrides", example='{"max_position_embeddings": 8192}')

    def processor_overrides(self) -> dict[str, Any]:
        return _json_object(self.mm_processor_kwargs, "--mm-processor-kwargs", example='{"max_pixels": 1000000}')


@dataclass(frozen=True, kw_only=True)
class ServedNameSettings(ModelSettings):
    served_model_name: list[str] | None = setting(
        None, "The model's name in the API, instead of MODEL. Repeat the flag for several."
    )
    model_version: str | None = setting(None, "A label for these weights, where one name has several versions.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_version is not None and not re.fullmatch(VERSION_PATTERN, self.model_version):
            raise StartupError("--model-version must be at most 63 letters, digits, dots, dashes and underscores.")

    @property
    def served_names(self) -> list[str]:
        return self.served_model_name or [self.model]


def _json_object(text: str | None, flag: str, example: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise StartupError(f"{flag} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise StartupError(f"{flag} must be a JSON object, such as {example}.")
    return value


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings(Settings):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto", "The data type of the weights and the KV cache. auto uses the checkpoint's."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = setting("auto", "The data type of the KV cache. auto follows --dtype.")
    quantization: LoadQuantization | None = setting(
        None, "Quantise the weights while they load. A checkpoint that is already quantised needs no flag."
    )
    require_quantized: bool = setting(False, "Exit unless the checkpoint is quantised already.")


@dataclass(frozen=True, kw_only=True)
class ChatTemplateSettings(Settings):
    chat_template: str | None = setting(
        None, "A Jinja chat template, or the path of one, to use instead of the model's own."
    )
    default_chat_template_kwargs: str | None = setting(
        None, "A JSON object with variables for the chat template. A request's chat_template_kwargs override them."
    )
    tool_call_parser: str | None = setting(
        None,
        "The format of tool calls, by vLLM's name for its parser. By default it is learned from the chat template.",
    )
    reasoning_parser: str | None = setting(
        None, "The format of reasoning, by vLLM's name for its parser. By default it is learned from the chat template."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.template_variables()

    def template_variables(self) -> dict[str, Any]:
        example = '{"enable_thinking": false}'
        return _json_object(self.default_chat_template_kwargs, "--default-chat-template-kwargs", example)


@dataclass(frozen=True, kw_only=True)
class GenerationConfigSettings(Settings):
    generation_config: str = setting(
        "auto",
        "Where the default sampling parameters come from: the model (auto), nowhere (vllm), "
        "or a folder with a generation_config.json.",
    )
    override_generation_config: str | None = setting(
        None, "A JSON object that overrides those defaults. Its max_new_tokens also caps every request."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.generation_overrides()

    def generation_overrides(self) -> dict[str, Any]:
        return _json_object(self.override_generation_config, "--override-generation-config", '{"temperature": 0.6}')
