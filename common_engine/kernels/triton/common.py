"""What the Triton kernels share."""

import triton
import triton.language as tl

# The interpreter's products are garbage in bfloat16, and in float32 their last bit depends on the row's place.
_WIDENS = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if _WIDENS:
        wide_left, wide_right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        sums += tl.dot(wide_left, wide_right, out_dtype=tl.float64).to(tl.float32)
    else:
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


# float8 travels as bytes, since GPUs before Ada have no such type.


@triton.jit
def from_float8(data: tl.tensor) -> tl.tensor:
    """Its bits become a float16's, whose exponent has a larger bias."""
    wide = data.to(tl.uint16)
    return ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def to_float8(values: tl.tensor) -> tl.tensor:
    """To nearest, and what is too large becomes 448. For a subnormal, the addition does the rounding."""
    size = tl.where(tl.abs(values) < 448, tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - ((127 - 7) << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    subnormal = (size + 16384).to(tl.int32, bitcast=True) & 15
    return (tl.where(size < 0.015625, subnormal, normal) | values.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def read_span(spans: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, ...]:
    """As in `Runs`: first row, rows, first position, and the offset of its block table."""
    span = spans + 4 * run
    return tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)


@triton.jit
def find_run(
    spans: tl.tensor, runs: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr, STRIDE: tl.constexpr = 4
) -> tuple[tl.tensor, ...]:
    """The run that a tile of TOKENS tokens belongs to, and the tile's first token in it, which may be past its end.

    Each run has one tile to spare, so that the host knows the number of tiles without reading the spans.
    Only each span's first row is read, and those lie STRIDE apart.
    """
    low, high = tl.zeros_like(runs), runs
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(spans + STRIDE * middle) // TOKENS + middle <= tile
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low, (tile - tl.load(spans + STRIDE * low) // TOKENS - low) * TOKENS


def count_tiles(rows: int, runs: int, tokens: int) -> int:
    return rows // tokens + runs
