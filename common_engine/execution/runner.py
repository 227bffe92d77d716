"""Runs a step's chunks through the model, in this process."""

from typing import Protocol

import torch

from common_engine.execution.batch import build_batch
from common_engine.execution.replay import Replays
from common_engine.kernels.interface import Batch, Kernels, PagedAttention
from common_engine.protocol.events import Logprobs
from common_engine.sampling.logprobs import read_logprobs
from common_engine.sampling.sampler import draw_tokens
from common_engine.scheduling.plan import Chunk, ChunkResult, Scoring

# A row of logits is large, so a prompt is scored this many rows at a time.
_SCORING_ROWS = 48


class Model(Protocol):
    def forward(self, batch: Batch, attention: PagedAttention) -> torch.Tensor: ...

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class ModelRunner:
    def __init__(self, model: Model, kernels: Kernels, attention: PagedAttention, blocks_per_sequence: int) -> None:
        self._model = model
        self._kernels = kernels
        self._attention = attention
        self._replays = Replays(kernels, lambda batch: model.forward(batch, attention), blocks_per_sequence)

    @torch.inference_mode()
    def execute(self, chunks: list[Chunk]) -> list[ChunkResult]:
        if self._replays.suit(chunks):
            hidden = self._replays.forward(chunks)
        else:
            hidden = self._model.forward(build_batch(chunks, self._kernels.device), self._attention)
        results = [ChunkResult() for _ in chunks]
        draws = [chunk.draw for chunk in chunks if chunk.draw]
        if draws:
            drawing = [result for chunk, result in zip(chunks, results, strict=True) if chunk.draw]
            draw_tokens(self._kernels, self._model.logits(hidden[: len(draws)]), draws, drawing)
        row = len(draws)
        for chunk, result in zip(chunks, results, strict=True):
            if chunk.scoring:
                result.prompt_logprobs = self._score(hidden[row : row + len(chunk.scoring.targets)], chunk.scoring)
                row += len(chunk.scoring.targets)
        return results

    def _score(self, hidden: torch.Tensor, scoring: Scoring) -> list[Logprobs]:
        rows = (
            row for part in hidden.split(_SCORING_ROWS) for row in self._kernels.log_softmax(self._model.logits(part))
        )
        return [read_logprobs(row, token, scoring.top) for row, token in zip(rows, scoring.targets, strict=True)]
