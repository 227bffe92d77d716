"""Rounds a model to the nearest value in a quantised format, and has that format's own library pack it.

There is no calibration, so a published GPTQ or AWQ model loses less. `make build/packers` installs the libraries.
"""

import functools
import importlib
import json
import logging
import shutil
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

Tensors = dict[str, torch.Tensor]
_PACKERS = Path(__file__).parents[1] / "build" / "packers"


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


def usual_formats(group: int) -> dict[str, Format]:
    return {
        "gptq": gptq(group),
        "awq": awq(group),
        "fp8": compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
        "int8": compressed("int-quantized", type="int", num_bits=8, strategy="channel"),
    }


def quantize(model: Path, format: Format, target: Path, *, dequantized: Path | None = None, head: bool = False) -> Path:
    """`dequantized` gets a plain model with the rounded weights, in float32."""
    stored = {}
    plain = safetensors.torch.load_file(model / "model.safetensors")
    for name, tensor in list(plain.items()):
        layer = name.removesuffix(".weight")
        is_linear = tensor.dim() == 2 and ".layers." in name and not layer.endswith(".gate")
        if is_linear or (head and layer == "lm_head"):
            parts, plain[name] = format.pack(tensor.float())
            stored |= {f"{layer}.{part}": value for part, value in parts.items()}
        else:
            stored[name] = tensor
    if dequantized:
        _save(model, dequantized, plain, {"dtype": "float32"})
    return _save(model, target, stored, {"quantization_config": format.config})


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
        sys.modules[name] = package
    logging.getLogger(parts[0]).setLevel(logging.ERROR)  # It would warn that it has no CUDA extension.
    return importlib.import_module(module)


if __name__ == "__main__":
    from common_engine.checkpoint.files import Checkpoint
    from common_engine.config import ModelSettings

    source = Checkpoint.open(ModelSettings()).with_weights().folder
    # The default model's hidden size is no multiple of 128.
    for name, quantized_format in usual_formats(64).items():
        print(quantize(source, quantized_format, Path("build/quantized", name)))
