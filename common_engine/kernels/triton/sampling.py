"""Log-softmax and token sampling, with no sort.

One program handles a whole row, so the reduction order does not depend on the batch.
"""

import torch
import triton
import triton.language as tl

from common_engine.support.math import next_power_of_2

_TILE = 4096
_NUM_WARPS = 16
_NEG_INF = tl.constexpr(-float("inf"))


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(logits)
    _log_softmax[len(logits),](logits, out, **_constants(logits))
    return out


def sample(logits: torch.Tensor, packed_params: torch.Tensor) -> torch.Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    constants = _constants(logits)
    candidate_logits = logits.new_empty(len(logits), constants["TILE"])
    candidate_tokens = tokens.new_empty(candidate_logits.shape)
    _sample[len(logits),](logits, packed_params, candidate_logits, candidate_tokens, tokens, **constants)
    return tokens


def _constants(logits: torch.Tensor) -> dict[str, int]:
    return {
        "VOCAB_SIZE": logits.shape[1],
        "TILE": min(next_power_of_2(logits.shape[1]), _TILE),
        "num_warps": _NUM_WARPS,
    }


@triton.jit
def _load_tile(row: tl.tensor, start: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    indices = start + tl.arange(0, TILE)
    return indices, tl.load(row + indices, indices < length, other=_NEG_INF)


@triton.jit
def _argmax(scores: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the highest score and its index. A tie goes to the lowest index."""
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, indices, 0x7FFFFFFF), 0)


@triton.jit
def _strided_maxima(row: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the highest logit and its token among the tokens i, i + TILE and so on. A NaN counts as infinity."""
    maxima = tl.full([TILE], _NEG_INF, tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for start in tl.range(0, VOCAB_SIZE, TILE, loop_unroll_factor=4):
        tokens, logits = _load_tile(row, start, VOCAB_SIZE, TILE)
        logits = tl.where(logits == logits, logits, -_NEG_INF)
        new_maxima = tl.maximum(maxima, logits)
        winners = tl.where(logits > maxima, tokens, winners)
        maxima = new_maxima
    return maxima, winners


@triton.jit
def _log_softmax(logits: tl.tensor, out: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row_start = tl.program_id(0).to(tl.int64) * VOCAB_SIZE
    maxima, _ = _strided_maxima(logits + row_start, VOCAB_SIZE, TILE)
    max_logit = tl.max(maxima, 0)
    log_total = tl.log(_total_weight(logits + row_start, VOCAB_SIZE, _NEG_INF, max_logit, 1.0, 0.0, TILE))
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
    length: tl.tensor,
    min_logit: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    min_p: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, length, TILE):
        _, logits = _load_tile(row, start, length, TILE)
        sums += _weights(logits, min_logit, max_logit, inv_temp, min_p)
    return tl.sum(sums, 0)


@triton.jit
def _sortable(bits: tl.tensor) -> tl.tensor:
    """Maps the bits of floats to integers that sort in the same order. It is its own inverse."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _kth_highest(
    row: tl.tensor, length: tl.tensor, k: tl.tensor, max_logit: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Returns a threshold that keeps the k highest logits and their ties, by a binary search over a float's bits."""
    low = _sortable(tl.full([], _NEG_INF, tl.float32).to(tl.int32, bitcast=True)).to(tl.int64)
    high = _sortable(max_logit.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = low + (high - low + 1) // 2
        logit = _sortable(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        count = _total_weight(row, length, logit, max_logit, 0.0, 0.0, TILE)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count > k, high, tl.where(count == k, middle, middle - 1))
    return _sortable(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _select_candidates(
    row: tl.tensor,
    maxima: tl.tensor,
    top_k: tl.tensor,
    candidate_logits: tl.tensor,
    candidate_tokens: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Copies out, in one pass, a set of tokens that includes the top k. Returns its size, of which TILE are copied.

    At least k logits reach the k-th highest of the strided `maxima`, and seldom many more.
    """
    tl.store(candidate_logits + tl.arange(0, TILE), maxima)
    tl.debug_barrier()
    bound = _kth_highest(candidate_logits, TILE, top_k, tl.max(maxima, 0), TILE)
    tl.debug_barrier()
    count = 0
    for start in range(0, VOCAB_SIZE, TILE):
        tokens, logits = _load_tile(row, start, VOCAB_SIZE, TILE)
        is_candidate = (logits >= bound) & (logits > _NEG_INF)
        places = count + tl.cumsum(is_candidate.to(tl.int32), 0) - 1
        tl.store(candidate_logits + places, logits, is_candidate & (places < TILE))
        tl.store(candidate_tokens + places, tokens, is_candidate & (places < TILE))
        count += tl.sum(is_candidate.to(tl.int32), 0)
    tl.debug_barrier()
    return count


@triton.jit
def _murmur3_mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _exponential_noise(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns Exp(1) noise that depends only on the key and the token id. The reference has the same noise."""
    low = tl.load(key).to(tl.uint32, bitcast=True)
    high = tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = _murmur3_mix(_murmur3_mix(tokens.to(tl.uint32) ^ low) + high)
    noise = ((bits >> 1).to(tl.float32) + 0.5) * 4.656612595521636e-10  # just under 2^-31
    # Sampled tokens have small noise, for which 1 - noise would lose precision, so a series stands in for the log.
    return tl.where(noise < 0.01, noise * (1 + noise * (0.5 + noise / 3)), -tl.log(1 - noise))


@triton.jit
def _gumbel_max(
    row: tl.tensor,
    row_tokens: tl.tensor | None,
    length: tl.tensor,
    key: tl.tensor,
    min_logit: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    min_p: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Samples an index as argmax(weight / exponential noise), which is the Gumbel-max trick."""
    maxima = tl.zeros([TILE], tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for start in range(0, length, TILE):
        indices, logits = _load_tile(row, start, length, TILE)
        tokens = indices if row_tokens is None else tl.load(row_tokens + indices, indices < length, other=0)
        scores = _weights(logits, min_logit, max_logit, inv_temp, min_p) / _exponential_noise(tokens, key)
        new_maxima = tl.maximum(maxima, scores)
        winners = tl.where(scores > maxima, indices, winners)
        maxima = new_maxima
    _, winner = _argmax(maxima, winners)
    return winner


@triton.jit
def _sample_top_k_top_p(
    row: tl.tensor,
    row_tokens: tl.tensor | None,  # the token of each logit, in rising order, if `row` is not the whole vocabulary
    length: tl.tensor,
    params: tl.tensor,
    max_logit: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the sampled index. Top-p is applied by rejection sampling, which needs no threshold.

    A sampled token that is inside the kept set would also have been sampled from that set alone.
    If it is outside, sampling is repeated among the tokens with higher logits.
    """
    inv_temp = 1 / tl.load(params).to(tl.float32, bitcast=True)
    min_p = tl.load(params + 1).to(tl.float32, bitcast=True)
    top_k = tl.load(params + 2)
    top_p = tl.load(params + 3).to(tl.float32, bitcast=True)
    min_logit = tl.full([], _NEG_INF, tl.float32)
    if (top_k > 0) & (top_k < length):
        min_logit = _kth_highest(row, length, top_k, max_logit, TILE)
    target = top_p
    if top_p < 1:
        target *= _total_weight(row, length, min_logit, max_logit, inv_temp, min_p, TILE)
    winner = tl.zeros_like(top_k)
    is_rejected = top_k == top_k  # This is True, as a tensor that the loop can carry.
    while is_rejected:
        winner = _gumbel_max(row, row_tokens, length, params + 4, min_logit, max_logit, inv_temp, min_p, TILE)
        is_rejected = top_p < 1
        if is_rejected:
            min_logit = _next_float(tl.load(row + winner))
            weight_above = _total_weight(row, length, min_logit, max_logit, inv_temp, min_p, TILE)
            is_rejected = (weight_above >= target) & (weight_above > 0)
    return winner


@triton.jit
def _next_float(logit: tl.tensor) -> tl.tensor:
    # The next float above zero is subnormal, and would be flushed to zero.
    after = _sortable(_sortable(logit.to(tl.int32, bitcast=True)) + 1).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(logit) < 1e-30, 1e-30, after)


@triton.jit
def _sample(
    logits: tl.tensor,
    packed_params: tl.tensor,  # six int32 words for each row, as `pack_sampling_rows` lays them out
    candidate_logits: tl.tensor,  # This and the next are scratch space of [num_rows, TILE].
    candidate_tokens: tl.tensor,
    out: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB_SIZE
    params = packed_params + 6 * index
    candidate_logits += index * TILE
    candidate_tokens += index * TILE
    maxima, winners = _strided_maxima(row, VOCAB_SIZE, TILE)
    max_logit, token = _argmax(maxima, winners)
    is_finite = tl.abs(max_logit) < -_NEG_INF
    if is_finite & (tl.load(params) != 0):
        top_k = tl.load(params + 2)
        num_candidates = TILE + 1 + tl.zeros_like(top_k)
        if (top_k > 0) & (top_k <= TILE):
            num_candidates = _select_candidates(
                row, maxima, top_k, candidate_logits, candidate_tokens, VOCAB_SIZE, TILE
            )
        if num_candidates <= TILE:
            winner = _sample_top_k_top_p(candidate_logits, candidate_tokens, num_candidates, params, max_logit, TILE)
            token = tl.load(candidate_tokens + winner)
        else:
            token = _sample_top_k_top_p(row, None, VOCAB_SIZE, params, max_logit, TILE)
    tl.store(out + index, tl.where(is_finite, token, -1))
