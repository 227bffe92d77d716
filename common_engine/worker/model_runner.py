"""Runs steps through this process's part of the model. It reads nothing back but each step's outcome."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch

from common_engine.distributed.device import Step
from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import AttentionMetadata, Kernels, PagedAttention
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.sampling.sampler import Sampler
from common_engine.worker.graph_runner import GraphRunner
from common_engine.worker.input_batch import InputBatch, split_short_spans


class Model(Protocol):
    incoming_size: int | None  # of the hidden state that it takes beside each token

    def forward(self, batch: ForwardBatch, attention: PagedAttention, rotary: torch.Tensor) -> torch.Tensor:
        """Stores every token's KV. Returns the hidden states: in the last stage, only those of `batch.output_rows`."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class ModelRunner:
    _hidden: torch.Tensor  # of the last forward
    _drawn: torch.Tensor  # by the last draw

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        attention: PagedAttention,
        rotary: torch.Tensor,
        peers: ProcessGroup,
        replay_sizes: Sequence[int],
        blocks_per_sequence: int,
    ) -> None:
        self._device, self._peers, self._split = kernels.device, peers, peers.split
        self._short_run = kernels.max_decode_query_len
        self._forward = partial(model.forward, attention=attention, rotary=rotary)
        self._incoming_size = model.incoming_size
        self._replays = GraphRunner(kernels, self._forward, replay_sizes, blocks_per_sequence, self._incoming_size)
        self._sampler = Sampler(kernels, model.logits)

    @torch.inference_mode()
    def forward(self, inputs: InputBatch) -> None:
        rows = len(inputs.tokens)
        self._hidden_state_rows = inputs.hidden_state_rows
        batch, run = self._replays.load(inputs) or self._load_eagerly(inputs)
        if inputs.carried is not None:
            into, draws = self._device.upload(inputs.carried)
            # A draw that has failed is -1, and what follows it is thrown away.
            batch.tokens.index_copy_(0, into, self._drawn.index_select(0, draws).clamp_(min=0))
        if batch.hidden is not None and inputs.hidden is not None:
            self._device.upload_into(batch.hidden[:rows], inputs.hidden)
        elif batch.hidden is not None and not self._split.is_first:
            self._peers.take_over(batch.hidden[:rows])
        self._hidden = run()
        if not self._split.is_last:
            self._peers.pass_on(self._hidden[:rows])

    @torch.inference_mode()
    def sample(self, orders: SamplingMetadata) -> Callable[[], SamplerOutput]:
        outcome = self._sampler.sample(orders, self._hidden)
        self._drawn = outcome[0]
        if rows := self._hidden_state_rows:  # as a copy, since the next step may overwrite them
            if rows == list(range(len(rows))):
                outcome.append(self._hidden[: len(rows)].clone())
            else:
                outcome.append(self._hidden.index_select(0, self._device.upload(np.array(rows))))
        return self._device.download(outcome)

    def settle(self) -> None:
        self._device.synchronize()

    def _load_eagerly(self, inputs: InputBatch) -> tuple[ForwardBatch, Step]:
        upload, size = self._device.upload, self._incoming_size
        tokens, tables = upload(inputs.tokens), upload(inputs.block_tables)
        runs = output_runs = AttentionMetadata(upload(split_short_spans(inputs.spans, self._short_run)), tables)
        if inputs.outputs:
            output_runs = AttentionMetadata(upload(split_short_spans(inputs.outputs[1], self._short_run)), tables)
        hidden = None if size is None else tokens.new_zeros(len(tokens), size, dtype=torch.float32)
        output_rows = upload(inputs.outputs[0]) if inputs.outputs else None
        batch = ForwardBatch(tokens, upload(inputs.slots), runs, output_rows, output_runs, hidden)
        return batch, partial(self._forward, batch)
