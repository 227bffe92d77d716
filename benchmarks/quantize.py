"""Rounds a model to the nearest value in a quantised format, and has that format's own library pack it.

There is no calibration, so a published GPTQ or AWQ model loses less. `make build/packers` installs the libraries.
"""

import functools
import importlib
import json
import logging
import re
import shutil
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch.nn import functional

Tensors = dict[str, torch.Tensor]
_PACKERS = Path(__file__).parents[1] / "build" / "packers"
_STACKED_SUFFIXES = {"weight": "", "weight_scale_inv": "_scale_inv"}


class Format(NamedTuple):
    config: dict[str, Any]
    # This returns the tensors to store for a weight, and the rounded weight that they stand for.
    pack: Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]]


def gptq(group: int, *, symmetric: bool = True, reordered: bool = False) -> Format:
    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        outputs, inputs = weight.shape
        order = torch.arange(inputs)
        if reordered:
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        groups = order // (inputs if group == -1 else group)
        rounded, scales, zeros = _to_four_bits(weight, groups, symmetric)
        layer = _library("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(4, group, inputs, outputs, False)
        layer.pack(_linear(rounded), scales, zeros, groups.int())
        return layer.state_dict() | {"scales": layer.scales.half()}, rounded

    return Format(
        {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric, "desc_act": reordered}, pack
    )


def awq(group: int) -> Format:
    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        rounded, scales, zeros = _to_four_bits(weight, torch.arange(weight.shape[1]) // group, symmetric=False)
        layer_class = _library("awq.modules.linear.gemm").WQLinear_GEMM
        return layer_class.from_linear(_linear(rounded), 4, group, scales=scales.T, zeros=zeros.T).state_dict(), rounded

    return Format({"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}, pack)


def compressed(layout: str, **arguments: Any) -> Format:
    """`arguments` are those of compressed-tensors' QuantizationArgs."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    args = quantization.QuantizationArgs(**arguments)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args, format=layout)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        tile = args.block_structure or (
            len(weight) if args.strategy == "tensor" else 1,
            args.group_size or weight.shape[1],
        )
        minima = -torch.max_pool2d(-weight[None], tile, ceil_mode=True)[0]
        maxima = torch.max_pool2d(weight[None], tile, ceil_mode=True)[0]
        scale, zero = calculate_qparams(minima, maxima, args)
        if args.strategy == "tensor":
            scale = scale[0]
            zero = zero[0]
        # A scale is stored in the model's 16 bits.
        given = {"weight": weight, "weight_scale": scale.bfloat16().float(), "weight_zero_point": zero}
        stored = compressor.compress(given, scheme)
        return stored | {"weight_scale": scale.bfloat16()}, compressor.decompress(stored, scheme)["weight"]

    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed", ignore=["lm_head"]
    )
    return Format(config.model_dump(mode="json"), pack)


def compressed_float4(name: str) -> Format:
    """`name` is "nvfp4" or "mxfp4"."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layout = f"{name}-pack-quantized"
    scheme = quantization.preset_name_to_scheme(f"{name.upper()}A16", ["Linear"])
    args = scheme.weights

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        groups = weight.unflatten(1, (-1, args.group_size))
        global_scale = generate_gparam(weight.min(), weight.max()) if name == "nvfp4" else None
        scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), args, global_scale)
        given = {"weight": weight, "weight_scale": scale}
        if global_scale is not None:
            given["weight_global_scale"] = global_scale
        stored = BaseCompressor.get_value_from_registry(layout).compress(given, scheme)
        # Its `decompress` would round the result to bfloat16.
        values = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, dtype=torch.float32)
        return stored, quantization.dequantize(values, scale.float(), args=args, global_scale=global_scale)

    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed", ignore=["lm_head"]
    )
    return Format(config.model_dump(mode="json"), pack)


