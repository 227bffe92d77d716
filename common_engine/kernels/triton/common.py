"""Helpers that several Triton kernels share: some arithmetic, FP8 conversion, and the mapping from tiles to spans."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# In the interpreter, tl.dot gives garbage in bfloat16, and in float32 its rounding depends on the row's index.
_DOT_IN_FLOAT64 = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot_accumulate(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if _DOT_IN_FLOAT64:
        a_float64 = a.to(tl.float32).to(tl.float64)
        b_float64 = b.to(tl.float32).to(tl.float64)
        acc += tl.dot(a_float64, b_float64, out_dtype=tl.float64).to(tl.float32)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Adding 1 would round away most of a very small value, so the start of the logarithm's series is used for it.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def from_float8(data: tl.tensor, dtype: tl.constexpr = tl.float32) -> tl.tensor:
    """Converts E4M3, which is exact in every dtype. GPUs before Ada have no such type, and hold it as uint8."""
    if data.dtype == tl.uint8:
        # The bits are moved into a float16, and the factor of 256 makes up for its larger exponent bias.
        bits = data.to(tl.uint16)
        half_bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
        values = half_bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        values = data
    return values.to(dtype)


@triton.jit
def to_float8(values: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest E4M3 value, saturating at 448."""
    magnitude = tl.where(tl.abs(values) < 448, tl.abs(values), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = (bits - ((127 - 7) << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    # Adding 2^14 rounds a subnormal and leaves it in the low bits.
    subnormal = (magnitude + 16384).to(tl.int32, bitcast=True) & 15
    unsigned = tl.where(magnitude < 0.015625, subnormal, normal)
    sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (unsigned | sign).to(tl.uint8)


@triton.jit
def is_last_to_finish(counter: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Returns True in the last of the programs that share a counter, which can then combine their partial results.

    That program must load those with cache_modifier=".cg", as its own cache may be stale. The counter is left at zero.
    """
    # One thread updates the counter, so all the others must have stored their results before.
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == num_programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def load_span(spans: tl.tensor, span_index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Loads a row of `AttentionMetadata.spans`: first row, query length, first position and block table offset."""
    span = spans + 4 * span_index
    return tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)


@triton.jit
def find_span(
    spans: tl.tensor, num_spans: tl.tensor, tile: tl.tensor, TILE_TOKENS: tl.constexpr, STRIDE: tl.constexpr = 4
) -> tuple[tl.tensor, ...]:
    """Returns the span that a tile belongs to, and the tile's first token within it, which may be past its end.

    Each span gets one spare tile, so that the host can size the grid without reading the spans.
    The binary search reads only each span's first row, and those are STRIDE elements apart.
    """
    low = tl.zeros_like(num_spans)
    high = num_spans
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(spans + STRIDE * middle) // TILE_TOKENS + middle <= tile
        low = tl.where(is_before, middle, low)
        high = tl.where(is_before, high, middle)
    return low, (tile - tl.load(spans + STRIDE * low) // TILE_TOKENS - low) * TILE_TOKENS


def count_tiles(num_tokens: int, num_spans: int, tile_tokens: int) -> int:
    """Returns the grid size for a kernel that calls `find_span`."""
    return num_tokens // tile_tokens + num_spans
