"""Drafts with Medusa heads, each of which guesses one position further from the same hidden state."""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from common_engine.kernels.interface import Kernels
from common_engine.models.medusa import MedusaHeads
from common_engine.protocol.params import SamplingParams
from common_engine.sampling.metadata import build_sampling_metadata
from common_engine.sampling.sampler import Sampler
from common_engine.scheduler.output import Chunk, ChunkOutput, HiddenStates, SamplingInput
from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.step_time_fit import StepTimeFit
from common_engine.speculation.proposer import DraftEstimate, Proposer


@dataclass(slots=True)
class _Latest:
    hidden: HiddenStates | None = None
    drew: int = 0  # the position of the token that was drawn from it


class MedusaDrafter(Proposer):
    def __init__(self, heads: MedusaHeads, kernels: Kernels) -> None:
        self._heads, self._device, self._fit = heads, kernels.device, StepTimeFit()
        self._sampler = Sampler(kernels, lambda logits: logits)
        self._fit.calibrate(map(self._made_up_round, (1, 4, 16)))

    @property
    def step_time(self) -> StepTime:
        return self._fit.current()

    def features_wanted(self, chunk: Chunk) -> int:
        return chunk.drafts + 1 if chunk.draw else 0

    def observe(self, chunk: Chunk, result: ChunkOutput) -> None:
        assert result.features is not None
        latest, accepted = chunk.trail.state_of(_Latest), len(result.after_drafts)
        latest.hidden, latest.drew = (
            result.features[accepted],
            chunk.start + len(chunk.tokens) - chunk.drafts + accepted,
        )

    def prospect(self, answer: Chunk, most: int) -> DraftEstimate:
        latest = answer.trail.state_of(_Latest)
        is_fresh = latest.hidden is not None and latest.drew == answer.start
        return DraftEstimate(range(min(most, self._heads.count) if is_fresh else 0))

    def propose(self, wanted: list[tuple[Chunk, int]]) -> list[list[int]]:
        hidden = np.array([answer.trail.state_of(_Latest).hidden for answer, _ in wanted])
        draws = [answer.draw for answer, _ in wanted if answer.draw]
        begun, counts = time.monotonic(), [count for _, count in wanted]
        drafts, rows = self._guess(hidden, draws, counts), round(sum(counts) / max(counts))
        self._fit.add(StepWork(rows, rows), (time.monotonic() - begun) / max(counts))
        return drafts

    def _made_up_round(self, rows: int) -> tuple[StepWork, float]:
        hidden, draws = (
            np.ones((rows, self._heads.hidden_size), np.float32),
            [SamplingInput(SamplingParams(seed=0), 0, [0], 1)] * rows,
        )
        self._guess(hidden, draws, [self._heads.count] * rows)  # the first time pays for what is set up lazily
        begun = time.monotonic()
        self._guess(hidden, draws, [1] * rows)
        return StepWork(rows, rows), time.monotonic() - begun

    @torch.inference_mode()
    def _guess(self, hidden: HiddenStates, draws: list[SamplingInput], counts: list[int]) -> list[list[int]]:
        takers = [[row for row, count in enumerate(counts) if count > head] for head in range(max(counts))]
        logits = self._heads.logits([self._device.upload(hidden[rows]) for rows in takers])
        chunks = [
            Chunk((0, 0), [0], 0, [], _later(draws[row], head)) for head, rows in enumerate(takers) for row in rows
        ]
        orders, _ = build_sampling_metadata(chunks, logits.shape[1])
        tokens = self._device.download(self._sampler.sample(orders, logits))()[0].tolist()
        drafts: list[list[int]] = [[] for _ in draws]
        for row, token in zip((row for rows in takers for row in rows), tokens, strict=True):
            drafts[row].append(max(token, 0))
        return drafts


def _later(draw: SamplingInput, depth: int) -> SamplingInput:
    """It has the noise of its position. The tokens in between are not known yet, so the last one stands in."""
    return replace(draw, drafts=draw.tokens[-1:] * depth, guide=None if depth else draw.guide, is_scored=False)