def fp8(block: int | None, scale_format: str = "float") -> Format:
    """This is `quant_method: fp8`, packed by transformers. With no `block`, a tensor has one scale."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(block, block) if block else None, scale_fmt=scale_format)
    quantizer = types.SimpleNamespace(quantization_config=config)

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        outputs, inputs = weight.shape
        # transformers takes only whole blocks, but DeepSeek's checkpoints also have short ones at the edges.
        padded = functional.pad(weight, (0, -inputs % (block or 1), 0, -outputs % (block or 1)))
        values, scales = Fp8Quantize(quantizer).convert({"layer.weight": padded}).values()
        rounded = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
        return {"weight": values[:outputs, :inputs], "weight_scale_inv": scales}, rounded[:outputs, :inputs]

    return Format(config.to_dict(), pack)


def deepseek_fp4() -> Format:
    """This is the layout of DeepSeek-V4's experts. ModelOpt packs them, and transformers unpacks them."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        packed, exponents = _modelopt_tensor("MXFP4").quantize(weight, 32)
        values = packed._quantized_data.view(torch.int8)
        scales = exponents.view(len(weight), -1).view(torch.float8_e8m0fnu)
        return {"weight": values, "scale": scales}, Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)

    return Format({"quant_method": "fp8", "expert_dtype": "fp4"}, pack)


