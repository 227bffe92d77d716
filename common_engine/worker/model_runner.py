"""Runs steps through this process's part of the model. It reads nothing back from the device but the sampled output."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from common_engine.config.model_config import ModelConfig
from common_engine.config.pooler import PoolingMode
from common_engine.distributed.device import Step
from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import Kernels
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.pooler import pool
from common_engine.models.interfaces import Model
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.sampling.sampler import Sampler
from common_engine.worker.eager_batch import EagerBatchBuilder
from common_engine.worker.graph_runner import BufferSizes, GraphRunner
from common_engine.worker.input_batch import InputBatch


class _Placeholders(NamedTuple):
    """The inputs that a step takes from the previous one, without their having been on the host."""

    rows: torch.Tensor
    token_ids: torch.Tensor
    hidden_states: torch.Tensor | None  # A draft head takes its own outputs, from which it sampled those tokens.

    def write_into(self, batch: ForwardBatch) -> None:
        batch.input_ids.index_copy_(0, self.rows, self.token_ids)
        if batch.hidden_states is not None and self.hidden_states is not None:
            batch.hidden_states.index_copy_(0, self.rows, self.hidden_states)


class ModelRunner:
    # These come from the last `forward`, and stay on the device.
    _hidden_states: torch.Tensor
    _hidden_state_rows: list[int]
    # These come from the last `sample`. Under async scheduling they are the next step's input.
    _sampled_token_ids: torch.Tensor

    def __init__(
        self, model: Model, kernels: Kernels, process_group: ProcessGroup, sizes: BufferSizes, config: ModelConfig
    ) -> None:
        self._model = model
        self._device = kernels.device
        self._process_group = process_group
        self._is_first_stage = process_group.layout.is_first
        self._is_last_stage = process_group.layout.is_last
        self._input_hidden_size = sizes.input_hidden_size
        self._graph_runner = GraphRunner(model, kernels, sizes)
        self._eager_batches = EagerBatchBuilder(kernels.device, config.dtype, sizes.block_size, sizes.input_hidden_size)
        num_sampled_seqs = sizes.max_num_seqs if self._is_last_stage and not config.pooler else 0
        self._sampler = Sampler(kernels, model.compute_logits, config.vocab_size, num_sampled_seqs)

    @torch.inference_mode()
    def forward(self, inputs: InputBatch) -> None:
        num_tokens = len(inputs.input_ids)
        # A capture may overwrite the previous step's results, so they are read first.
        placeholders = self._read_placeholders(inputs)
        batch, run_model = self._graph_runner.prepare(inputs) or self._prepare_eager(inputs)
        if batch.hidden_states is not None and inputs.hidden_states is not None:
            self._device.upload_into(batch.hidden_states[:num_tokens], inputs.hidden_states)
        elif batch.hidden_states is not None and not self._is_first_stage:
            self._process_group.recv_from_previous_stage(batch.hidden_states[:num_tokens])
        if placeholders:
            placeholders.write_into(batch)
        self._hidden_state_rows = inputs.hidden_state_rows
        self._hidden_states = run_model()
        if not self._is_last_stage:
            self._process_group.send_to_next_stage(self._hidden_states[:num_tokens])
        elif inputs.outputs and batch.output_indices is None:
            # A graph's shapes are fixed, so it has computed every row.
            output_rows, _ = inputs.outputs
            self._hidden_states = self._hidden_states.index_select(0, self._device.upload(output_rows))

    @torch.inference_mode()
    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        tensors = self._sampler.sample(metadata, self._hidden_states)
        self._sampled_token_ids = tensors[0]
        if self._hidden_state_rows:
            tensors.append(self._copy_hidden_states(self._hidden_state_rows))
        return self._device.download(tensors)

    @torch.inference_mode()
    def pool(self, lengths: list[int], mode: PoolingMode) -> Callable[[], SamplerOutput]:
        if not lengths:
            return self._device.download([self._hidden_states[:0]])
        pooled = pool(self._hidden_states[: sum(lengths)], lengths, mode, self._device)
        # The next step may overwrite the hidden states, of which the result can be a view.
        return self._device.download([self._model.compute_logits(pooled).clone()])

    def synchronize(self) -> None:
        self._device.synchronize()

    def forget_graphs(self) -> None:
        self._graph_runner.forget_graphs()

    @torch.inference_mode()
    def capture_largest_graph_again(self) -> None:
        self._graph_runner.capture_largest_again()

    def _read_placeholders(self, inputs: InputBatch) -> _Placeholders | None:
        if inputs.placeholders is None:
            return None
        placeholder_rows, sampled_rows = self._device.upload(inputs.placeholders)
        # A failed sample is -1, which is no valid input. Whatever is computed after it is thrown away.
        token_ids = self._sampled_token_ids.index_select(0, sampled_rows).clamp_(min=0)
        hidden_states = None if self._input_hidden_size is None else self._hidden_states.index_select(0, sampled_rows)
        return _Placeholders(placeholder_rows, token_ids, hidden_states)

    def _copy_hidden_states(self, rows: list[int]) -> torch.Tensor:
        """Returns a copy of these rows, because the next step may overwrite the originals."""
        if rows == list(range(len(rows))):
            return self._hidden_states[: len(rows)].clone()
        return self._hidden_states.index_select(0, self._device.upload(np.array(rows)))

    def _prepare_eager(self, inputs: InputBatch) -> tuple[ForwardBatch, Step]:
        batch = self._eager_batches.build(inputs)
        return batch, partial(self._model.forward, batch)
