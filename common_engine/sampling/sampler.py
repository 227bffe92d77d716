"""Draws tokens. Randomness is a function of (seed, choice, position), so no generator has state."""

import hashlib
import struct

import torch

from common_engine.errors import RequestError
from common_engine.kernels.interface import DrawSettings, Kernels
from common_engine.sampling.logprobs import read_logprobs
from common_engine.sampling.processors import PROCESSORS
from common_engine.scheduling.plan import ChunkResult, Draw

# Dividing by less would overflow, and the result is greedy long before.
_GREEDY_BELOW = 1e-6
_NO_TOKEN = "The model's logits are not finite. If it runs in float16, try --dtype bfloat16."


def draw_tokens(kernels: Kernels, logits: torch.Tensor, draws: list[Draw], results: list[ChunkResult]) -> None:
    """Fills in one result for each row of `logits`, which it overwrites."""
    wanting = [row for row, draw in enumerate(draws) if draw.params.logprobs is not None]
    logprobs = dict(zip(wanting, kernels.log_softmax(logits[wanting]), strict=True)) if wanting else {}
    for row_logits, draw, result in zip(logits, draws, results, strict=True):
        try:
            for process in PROCESSORS:
                process(row_logits, draw)
        except RequestError as error:
            result.error = error
    tokens = kernels.sample(logits, [_settings(draw) for draw in draws])
    for row, (token, draw, result) in enumerate(zip(tokens, draws, results, strict=True)):
        if token < 0 or result.error:
            result.error = result.error or RequestError(_NO_TOKEN, status=500)
            continue
        result.token = token
        if draw.params.logprobs is not None:
            result.logprobs = read_logprobs(logprobs[row], token, draw.params.logprobs)


def noise_key(seed: int, choice: int, position: int) -> int:
    return int.from_bytes(hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest())


def _settings(draw: Draw) -> DrawSettings:
    params = draw.params
    if params.temperature < _GREEDY_BELOW:
        return DrawSettings(0, 0, 0, 1, 0)
    assert params.seed is not None
    key = noise_key(params.seed, draw.choice, len(draw.tokens))
    return DrawSettings(params.temperature, params.min_p, max(params.top_k, 0), params.top_p, key)
