"""Records a step of answers once for each size, and replays it with no Python between its kernels.

A recording reads its inputs from fixed addresses. A step with fewer rows is padded with runs of no tokens.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np
import torch

from common_engine.distributed.device import Step
from common_engine.kernels.interface import AttentionMetadata, Kernels
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.worker.input_batch import InputBatch, split_short_spans


class GraphRunner:
    def __init__(
        self,
        kernels: Kernels,
        forward: Callable[[ForwardBatch], torch.Tensor],
        sizes: Sequence[int],
        blocks_per_sequence: int,
        hidden_size: int | None,
    ) -> None:
        """With `hidden_size`, a batch has room for a hidden state beside each token."""
        self._kernels, self._forward, self._sizes = kernels, forward, sizes
        most, place = max(sizes, default=0), kernels.device.torch_device
        # Tokens, slots, spans and block tables lie end to end, so that one copy brings them all.
        self._words = torch.zeros(most * (6 + blocks_per_sequence), dtype=torch.int32, device=place)
        self._hidden = None if hidden_size is None else torch.zeros(most, hidden_size, device=place)
        self._replays: dict[int, tuple[ForwardBatch, Step]] = {}

    def load(self, inputs: InputBatch) -> tuple[ForwardBatch, Step] | None:
        """The batch that now holds these inputs, and what runs it. None if the step does not suit a replay."""
        rows = len(inputs.tokens)
        if inputs.outputs is not None or (index := bisect.bisect_left(self._sizes, rows)) == len(self._sizes):
            return None
        size = self._sizes[index]
        words = np.zeros(6 * size + len(inputs.block_tables), np.int32)
        spans = words[2 * size : 6 * size].reshape(size, 4)
        runs = split_short_spans(inputs.spans, self._kernels.max_decode_query_len)
        assert self._kernels.max_decode_query_len == 1 or len(runs) == rows, (
            "such a recording attends only for lone tokens"
        )
        words[:rows], words[size : size + rows] = inputs.tokens, inputs.slots
        spans[: len(runs)], words[6 * size :] = runs, inputs.block_tables
        spans[len(runs) :, 0] = rows
        self._kernels.device.upload_into(self._words[: len(words)], words)
        if size not in self._replays:
            self._replays[size] = self._record(size)
        return self._replays[size]

    def _record(self, size: int) -> tuple[ForwardBatch, Step]:
        tokens, slots, spans, tables = self._words.tensor_split([size, 2 * size, 6 * size])
        runs, forward = AttentionMetadata(spans.view(size, 4), tables), self._forward
        batch = ForwardBatch(tokens, slots, runs, None, runs, None if self._hidden is None else self._hidden[:size])
        return batch, self._kernels.capture(lambda: forward(batch))
