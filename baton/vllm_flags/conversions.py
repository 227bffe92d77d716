"""Turns the values of vLLM's flags into Baton's settings. Each function raises `Unsupported` for what Baton lacks.

A value is text, as it was typed. So is each setting that is returned, unless it is a list of texts.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from common_engine.protocol.params import MAX_LOGPROBS
from common_engine.support.errors import StartupError, brief

Converted = Mapping[str, str | list[str]]
Convert = Callable[[Any], Converted]

_DECIMAL_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BINARY_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_CHECKPOINT_FORMATS = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16"),
    *("compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4"),
)
_SPECULATIVE_METHODS = {"draft_model": "draft"} | {name: name for name in ("ngram", "mtp", "eagle", "eagle3", "medusa")}
# Baton chooses the length of an n-gram itself, and runs a drafter unsharded and within the target's context.
_SPECULATIVE_HINTS = ("prompt_lookup_max", "prompt_lookup_min", "draft_tensor_parallel_size", "max_model_len")


class Unsupported(Exception):
    """Without a message, the table's note for the flag says what to do."""


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise Unsupported(f"It is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise Unsupported("It must be a JSON object.")
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def read_count(text: str) -> str:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgtKMGT])", text.strip())
    if not match:
        return text
    number, unit = match.groups()
    if unit in _DECIMAL_UNITS:
        return str(round(float(number) * _DECIMAL_UNITS[unit]))
    if "." in number:
        raise Unsupported(f"A capital {unit} takes a whole number. Write {number}{unit.lower()}.")
    return str(int(number) * _BINARY_UNITS[unit])


def max_model_len(text: str) -> Converted:
    # By default, Baton already limits the context to what the KV cache holds.
    return {"max_model_len": "" if text.lower() in ("auto", "-1") else read_count(text)}


def enable_chunked_prefill(text: str) -> Converted:
    if text not in ("true", "false"):
        raise Unsupported("It must be true or false.")
    return {} if text == "true" else {"max_num_batched_tokens": ""}


def max_logprobs(text: str) -> Converted:
    if text not in map(str, range(MAX_LOGPROBS + 1)):
        raise Unsupported
    return {}


def quantization(text: str) -> Converted:
    if text in _CHECKPOINT_FORMATS:
        return {"require_quantized": "true"}
    return {"quantization": "" if text == "None" else text}


def speculative_config(text: str) -> Converted:
    config = {name: value for name, value in json_object(text).items() if value is not None}
    model = config.pop("model", None)
    method = str(config.pop("method", None) or _method_of(model))
    # vLLM has a name for each family's multi-token prediction, such as deepseek_mtp.
    method = "mtp" if method.endswith("_mtp") else method
    if method not in _SPECULATIVE_METHODS:
        raise Unsupported(
            f"The method {brief(method)} is not supported. Choose from {', '.join(_SPECULATIVE_METHODS)}."
        )
    settings = {"speculative": _SPECULATIVE_METHODS[method]}
    revision = config.pop("revision", None)
    if model and method not in ("ngram", "mtp"):
        settings["speculative_model"] = f"{model}@{revision}" if revision else str(model)
    if "num_speculative_tokens" in config:
        settings["num_speculative_tokens"] = as_text(config.pop("num_speculative_tokens"))
    if config.get("moe_backend") in ("auto", "triton"):
        del config["moe_backend"]
    _refuse_keys(config.keys() - _SPECULATIVE_HINTS)
    return settings


def _method_of(model: Any) -> str:
    """vLLM also goes by the name of the model."""
    if model is None:
        raise Unsupported("It needs a method or a model.")
    return next((name for name in ("ngram", "eagle3", "eagle", "medusa") if name in str(model).lower()), "draft_model")


def compilation_config(text: str) -> Converted:
    config = {"mode": text} if text.isdigit() else json_object(text)
    settings: dict[str, str | list[str]] = {}
    if as_text(config.pop("cudagraph_mode", "")).upper() in ("NONE", "0"):
        settings["enforce_eager"] = "true"
    if sizes := config.pop("cudagraph_capture_sizes", None):
        settings |= cudagraph_capture_sizes(list(map(as_text, sizes if isinstance(sizes, list) else [sizes])))
    if largest := config.pop("max_cudagraph_capture_size", None):
        settings["max_cudagraph_capture_size"] = as_text(largest)
    # Baton always runs its own kernels, and has none of vLLM's compiler passes.
    if isinstance(ops := config.get("custom_ops"), list) and all(op == "all" or str(op).startswith("+") for op in ops):
        del config["custom_ops"]
    if isinstance(passes := config.get("pass_config"), dict) and not any(passes.values()):
        del config["pass_config"]
    _refuse_keys(config.keys() - {"mode", "level"})
    return settings


def cudagraph_capture_sizes(sizes: list[str]) -> Converted:
    if not sizes or not all(size.isdecimal() for size in sizes):
        raise Unsupported("It takes whole numbers.")
    return {"max_cudagraph_capture_size": max(sizes, key=int)}


def eplb_config(text: str) -> Converted:
    config = json_object(text)
    names = {"step_interval": "eplb_step_interval", "num_redundant_experts": "num_redundant_experts"}
    _refuse_keys(config.keys() - names.keys())
    return {names[key]: as_text(value) for key, value in config.items()}


def kv_transfer_config(text: str) -> Converted:
    config = json_object(text)
    if config.pop("kv_connector", None) != "NixlConnector" or config.pop("kv_role", "kv_both") != "kv_both":
        raise Unsupported
    _refuse_keys(set(config))
    return {"connector": "nixl"}


def structured_outputs_config(text: str) -> Converted:
    config = json_object(text)
    if config.pop("backend", "auto") not in ("auto", "guidance", "xgrammar", "outlines"):
        raise Unsupported
    parser = config.pop("reasoning_parser", None)
    _refuse_keys(set(config))
    return {"reasoning_parser": str(parser)} if parser else {}


def lora_modules(entries: list[str]) -> Converted:
    return {"lora_modules": [_lora_module(entry) if entry.startswith("{") else entry for entry in entries]}


def _lora_module(text: str) -> str:
    module = json_object(text)
    _refuse_keys(module.keys() - {"name", "path", "base_model_name"})
    return f"{module.get('name', '')}={module.get('path', '')}"


def limit_mm_per_prompt(text: str) -> Converted:
    if re.fullmatch(r"\w+=\d{1,9}(,\w+=\d{1,9})*", text):
        text = json.dumps({kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", text)})
    return {"limit_mm_per_prompt": text}


def json_list(name: str) -> Convert:
    def convert(values: list[str]) -> Converted:
        items: list[str] = []
        for value in values:
            try:
                items += map(as_text, json.loads(value)) if value.startswith("[") else [value]
            except ValueError as error:
                raise Unsupported(f"It is not valid JSON: {error}.") from None
        return {name: items or ""}

    return convert


def parser_name(name: str) -> Convert:
    def convert(text: str) -> Converted:
        # This imports the libraries of chat templates, which `--help` must not wait for.
        from common_engine.frontend.chat.format_detection import check_parser_names

        try:
            check_parser_names(**{"tool_call_parser": None, "reasoning_parser": None, name: text or None})
        except StartupError as error:
            raise Unsupported(str(error).partition(". ")[2]) from None
        return {name: text}

    return convert


def _refuse_keys(keys: set[str]) -> None:
    if keys:
        raise Unsupported(f"Baton has no equivalent of these keys, so remove them: {', '.join(sorted(keys))}.")
