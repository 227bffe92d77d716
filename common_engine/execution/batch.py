"""Turns a step's chunks into the tensors that a model takes."""

import numpy as np
import torch

from common_engine.kernels.interface import Batch, Runs
from common_engine.scheduling.plan import Chunk


def build_batch(chunks: list[Chunk], device: torch.device) -> Batch:
    """The output rows are those that draw a token, and then those that score a prompt, each in the chunks' order."""
    tokens: list[int] = []
    tables: list[int] = []
    spans, drawing, scoring = [], [], []
    for chunk in chunks:
        row, count, table = len(tokens), len(chunk.tokens), len(tables)
        spans.append((row, count, chunk.start, table))
        if chunk.draw:
            drawing.append((row + count - 1, 1, chunk.start + count - 1, table))
        if score := chunk.scoring:
            scoring.append((row + score.offset, len(score.targets), chunk.start + score.offset, table))
        tokens += chunk.tokens
        tables += chunk.blocks

    output_rows: list[int] = []
    output_spans = []
    for row, count, position, table in drawing + scoring:
        output_spans.append((len(output_rows), count, position, table))
        output_rows += range(row, row + count)

    def tensor(values: object, *shape: int) -> torch.Tensor:
        return torch.from_numpy(np.array(values, np.int32).reshape(-1, *shape)).to(device)

    block_tables = tensor(tables)
    runs, output_runs = Runs(tensor(spans, 4), block_tables), Runs(tensor(output_spans, 4), block_tables)
    return Batch(tensor(tokens), runs, tensor(output_rows), output_runs)
