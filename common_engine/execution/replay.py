"""Records a small step of answers once for each size, and replays it with no Python between its kernels."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from common_engine.kernels.interface import Batch, Kernels, Runs
from common_engine.scheduling.plan import Chunk

# Beside a larger step's arithmetic, the calls cost next to nothing.
_MOST_ROWS = 32


class Replays:
    def __init__(self, kernels: Kernels, forward: Callable[[Batch], torch.Tensor], blocks_per_sequence: int) -> None:
        self._kernels, self._forward = kernels, forward
        self._tokens = np.zeros(_MOST_ROWS, np.int32)
        self._spans = np.array([(row, 1, 0, 0) for row in range(_MOST_ROWS)], np.int32)
        self._tables = np.zeros(_MOST_ROWS * blocks_per_sequence, np.int32)
        self._replays: dict[int, Callable[[], torch.Tensor]] = {}

    def suit(self, chunks: list[Chunk]) -> bool:
        if len(chunks) > _MOST_ROWS or self._kernels.device.type != "cpu":  # the inputs lie in host memory
            return False
        return all(len(c.tokens) == 1 and c.draw and not c.scoring for c in chunks)

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        """Valid until the next call."""
        rows, offsets = len(chunks), [0, *itertools.accumulate(len(chunk.blocks) for chunk in chunks)]
        self._tokens[:rows] = [chunk.tokens[0] for chunk in chunks]
        self._spans[:rows, 2], self._spans[:rows, 3] = [chunk.start for chunk in chunks], offsets[:-1]
        self._tables[: offsets[-1]] = [block for chunk in chunks for block in chunk.blocks]
        if rows not in self._replays:
            runs = Runs(torch.from_numpy(self._spans[:rows]), torch.from_numpy(self._tables))
            batch = Batch(torch.from_numpy(self._tokens[:rows]), runs, None, runs)
            self._replays[rows] = self._kernels.record(lambda: self._forward(batch))
        return self._replays[rows]()
