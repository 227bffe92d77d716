"""Log-softmax and token sampling, with no sort. One program takes a whole row, so sums keep their order."""

import torch
import triton
import triton.language as tl

_TILE, _WARPS = 4096, 16
_LOWEST = tl.constexpr(-float("inf"))


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(logits)
    _log_softmax[len(logits),](logits, out, **_constants(logits))
    return out


def sample(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    _sample[len(logits),](logits, settings, tokens, **_constants(logits))
    return tokens


def _constants(logits: torch.Tensor) -> dict[str, int]:
    return {"VOCAB": logits.shape[1], "TILE": min(triton.next_power_of_2(logits.shape[1]), _TILE), "num_warps": _WARPS}


@triton.jit
def _read(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    tokens = first + tl.arange(0, TILE)
    return tokens, tl.load(row + tokens, tokens < VOCAB, other=_LOWEST)


@triton.jit
def _best(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tie goes to the lowest token."""
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF), 0)


@triton.jit
def _maximum(row: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """With its token. A NaN counts as infinity."""
    maxima, winners = tl.full([TILE], _LOWEST, tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        tokens, logits = _read(row, first, VOCAB, TILE)
        logits = tl.where(logits == logits, logits, -_LOWEST)
        maxima, winners = tl.maximum(maxima, logits), tl.where(logits > maxima, tokens, winners)
    return _best(maxima, winners)


@triton.jit
def _log_softmax(logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * VOCAB
    top, _ = _maximum(logits + start, VOCAB, TILE)
    log_total = tl.log(_mass(logits + start, _LOWEST, top, 1.0, 0.0, VOCAB, TILE))
    for first in range(0, VOCAB, TILE):
        tokens, values = _read(logits + start, first, VOCAB, TILE)
        tl.store(out + start + tokens, values - top - log_total, tokens < VOCAB)


@triton.jit
def _weights(logits: tl.tensor, floor: tl.tensor, top: tl.tensor, coldness: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    """At a coldness of 0, each token that can be drawn weighs 1."""
    is_kept = (logits >= floor) & (logits > _LOWEST)
    weights = tl.exp(tl.where(is_kept, logits - top, 0.0) * coldness)
    return tl.where(is_kept & (weights >= min_p), weights, 0.0)


@triton.jit
def _mass(
    row: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([TILE], tl.float32)
    for first in range(0, VOCAB, TILE):
        _, logits = _read(row, first, VOCAB, TILE)
        sums += _weights(logits, floor, top, coldness, min_p)
    return tl.sum(sums, 0)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Maps floats to integers of the same order, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _cutoff(
    row: tl.tensor,
    target: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest logit, from `floor` up, at which the mass is still `target`. It takes at most 32 passes."""
    low = _ordered(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _ordered(top.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = low + (high - low + 1) // 2
        logit = _ordered(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        is_enough = _mass(row, logit, top, coldness, min_p, VOCAB, TILE) >= target
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
    return _ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _waiting_times(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Exponential, and a function of the key and the token alone. `reference.py` has the same noise."""
    low, high = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ low) + high)
    noise = ((bits >> 1).to(tl.float32) + 0.5) * 4.656612595521636e-10  # just under 2^-31
    # The winners' noise is small, and 1 - noise would lose its digits.
    return tl.where(noise < 0.01, noise * (1 + noise * (0.5 + noise / 3)), -tl.log(1 - noise))


@triton.jit
def _race(
    row: tl.tensor,
    key: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Each token draws a waiting time, divided by its weight, and the first to arrive wins."""
    fastest, winners = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        tokens, logits = _read(row, first, VOCAB, TILE)
        speeds = _weights(logits, floor, top, coldness, min_p) / _waiting_times(tokens, key)
        fastest, winners = tl.maximum(fastest, speeds), tl.where(speeds > fastest, tokens, winners)
    _, winner = _best(fastest, winners)
    return winner


@triton.jit
def _draw(row: tl.tensor, draw: tl.tensor, top: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A winner that is within top-k or top-p would also have won among those alone, so their edge is seldom needed.

    If it is outside, the race is run again among the tokens above it.
    """
    coldness, min_p = 1 / tl.load(draw).to(tl.float32, bitcast=True), tl.load(draw + 1).to(tl.float32, bitcast=True)
    top_k, top_p = tl.load(draw + 2), tl.load(draw + 3).to(tl.float32, bitcast=True)
    floor, target = tl.full([], _LOWEST, tl.float32), top_k.to(tl.float32)
    if top_p < 1:
        if top_k > 0:
            floor = _cutoff(row, top_k, floor, top, 0.0, 0.0, VOCAB, TILE)
        target = top_p * _mass(row, floor, top, coldness, min_p, VOCAB, TILE)
    winner, is_outside = tl.zeros_like(top_k), top_k == top_k
    while is_outside:
        winner = _race(row, draw + 4, floor, top, coldness, min_p, VOCAB, TILE)
        is_outside = (top_p < 1) | (top_k > 0)
        if is_outside:
            floor = _just_above(tl.load(row + winner))
            above = _mass(row, floor, top, tl.where(top_p < 1, coldness, 0.0), min_p, VOCAB, TILE)
            is_outside = (above >= target) & (above > 0)
    return winner


@triton.jit
def _just_above(logit: tl.tensor) -> tl.tensor:
    # Near zero, the next float would be flushed to it.
    after = _ordered(_ordered(logit.to(tl.int32, bitcast=True)) + 1).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(logit) < 1e-30, 1e-30, after)


@triton.jit
def _sample(logits: tl.tensor, draws: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> None:
    """`draws` has six words a row, as `pack_draws` lays them out."""
    index = tl.program_id(0)
    row, draw = logits + index.to(tl.int64) * VOCAB, draws + 6 * index
    top, token = _maximum(row, VOCAB, TILE)
    is_finite = tl.abs(top) < -_LOWEST
    if is_finite & (tl.load(draw) != 0):
        token = _draw(row, draw, top, VOCAB, TILE)
    tl.store(out + index, tl.where(is_finite, token, -1))
