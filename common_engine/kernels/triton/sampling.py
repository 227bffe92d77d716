"""Log-softmax and token sampling, with no sort.

One program handles a whole row, so the reduction order does not depend on the batch.
"""

import torch
import triton
import triton.language as tl

_TILE = 4096
_NUM_WARPS = 16
_NEG_INF = tl.constexpr(-float("inf"))


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(logits)
    _log_softmax[len(logits),](logits, out, **_constants(logits))
    return out


def sample(logits: torch.Tensor, packed_params: torch.Tensor) -> torch.Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    _sample[len(logits),](logits, packed_params, tokens, **_constants(logits))
    return tokens


def _constants(logits: torch.Tensor) -> dict[str, int]:
    return {
        "VOCAB_SIZE": logits.shape[1],
        "TILE": min(triton.next_power_of_2(logits.shape[1]), _TILE),
        "num_warps": _NUM_WARPS,
    }


@triton.jit
def _load_tile(row: tl.tensor, start: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    tokens = start + tl.arange(0, TILE)
    return tokens, tl.load(row + tokens, tokens < VOCAB_SIZE, other=_NEG_INF)


@triton.jit
def _argmax(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the highest score and its token. A tie goes to the lowest token id."""
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF), 0)


@triton.jit
def _row_argmax(row: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Returns the row's highest logit and its token. A NaN counts as infinity."""
    maxima = tl.full([TILE], _NEG_INF, tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB_SIZE, TILE):
        tokens, logits = _load_tile(row, start, VOCAB_SIZE, TILE)
        logits = tl.where(logits == logits, logits, -_NEG_INF)
        new_maxima = tl.maximum(maxima, logits)
        winners = tl.where(logits > maxima, tokens, winners)
        maxima = new_maxima
    return _argmax(maxima, winners)


@triton.jit
def _log_softmax(logits: tl.tensor, out: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row_start = tl.program_id(0).to(tl.int64) * VOCAB_SIZE
    max_logit, _ = _row_argmax(logits + row_start, VOCAB_SIZE, TILE)
    log_total = tl.log(_total_weight(logits + row_start, _NEG_INF, max_logit, 1.0, 0.0, VOCAB_SIZE, TILE))
    for start in range(0, VOCAB_SIZE, TILE):
        tokens, values = _load_tile(logits + row_start, start, VOCAB_SIZE, TILE)
        tl.store(out + row_start + tokens, values - max_logit - log_total, tokens < VOCAB_SIZE)


@triton.jit
def _weights(
    logits: tl.tensor, min_logit: tl.tensor, max_logit: tl.tensor, inv_temp: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    """Returns unnormalised probabilities, or 0 for filtered tokens. If `inv_temp` is 0, the others all weigh 1."""
    is_kept = (logits >= min_logit) & (logits > _NEG_INF)
    weights = tl.exp(tl.where(is_kept, logits - max_logit, 0.0) * inv_temp)
    return tl.where(is_kept & (weights >= min_p), weights, 0.0)


@triton.jit
def _total_weight(
    row: tl.tensor,
    min_logit: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    min_p: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        _, logits = _load_tile(row, start, VOCAB_SIZE, TILE)
        sums += _weights(logits, min_logit, max_logit, inv_temp, min_p)
    return tl.sum(sums, 0)


@triton.jit
def _sortable(bits: tl.tensor) -> tl.tensor:
    """Maps the bits of floats to integers that sort in the same order. It is its own inverse."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _find_threshold(
    row: tl.tensor,
    target: tl.tensor,
    min_logit: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    min_p: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the highest threshold, from `min_logit` up, that keeps a total weight of at least `target`.

    It is a binary search over the bits of a float, so it takes at most 32 passes over the row.
    """
    low = _sortable(min_logit.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _sortable(max_logit.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = low + (high - low + 1) // 2
        logit = _sortable(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        is_enough = _total_weight(row, logit, max_logit, inv_temp, min_p, VOCAB_SIZE, TILE) >= target
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle - 1)
    return _sortable(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _murmur3_mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _exponential_noise(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns Exp(1) noise that depends only on the key and the token id. `reference.py` has the same noise."""
    low = tl.load(key).to(tl.uint32, bitcast=True)
    high = tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = _murmur3_mix(_murmur3_mix(tokens.to(tl.uint32) ^ low) + high)
    noise = ((bits >> 1).to(tl.float32) + 0.5) * 4.656612595521636e-10  # just under 2^-31
    # Sampled tokens have small noise, for which 1 - noise would lose precision, so a series stands in for the log.
    return tl.where(noise < 0.01, noise * (1 + noise * (0.5 + noise / 3)), -tl.log(1 - noise))


@triton.jit
def _gumbel_max(
    row: tl.tensor,
    key: tl.tensor,
    min_logit: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    min_p: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Samples a token as argmax(weight / exponential noise), which is the Gumbel-max trick."""
    maxima = tl.zeros([TILE], tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB_SIZE, TILE):
        tokens, logits = _load_tile(row, start, VOCAB_SIZE, TILE)
        scores = _weights(logits, min_logit, max_logit, inv_temp, min_p) / _exponential_noise(tokens, key)
        new_maxima = tl.maximum(maxima, scores)
        winners = tl.where(scores > maxima, tokens, winners)
        maxima = new_maxima
    _, winner = _argmax(maxima, winners)
    return winner


@triton.jit
def _sample_top_k_top_p(
    row: tl.tensor, params: tl.tensor, max_logit: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Applies top-k and top-p by rejection sampling, which seldom needs their exact threshold.

    A sampled token that is inside the kept set would also have been sampled from that set alone.
    If it is outside, sampling is repeated among the tokens with higher logits.
    """
    inv_temp = 1 / tl.load(params).to(tl.float32, bitcast=True)
    min_p = tl.load(params + 1).to(tl.float32, bitcast=True)
    top_k = tl.load(params + 2)
    top_p = tl.load(params + 3).to(tl.float32, bitcast=True)
    min_logit = tl.full([], _NEG_INF, tl.float32)
    target = top_k.to(tl.float32)
    if top_p < 1:
        if top_k > 0:
            min_logit = _find_threshold(row, top_k, min_logit, max_logit, 0.0, 0.0, VOCAB_SIZE, TILE)
        target = top_p * _total_weight(row, min_logit, max_logit, inv_temp, min_p, VOCAB_SIZE, TILE)
    winner = tl.zeros_like(top_k)
    is_rejected = top_k == top_k  # This is True, as a tensor that the loop can carry.
    while is_rejected:
        winner = _gumbel_max(row, params + 4, min_logit, max_logit, inv_temp, min_p, VOCAB_SIZE, TILE)
        is_rejected = (top_p < 1) | (top_k > 0)
        if is_rejected:
            min_logit = _next_float(tl.load(row + winner))
            weight_above = _total_weight(
                row, min_logit, max_logit, tl.where(top_p < 1, inv_temp, 0.0), min_p, VOCAB_SIZE, TILE
            )
            is_rejected = (weight_above >= target) & (weight_above > 0)
    return winner


@triton.jit
def _next_float(logit: tl.tensor) -> tl.tensor:
    # The next float above zero is subnormal, and would be flushed to zero.
    after = _sortable(_sortable(logit.to(tl.int32, bitcast=True)) + 1).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(logit) < 1e-30, 1e-30, after)


@triton.jit
def _sample(
    logits: tl.tensor, packed_params: tl.tensor, out: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`packed_params` has six int32 words for each row, as `pack_sampling_rows` lays them out."""
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB_SIZE
    params = packed_params + 6 * index
    max_logit, token = _row_argmax(row, VOCAB_SIZE, TILE)
    is_finite = tl.abs(max_logit) < -_NEG_INF
    if is_finite & (tl.load(params) != 0):
        token = _sample_top_k_top_p(row, params, max_logit, VOCAB_SIZE, TILE)
    tl.store(out + index, tl.where(is_finite, token, -1))
