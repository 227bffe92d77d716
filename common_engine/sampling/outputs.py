"""Reads what a device has sent back for a step's orders."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy.typing as npt

from common_engine.protocol.events import Logprobs
from common_engine.sampling.metadata import SamplingMetadata
from common_engine.scheduler.output import Chunk, ChunkOutput
from common_engine.support.errors import RequestError

# The drawn tokens. Then, for each entry of `logprob_rows` and `scorings`, the four arrays of `Scores`.
# Last, any features.
SamplerOutput = list[npt.NDArray[Any]]
# JSON has no infinity, and OpenAI gives this value in its place.
_FLOOR = -9999.0
_NO_TOKEN = "The model's logits are not finite. If it runs in float16, try --dtype bfloat16."


def parse_sampler_output(
    chunks: list[Chunk], orders: SamplingMetadata, errors: dict[int, RequestError], outcome: SamplerOutput
) -> list[ChunkOutput]:
    arrays = (array.tolist() for array in outcome)
    tokens = next(arrays)
    drawn = [ChunkOutput(token) for token in tokens]
    for rows in orders.logprob_rows.values():
        for row, logprobs in zip(rows, _logprobs([tokens[row] for row in rows], arrays), strict=True):
            drawn[row].logprobs = logprobs
    for row, token in enumerate(tokens):
        if token < 0 or row in errors:
            drawn[row] = ChunkOutput(error=errors.get(row) or RequestError(_NO_TOKEN, status=500))
    results, row, feature = [], 0, 0
    for chunk in chunks:
        result = _verified(chunk, drawn[row : row + chunk.draw_count]) if chunk.draw else ChunkOutput()
        if chunk.scoring:
            result.prompt_logprobs = _logprobs(chunk.scoring.targets, arrays)
        if chunk.features:
            result.features = outcome[-1][feature : feature + chunk.features]
        results.append(result)
        row, feature = row + chunk.draw_count, feature + chunk.features
    return results


def _verified(chunk: Chunk, drawn: list[ChunkOutput]) -> ChunkOutput:
    """A draw counts if each draft before it was drawn too. One that has failed is left for the next step to meet."""
    result = drawn[0]
    if chunk.drafts:
        steps = zip(chunk.tokens[-chunk.drafts :], drawn, drawn[1:], strict=False)
        agreeing = itertools.takewhile(lambda step: step[1].token == step[0] and not step[2].error, steps)
        result.drafts, result.after_drafts = chunk.drafts, [after for _, _, after in agreeing]
    return result


def _logprobs(tokens: list[int], arrays: Iterator[Any]) -> list[Logprobs]:
    return [
        Logprobs(token, max(_FLOOR, value), rank, _ranked(top_tokens, top_values))
        for token, value, rank, top_tokens, top_values in zip(tokens, *itertools.islice(arrays, 4), strict=True)
    ]


def _ranked(tokens: list[int], values: list[float]) -> list[tuple[int, float]]:
    best = sorted(zip(tokens, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
    return [(token, max(_FLOOR, value)) for token, value in best]
