"""A model of no native family: transformers' own module, with Baton's attention and linear layers plugged in."""

import dataclasses
from typing import Any

import torch

from common_engine.checkpoint import Checkpoint
from common_engine.errors import StartupError
from common_engine.kernels.interface import Batch, PagedAttention, Runs
from common_engine.kernels.pages import PageLayout
from common_engine.kernels.reference import ReferenceAttention
from common_engine.models.config import ModelConfig
from common_engine.models.hosted.inspection import ADVICE, Unfit, refusing
from common_engine.models.hosted.loading import load_module
from common_engine.models.hosted.plugs import PAGED_ATTENTION, Pass, current_pass
from common_engine.models.rope import rotary_table
from common_engine.models.weights import Weights

_TRIAL_TOKENS, _TRIAL_BLOCK = 8, 16
# Of the logits' spread. Activations that are rounded to 16 bits come to about a hundredth.
_TRIAL_TOLERANCE = 0.05


class HostedModel:
    """A step's runs lie end to end, as if they were one sequence with odd positions."""

    incoming_size: int | None = None

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        self._config = config
        try:
            self._module = load_module(checkpoint, getattr(torch, config.dtype), weights)
            with refusing("it fails on Baton's layers"), torch.inference_mode():
                self._take_over(weights.place)
        except Unfit as error:
            raise StartupError(f"Cannot serve {checkpoint.source.model}: {error}") from None

    def forward(self, batch: Batch, attention: PagedAttention) -> torch.Tensor:
        spans, rows = batch.runs.spans, torch.arange(len(batch.tokens), device=batch.tokens.device)
        runs = torch.searchsorted(spans[:, 0].long().contiguous(), rows, right=True) - 1
        positions = rows + (spans[:, 2] - spans[:, 0]).index_select(0, runs)
        reset = current_pass.set(own := Pass(self._config, batch, attention))
        try:
            self._output = self._body(
                input_ids=batch.tokens.long()[None], position_ids=positions[None], use_cache=False
            )
        finally:
            current_pass.reset(reset)
        if own.layers_done != self._config.layers:
            raise Unfit(f"only {own.layers_done} of its {self._config.layers} layers have attention to page. {ADVICE}")
        hidden: torch.Tensor = self._output.last_hidden_state[0]
        return hidden if batch.output_rows is None else hidden.index_select(0, batch.output_rows)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Through the whole module, since many scale or cap their logits. Its body only hands over `hidden`."""
        self._output.last_hidden_state = hidden[None]
        logits: torch.Tensor = self._module(input_ids=hidden.new_zeros(1, len(hidden), dtype=torch.long)).logits[0]
        return logits.float().contiguous()

    def _take_over(self, place: torch.device) -> None:
        """Checks the result against the module's own attention, to show any state or bias that paging loses."""
        config = self._config
        tokens = torch.arange(1, _TRIAL_TOKENS + 1, dtype=torch.int32, device=place) * 61 % config.vocab_size
        wanted = self._module(input_ids=tokens.long()[None], use_cache=False).logits[0].float()

        decoder: Any = self._module.get_decoder()
        self._body, decoder.forward = decoder.forward, lambda *_, **__: self._output
        self._module.set_attn_implementation(PAGED_ATTENTION)
        layout = dataclasses.replace(PageLayout.of(config, _TRIAL_BLOCK), dtype="float32")
        pool = torch.zeros(1, layout.block_bytes, dtype=torch.uint8, device=place)
        rotary = torch.from_numpy(rotary_table(None, config.head_size, _TRIAL_TOKENS)).to(place)
        attention, got = ReferenceAttention(layout, config.heads, pool, rotary), []
        for start, chunk in ((0, tokens[:-3]), (_TRIAL_TOKENS - 3, tokens[-3:])):
            runs = Runs(chunk.new_tensor([[0, len(chunk), start, 0]]), chunk.new_zeros(1))
            got.append(
                self.logits(self.forward(Batch(chunk, torch.zeros_like(chunk), runs, None, runs, None), attention))
            )
        if not (torch.cat(got) - wanted).std(1).mean() <= _TRIAL_TOLERANCE * wanted.std(1).mean():
            raise Unfit(f"its results change with paged attention, so it needs more than keys and values. {ADVICE}")
