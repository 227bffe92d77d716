"""Compares a GPU's attention with the reference before it serves, so that a faulty backend never serves a request."""

from typing import NamedTuple

import torch

from common_engine.kernels.interface import AttentionMetadata, AttentionOptions, Kernels, RopeParams
from common_engine.kernels.reference.backend import ReferenceKernels
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.support.errors import StartupError, first_line
from common_engine.support.math import cdiv

# Each step lists chunks as (sequence, first position, end). They cover prefill, a mixed step and decode, with a
# context that is long enough to be split and to cross a block.
_STEPS = ([(0, 0, 259), (1, 0, 1)], [(1, 1, 3), (0, 259, 290)], [(0, 290, 291), (1, 3, 4)])
_NUM_SEQUENCES = 2
_MAX_LENGTH = 291
# A model's own window is usually longer than these sequences, so this one takes its place.
_WINDOW = 100
# This is a share of each output row's length. Rounding to bfloat16 comes to about 0.005, and a wrong mask to over 0.05.
_TOLERANCE = 0.02


class AttentionKind(NamedTuple):
    """What decides the kernels that a layer's attention is compiled to."""

    layout: PageLayout
    num_heads: int
    qkv_dtype: torch.dtype
    rotary_dim: int
    options: AttentionOptions


def check_attention(kernels: Kernels, name: str, kind: AttentionKind) -> None:
    """Raises StartupError if the backend of this `name` fails for this kind of layer, or differs."""
    kind = kind._replace(options=kind.options._replace(sliding_window=min(kind.options.sliding_window, _WINDOW)))
    backend = f"The {name} attention backend"
    try:
        actual = _run_steps(kernels, kind)
    except StartupError:
        raise
    except Exception as error:  # The errors of torch and of Triton share no base class.
        raise StartupError(f"{backend} cannot run on this device ({first_line(error)[:200]}).") from error
    expected = _run_steps(ReferenceKernels("float32"), kind._replace(qkv_dtype=torch.float32))
    worst_error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()
    if not worst_error <= _TOLERANCE:
        raise StartupError(
            f"{backend} differs from the reference by {worst_error:.0%} on this device, so it is refused. "
            "Try another --attention-backend, and report this with the output of `make gpu-report`."
        )


def _run_steps(kernels: Kernels, kind: AttentionKind) -> torch.Tensor:
    layout, num_heads, qkv_dtype, rotary_dim, options = kind
    device = kernels.device.torch_device
    generator = torch.Generator().manual_seed(0)
    width = (num_heads + 2 * layout.num_kv_heads) * layout.head_dim
    # Every dtype of a KV cache holds these values exactly.
    qkv = torch.randn(_NUM_SEQUENCES, _MAX_LENGTH, width, generator=generator).to(torch.float8_e4m3fn).float()
    blocks_per_seq = cdiv(_MAX_LENGTH, layout.block_size)
    num_blocks = _NUM_SEQUENCES * blocks_per_seq
    block_tables = torch.randperm(num_blocks, generator=generator).to(device, torch.int32)
    # These bytes are NaN in every dtype, so reading an unused slot shows.
    kv_cache = torch.full((num_blocks, layout.block_bytes), 0xFF, dtype=torch.uint8, device=device)
    attention = kernels.create_attention(layout, num_heads, kv_cache, _MAX_LENGTH)
    # Quarter turns keep the values exact too.
    angles = torch.randint(4, (_MAX_LENGTH, rotary_dim // 2), generator=generator) * (torch.pi / 2)
    rope = RopeParams(cos_sin_cache=torch.cat((angles.cos(), angles.sin()), dim=1).round().to(device))
    options = AttentionOptions(*(each.to(device) if isinstance(each, torch.Tensor) else each for each in options))  # type: ignore[arg-type]
    outputs = []
    for chunks in _STEPS:
        spans = []
        first_row = 0
        for sequence, start, end in chunks:
            spans.append((first_row, end - start, start, sequence * blocks_per_seq))
            first_row += end - start
        max_query_len = max(end - start for _, start, end in chunks)
        metadata = AttentionMetadata(block_tables.new_tensor(spans), block_tables, max_query_len)
        rows = torch.cat([qkv[sequence, start:end] for sequence, start, end in chunks]).to(device, qkv_dtype)
        outputs.append(attention.store_and_attend(rows, layout.num_layers - 1, metadata, rope, options).float().cpu())
    return torch.cat(outputs)
