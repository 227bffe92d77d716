"""Reads logprobs out of a row of log-softmax."""

import torch

from common_engine.protocol.events import Logprobs

# JSON has no infinity, and OpenAI gives this value in its place.
_FLOOR = -9999.0


def read_logprobs(row: torch.Tensor, token: int, top: int) -> Logprobs:
    values, tokens = row.topk(min(top, len(row)))
    best = sorted(zip(tokens.tolist(), values.tolist(), strict=True), key=lambda pair: (-pair[1], pair[0]))
    rank = int((row > row[token]).count_nonzero()) + 1
    return Logprobs(token, max(_FLOOR, float(row[token])), rank, [(other, max(_FLOOR, value)) for other, value in best])
