"""Reads a linear layer in each quantised layout."""

import re
from collections.abc import Container
from typing import Protocol

import torch

from common_engine.kernels.quantization import unpack_int4
from common_engine.layers.quantization import UnpackedWeight
from common_engine.loading.quantized.scheme import Scheme
from common_engine.support.errors import StartupError

# Where each of eight neighbouring outputs lies in an AWQ word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
# The scales of activations and KV serve only to round those, so they may go unread.
_PARTS = re.compile(
    r"bias|qweight|qzeros|scales|g_idx|weight(_packed|_shape)?|(weight|input|output|k|v|kv)_(scale|zero_point)"
)


class Files(Protocol):
    @property
    def names(self) -> Container[str]: ...

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor: ...


def marker_of(scheme: Scheme) -> str:
    """A layer is quantised if it has this tensor."""
    return "weight_scale" if scheme.layout in ("bytes", "words") else "qweight"


def is_known_part(part: str) -> bool:
    """Of a quantised layer."""
    return bool(_PARTS.fullmatch(part))


def read_quantized(files: Files, scheme: Scheme, name: str, outputs: int, inputs: int) -> UnpackedWeight:
    read = {"gptq": _gptq, "gptq_v2": _gptq, "awq": _awq}.get(scheme.layout, _compressed_tensors)
    groups = torch.arange(inputs) // (scheme.group or inputs)
    return read(files, scheme, name, outputs, groups)


def _gptq(files: Files, scheme: Scheme, name: str, outputs: int, groups: torch.Tensor) -> UnpackedWeight:
    """Words run along the inputs, and those of the zero points along the outputs."""
    inputs, count = len(groups), int(groups[-1]) + 1
    values = unpack_int4(files.read(f"{name}.qweight", _words(inputs), outputs, dtype=torch.int32).T)[:, :inputs]
    words = files.read(f"{name}.qzeros", count, _words(outputs), dtype=torch.int32)
    # The first version stores each less 1, and a 0 has borrowed from its neighbour.
    zeros = unpack_int4(words + 0x11111111 if scheme.layout == "gptq" else words)[:, :outputs].T
    if f"{name}.g_idx" in files.names:
        groups = files.read(f"{name}.g_idx", inputs, dtype=torch.int32).long()
    if groups.min() < 0 or groups.max() >= count:
        raise StartupError(f"{name}.g_idx names groups that the layer lacks. Fetch the model again.")
    return UnpackedWeight("int4", values, files.read(f"{name}.scales", count, outputs).T, zeros, groups)


def _awq(files: Files, scheme: Scheme, name: str, outputs: int, groups: torch.Tensor) -> UnpackedWeight:
    """All words run along the outputs."""

    def unpacked(part: str, rows: int) -> torch.Tensor:
        words = files.read(f"{name}.{part}", rows, _words(outputs), dtype=torch.int32)
        return torch.unflatten(unpack_int4(words), 1, (-1, 8))[..., _AWQ_PLACES].flatten(1)[:, :outputs].T

    count = int(groups[-1]) + 1
    scales = files.read(f"{name}.scales", count, outputs).T
    return UnpackedWeight("int4", unpacked("qweight", len(groups)), scales, unpacked("qzeros", count), groups)


def _compressed_tensors(files: Files, scheme: Scheme, name: str, outputs: int, groups: torch.Tensor) -> UnpackedWeight:
    """In words, which run along the inputs, signed values are stored with half their range added."""
    inputs, count, zeros = len(groups), int(groups[-1]) + 1, None
    if scheme.layout == "bytes":
        dtype = torch.int8 if scheme.kind == "int8" else torch.float8_e4m3fn
        values = files.read(f"{name}.weight", outputs, inputs, dtype=dtype).view(torch.uint8)
    elif scheme.kind == "int8":
        words = files.read(f"{name}.weight_packed", outputs, -(-inputs // 4), dtype=torch.int32)
        values = words.view(torch.uint8)[:, :inputs] ^ 128
    else:
        values = unpack_int4(files.read(f"{name}.weight_packed", outputs, _words(inputs), dtype=torch.int32))[
            :, :inputs
        ]
        zeros = torch.full((outputs, count), 8, dtype=torch.uint8)
    if not scheme.symmetric:
        words = files.read(f"{name}.weight_zero_point", _words(outputs), count, dtype=torch.int32)
        zeros = unpack_int4(words.T)[:, :outputs].T
    if scheme.block:
        scales = files.read(f"{name}.weight_scale", -(-outputs // scheme.block), count)
    else:
        scales = files.read(f"{name}.weight_scale", 1).view(1, 1)
    scales = scales.repeat_interleave(scheme.block or outputs, 0)[:outputs]
    return UnpackedWeight(scheme.kind, values, scales, zeros, groups)


def _words(nibble_count: int) -> int:
    return -(-nibble_count // 8)
