"""Captures a step once for each number of tokens, and replays it with no Python between its kernels.

On a GPU a capture is a CUDA graph, and on a CPU it is a list of C++ kernel calls. Either reads its inputs from fixed
addresses. A step with fewer tokens or sequences than the capture is padded with empty spans. Decode has captures of
its own, because it can use fewer kernels than a mixed step.
"""

import bisect
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from common_engine.distributed.device import Step
from common_engine.kernels.interface import AttentionMetadata, CaptureRefused, Kernels
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.interfaces import Model
from common_engine.worker.input_batch import InputBatch, attention_spans, flat_tables, recurrent_spans
from common_engine.worker.prompt_inputs import row_positions

log = logging.getLogger("baton.engine")

# In a recurrent group, a span's table has an entry for each token and one more.
_STATE_ENTRIES_PER_TOKEN = 2


class BufferSizes(NamedTuple):
    """What the buffers for a step's inputs must have room for."""

    capture_sizes: Sequence[int]  # numbers of tokens, in rising order
    max_num_seqs: int  # the most that one step can have
    num_kv_cache_groups: int
    block_size: int
    max_blocks_per_seq: int
    input_hidden_size: int | None  # of the hidden state that the model takes beside each token, if any
    has_mrope: bool  # whether each token has three positions


class _GraphShape(NamedTuple):
    num_tokens: int
    num_spans: int
    max_query_len: int


class GraphRunner:
    def __init__(self, model: Model, kernels: Kernels, sizes: BufferSizes) -> None:
        self._model = model
        self._kernels = kernels
        self._sizes = sizes
        self._capture_sizes = sizes.capture_sizes
        self._graphs: dict[_GraphShape, tuple[ForwardBatch, Step]] = {}
        self._largest_shape: _GraphShape | None = None  # A GPU's warm-up captures it first.
        self._max_size = max(sizes.capture_sizes, default=0)
        device = kernels.device.torch_device
        # The input ids, LoRA indices, spans and block tables lie end to end, so that one copy uploads them all.
        _, _, tables_start = self._input_boundaries(_GraphShape(self._max_size, self._max_size, 1))
        num_blocks = min(self._max_size, sizes.max_num_seqs) * sizes.max_blocks_per_seq
        table_size = max(num_blocks, _STATE_ENTRIES_PER_TOKEN * self._max_size)
        num_ints = tables_start + sizes.num_kv_cache_groups * table_size
        self._input_buffer = torch.zeros(num_ints, dtype=torch.int32, device=device)
        self._hidden_states = None
        if sizes.input_hidden_size is not None:
            self._hidden_states = torch.zeros(self._max_size, sizes.input_hidden_size, device=device)
        self._mrope_positions = None
        if sizes.has_mrope:
            self._mrope_positions = torch.zeros(self._max_size, 3, dtype=torch.int32, device=device)
        self._output_buffer: torch.Tensor | None = None

    def prepare(self, inputs: InputBatch) -> tuple[ForwardBatch, Step] | None:
        """Returns the batch that now holds these inputs, and the call that runs it, or None if it must run eagerly.

        That call returns the hidden states of all the rows, whichever of them the step needs.
        """
        shape = self._shape_for(inputs)
        if shape is None:
            return None
        self._upload(inputs, shape)
        if shape not in self._graphs:
            try:
                self._graphs[shape] = self._capture(shape)
            except CaptureRefused as reason:
                log.info(f"This model's steps run eagerly. They cannot be captured for replay, as {reason}.")
                self._capture_sizes = ()
                return None
        return self._graphs[shape]

    def forget_graphs(self) -> None:
        """Each is captured again when a step next needs it."""
        self._largest_shape = next(iter(self._graphs), None)
        self._graphs.clear()

    def capture_largest_again(self) -> None:
        """The other graphs fit in its memory only if it comes first. It runs on empty spans, and so writes no KV."""
        if self._largest_shape:
            self._input_buffer.zero_()
            self._graphs[self._largest_shape] = self._capture(self._largest_shape)

    def _shape_for(self, inputs: InputBatch) -> _GraphShape | None:
        if inputs.outputs is not None and not self._kernels.captures_prefill:
            return None
        if not inputs.prompts.fits_a_graph:
            return None
        index = bisect.bisect_left(self._capture_sizes, len(inputs.input_ids))
        if index == len(self._capture_sizes):
            return None
        size = self._capture_sizes[index]
        if len(inputs.spans) == len(inputs.input_ids):
            return _GraphShape(size, num_spans=size, max_query_len=1)
        return _GraphShape(size, num_spans=min(size, self._sizes.max_num_seqs), max_query_len=size)

    def _input_boundaries(self, shape: _GraphShape) -> tuple[int, int, int]:
        """Returns where the LoRA indices, the spans and the block tables start in the input buffer."""
        spans_start = 2 * shape.num_tokens
        return shape.num_tokens, spans_start, spans_start + 4 * self._sizes.num_kv_cache_groups * shape.num_spans

    def _upload(self, inputs: InputBatch, shape: _GraphShape) -> None:
        num_tokens = len(inputs.input_ids)
        lora_start, spans_start, tables_start = self._input_boundaries(shape)
        tables = flat_tables(inputs)
        buffer = np.zeros(tables_start + len(tables), np.int32)
        buffer[:num_tokens] = inputs.input_ids
        buffer[lora_start : lora_start + num_tokens] = inputs.lora_indices
        padded_spans = buffer[spans_start:tables_start].reshape(-1, shape.num_spans, 4)
        padded_spans[:, :, 0] = num_tokens
        for group, spans in enumerate(attention_spans(inputs, inputs.spans) + recurrent_spans(inputs)):
            padded_spans[group, : len(spans)] = spans
        buffer[tables_start:] = tables
        self._kernels.device.upload_into(self._input_buffer[: len(buffer)], buffer)
        if self._mrope_positions is not None:
            positions = inputs.prompts.mrope_positions
            if positions is None:
                positions = row_positions(inputs.spans)[:, None].repeat(3, axis=1)
            self._kernels.device.upload_into(self._mrope_positions[:num_tokens], positions)

    def _capture(self, shape: _GraphShape) -> tuple[ForwardBatch, Step]:
        input_ids, lora_indices, spans, block_tables = self._input_buffer.tensor_split(self._input_boundaries(shape))
        group_spans = spans.view(-1, shape.num_spans, 4)
        attn_metadata = [AttentionMetadata(each, block_tables, shape.max_query_len) for each in group_spans]
        batch = ForwardBatch(
            input_ids=input_ids,
            lora_indices=lora_indices,
            attn_metadata=attn_metadata,
            output_attn_metadata=attn_metadata,
            hidden_states=None if self._hidden_states is None else self._hidden_states[: shape.num_tokens],
            mrope_positions=None if self._mrope_positions is None else self._mrope_positions[: shape.num_tokens],
        )
        return batch, self._kernels.capture(partial(self._forward, batch))

    def _forward(self, batch: ForwardBatch) -> torch.Tensor:
        # These copies have no plans, so the kernels that make plans are part of every capture.
        attn_metadata = [replace(metadata) for metadata in batch.attn_metadata]
        batch = replace(batch, attn_metadata=attn_metadata, output_attn_metadata=attn_metadata)
        hidden_states = self._model.forward(batch)
        if not self._kernels.captures_prefill:
            return hidden_states
        # If each of the many large graphs kept an output of its own, they would take a gigabyte together.
        if self._output_buffer is None:
            self._output_buffer = hidden_states.new_empty(self._max_size, hidden_states.shape[1])
        return self._output_buffer[: len(hidden_states)].copy_(hidden_states)