def mxfp4() -> Format:
    """This is the layout of gpt-oss's experts. ModelOpt packs them, and transformers unpacks them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        packed, exponents = _modelopt_tensor("MXFP4").quantize(weight.contiguous(), 32)
        blocks = packed._quantized_data.view(len(weight), -1, 16)
        scales = exponents.view(len(weight), -1)
        rounded = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
        return {"blocks": blocks, "scales": scales}, rounded

    return Format({"quant_method": "mxfp4"}, pack)


def modelopt(algorithm: str) -> Format:
    """`algorithm` is one of ModelOpt's names for FP8, or "NVFP4"."""

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        if algorithm == "NVFP4":
            packed, scale, global_scale = _modelopt_tensor("NVFP4").quantize(weight.contiguous(), 16)
            rounded = packed.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16})
            return {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": global_scale}, rounded
        if algorithm == "FP8_PB_WO":
            block_sizes = {-1: 128, -2: 128}
            packed, scale = _modelopt_tensor("FP8").quantize(weight, block_sizes=block_sizes)
            stored = {"weight": packed._quantized_data, "weight_scale": scale[:, None, :, None]}
            return stored, packed.dequantize(scale=scale, block_sizes=block_sizes)
        packed, scale = _modelopt_tensor("FP8").quantize(weight, axis=None if algorithm == "FP8" else 0)
        stored = {"weight": packed._quantized_data, "weight_scale": scale.squeeze(), "input_scale": torch.tensor(0.1)}
        return stored, packed.dequantize(scale=scale)

    return Format({"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}, pack)


def usual_formats(group: int) -> dict[str, Format]:
    return {
        "gptq": gptq(group),
        "awq": awq(group),
        "fp8": compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
        "int8": compressed("int-quantized", type="int", num_bits=8, strategy="channel"),
        "fp8-blocks": fp8(128),
        "nvfp4": modelopt("NVFP4"),
        "mxfp4": compressed_float4("mxfp4"),
    }


def quantize(
    model: Path,
    format: Format,
    target: Path,
    *,
    dequantized: Path | None = None,
    head: bool = False,
    exceptions: Mapping[str, Format | None] | None = None,
) -> Path:
    """`dequantized` gets a plain model with the rounded weights, in float32.

    A layer whose name contains one of the patterns in `exceptions` gets that format instead, or stays plain.
    """
    stored = {}
    plain = safetensors.torch.load_file(model / "model.safetensors")
    for name, tensor in list(plain.items()):
        layer = name.removesuffix(".weight")
        layer_format = next((each for pattern, each in (exceptions or {}).items() if re.search(pattern, layer)), format)
        is_linear = (
            tensor.dim() == 2 and name != layer and "layers." in name and not layer.endswith((".gate", ".router"))
        )
        if layer_format and (is_linear or (head and layer == "lm_head")):
            parts, plain[name] = layer_format.pack(tensor.float())
            stored |= {f"{layer}.{part}": value for part, value in parts.items()}
        elif layer_format and tensor.dim() == 3 and ".experts." in name:
            parts, plain[name] = _pack_experts(tensor.float(), layer_format, model)
            stored |= {name + _STACKED_SUFFIXES.get(part, f"_{part}"): value for part, value in parts.items()}
        else:
            stored[name] = tensor
    if dequantized:
        _save(model, dequantized, plain, {"dtype": "float32"})
    return _save(model, target, stored, {"quantization_config": format.config})


def _pack_experts(weights: torch.Tensor, format: Format, model: Path) -> tuple[Tensors, torch.Tensor]:
    """Packs the experts of a layer that are stacked in one tensor."""
    is_transposed = json.loads((model / "config.json").read_text())["model_type"] in ("gpt_oss", "llama4_text")
    experts, rounded = zip(*map(format.pack, weights.mT if is_transposed else weights), strict=True)
    parts = {part: torch.stack([expert[part] for expert in experts]) for part in experts[0]}
    if not is_transposed:
        return parts, torch.stack(rounded)
    # gpt-oss's own format is never transposed.
    if "blocks" not in parts:
        parts = {part: value.mT if value.dim() == 3 else value for part, value in parts.items()}
    return parts, torch.stack(rounded).mT


def _save(model: Path, folder: Path, tensors: Tensors, changes: dict[str, Any]) -> Path:
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    return folder


def _to_four_bits(weight: torch.Tensor, groups: torch.Tensor, symmetric: bool) -> tuple[torch.Tensor, ...]:
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    minima = torch.stack([member.amin(1) for member in members], 1)
    maxima = torch.stack([member.amax(1) for member in members], 1)
    value_range = 2 * torch.maximum(maxima, -minima) if symmetric else maxima - minima
    scales = value_range.div(15).clamp(min=1e-4).half().float()
    # AutoGPTQ's packer cannot store a zero point of 0.
    zeros = torch.full_like(scales, 8) if symmetric else (-minima / scales).round().clamp(1, 15)
    steps = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return (steps - zeros[:, groups]) * scales[:, groups], scales, zeros


def _linear(weight: torch.Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data = weight
    layer.out_features, layer.in_features = weight.shape
    return layer


@functools.cache
def _library(module: str) -> Any:
    """Imports a packing library's module without running its packages' `__init__`, which need an older transformers."""
    if not _PACKERS.is_dir():
        sys.exit("The packing libraries are not installed. Run: make build/packers")
    parts = module.split(".")
    for depth in range(1, len(parts)):
        name = ".".join(parts[:depth])
        package = types.ModuleType(name)
        package.__path__ = [str(_PACKERS.joinpath(*parts[:depth]))]
        sys.modules.setdefault(name, package)
    logging.getLogger(parts[0]).setLevel(logging.ERROR)  # It would warn that it has no CUDA extension.
    return importlib.import_module(module)


def _modelopt_tensor(name: str) -> Any:
    """Returns one of ModelOpt's classes of quantised tensor, such as "NVFP4"."""
    _library("modelopt.torch.quantization.backends.utils").fp4_compatible = lambda: False  # It would ask CUDA.
    return getattr(_library(f"modelopt.torch.quantization.qtensor.{name.lower()}_tensor"), f"{name}QTensor")


if __name__ == "__main__":
    from common_engine.checkpoint.files import Checkpoint
    from common_engine.config import ModelSettings

    source = Checkpoint.open(ModelSettings()).with_weights().folder
    # The default model's hidden size is no multiple of 128.
    for name, quantized_format in usual_formats(64).items():
        print(quantize(source, quantized_format, Path("build/quantized", name)))
