"""Captures a decode step once for each batch size, and replays it with no Python between its kernels.

On a GPU a capture is a CUDA graph, and on a CPU it is a list of C++ kernel calls. Either reads its inputs from fixed
addresses. A step with fewer tokens than the capture is padded with empty spans.
"""

import bisect
import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from common_engine.distributed.device import Step
from common_engine.kernels.interface import AttentionMetadata, CaptureRefused, Kernels
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.interfaces import Model
from common_engine.worker.input_batch import (
    InputBatch,
    attention_spans,
    flat_tables,
    recurrent_spans,
    split_short_spans,
)

log = logging.getLogger("baton.engine")

# In a recurrent group, a decode's table names the state that it reads and the one that it writes.
_STATE_TABLE_SIZE = 2


class GraphRunner:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        *,
        capture_sizes: Sequence[int],
        num_kv_cache_groups: int,
        max_blocks_per_seq: int,
        input_hidden_size: int | None,
    ) -> None:
        """With `input_hidden_size`, a batch has room for a hidden state beside each token."""
        self._model = model
        self._kernels = kernels
        self._capture_sizes = capture_sizes
        self._num_groups = num_kv_cache_groups
        # Each token of a captured batch has an id, a LoRA index, and room for a span of four values in each group.
        self._ints_per_token = 2 + 4 * num_kv_cache_groups
        self._graphs: dict[int, tuple[ForwardBatch, Step]] = {}
        max_size = max(capture_sizes, default=0)
        device = kernels.device.torch_device
        # The input ids, LoRA indices, spans and block tables lie end to end, so that one copy uploads them all.
        max_table_size = max(max_blocks_per_seq, _STATE_TABLE_SIZE)
        num_ints = max_size * (self._ints_per_token + num_kv_cache_groups * max_table_size)
        self._input_buffer = torch.zeros(num_ints, dtype=torch.int32, device=device)
        self._hidden_states = None
        if input_hidden_size is not None:
            self._hidden_states = torch.zeros(max_size, input_hidden_size, device=device)

    def prepare(self, inputs: InputBatch) -> tuple[ForwardBatch, Step] | None:
        """Returns the batch that now holds these inputs, and the call that runs it, or None if it must run eagerly."""
        if inputs.outputs is not None:
            return None
        index = bisect.bisect_left(self._capture_sizes, len(inputs.input_ids))
        if index == len(self._capture_sizes):
            return None
        size = self._capture_sizes[index]
        self._upload(inputs, size)
        if size not in self._graphs:
            try:
                self._graphs[size] = self._capture(size)
            except CaptureRefused as reason:
                log.info(f"This model's steps run eagerly. They cannot be captured for replay, as {reason}.")
                self._capture_sizes = ()
                return None
        return self._graphs[size]

    def _upload(self, inputs: InputBatch, size: int) -> None:
        num_tokens = len(inputs.input_ids)
        max_decode_query_len = self._kernels.max_decode_query_len
        spans = split_short_spans(inputs.spans, max_decode_query_len)
        assert max_decode_query_len == 1 or len(spans) == num_tokens, "Such a graph has only one-token attention."
        tables_start = self._ints_per_token * size
        tables = flat_tables(inputs)
        buffer = np.zeros(tables_start + len(tables), np.int32)
        buffer[:num_tokens] = inputs.input_ids
        buffer[size : size + num_tokens] = inputs.lora_indices
        padded_spans = buffer[2 * size : tables_start].reshape(self._num_groups, size, 4)
        padded_spans[:, :, 0] = num_tokens
        for group, group_spans in enumerate(attention_spans(inputs, spans) + recurrent_spans(inputs)):
            padded_spans[group, : len(group_spans)] = group_spans
        buffer[tables_start:] = tables
        self._kernels.device.upload_into(self._input_buffer[: len(buffer)], buffer)

    def _capture(self, size: int) -> tuple[ForwardBatch, Step]:
        boundaries = [size, 2 * size, self._ints_per_token * size]
        input_ids, lora_indices, spans, block_tables = self._input_buffer.tensor_split(boundaries)
        attn_metadata = [AttentionMetadata(each, block_tables) for each in spans.view(self._num_groups, size, 4)]
        batch = ForwardBatch(
            input_ids=input_ids,
            lora_indices=lora_indices,
            attn_metadata=attn_metadata,
            output_attn_metadata=attn_metadata,
            hidden_states=None if self._hidden_states is None else self._hidden_states[:size],
        )
        return batch, self._kernels.capture(partial(self._model.forward, batch))
