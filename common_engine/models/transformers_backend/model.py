"""A model of no native family: transformers' own module, with Baton's attention and linear layers plugged in."""

import dataclasses
from typing import Any

import torch

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import ModelConfig
from common_engine.kernels.interface import AttentionMetadata, PagedAttention
from common_engine.kernels.reference import ReferenceAttention
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.rotary_embedding import compute_cos_sin_cache
from common_engine.models.transformers_backend.inspection import ADVICE, Unfit, refusing
from common_engine.models.transformers_backend.layers import PAGED_ATTENTION, Pass, current_pass
from common_engine.models.transformers_backend.loading import load_module
from common_engine.models.weights import Weights
from common_engine.support.errors import StartupError

_TRIAL_TOKENS, _TRIAL_WINDOW, _TRIAL_BLOCK = 8, 3, 16
# Of the logits' spread. Activations that are rounded to 16 bits come to about a hundredth.
_TRIAL_TOLERANCE = 0.05
_NEEDS_MORE = f"its results change with paged attention, so it needs more than keys and values. {ADVICE}"
_OTHER_WINDOWS = (
    "transformers' module does not apply sliding_window in the layers that its config.json implies. "
    "If the model has no window, remove that key."
)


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

    def forward(self, batch: ForwardBatch, attention: PagedAttention, rotary: torch.Tensor) -> torch.Tensor:
        return self._run(Pass(self._config, batch, attention, rotary, self._config.windows))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Through the whole module, since many scale or cap their logits. Its body only hands over `hidden`."""
        self._output.last_hidden_state = hidden[None]
        logits: torch.Tensor = self._module(input_ids=hidden.new_zeros(1, len(hidden), dtype=torch.long)).logits[0]
        return logits.float().contiguous()

    def _run(self, own: Pass) -> torch.Tensor:
        batch = own.batch
        spans, rows = batch.runs.spans, torch.arange(len(batch.tokens), device=batch.tokens.device)
        runs = torch.searchsorted(spans[:, 0].long().contiguous(), rows, right=True) - 1
        positions = rows + (spans[:, 2] - spans[:, 0]).index_select(0, runs)
        reset = current_pass.set(own)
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

    def _take_over(self, place: torch.device) -> None:
        """Checks the result against the module's own attention, to show any state, bias or window that paging loses."""
        config, own_config = self._config, self._module.config
        tokens = torch.arange(1, _TRIAL_TOKENS + 1, dtype=torch.int32, device=place) * 61 % config.vocab_size
        trials = [(config.windows, self._own_logits(tokens), _NEEDS_MORE)]
        # Some modules ignore this key, and only a window that the trial outruns can show it.
        if _TRIAL_WINDOW < (window := getattr(own_config, "sliding_window", None) or 0) < config.max_positions:
            own_config.sliding_window, short = _TRIAL_WINDOW, tuple(each and _TRIAL_WINDOW for each in config.windows)
            trials.append((short, self._own_logits(tokens), _OTHER_WINDOWS))
            own_config.sliding_window = window

        decoder: Any = self._module.get_decoder()
        self._body, decoder.forward = decoder.forward, lambda *_, **__: self._output
        self._module.set_attn_implementation(PAGED_ATTENTION)
        for windows, wanted, fault in trials:
            error = self._paged_logits(tokens, windows) - wanted
            if not error.std(1).mean() <= _TRIAL_TOLERANCE * wanted.std(1).mean():
                raise Unfit(fault)

    def _own_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._module(input_ids=tokens.long()[None], use_cache=False).logits[0]
        return logits.float()

    def _paged_logits(self, tokens: torch.Tensor, windows: tuple[int, ...]) -> torch.Tensor:
        """In two steps, so that the second has only the first's KV to go on."""
        config, place = self._config, tokens.device
        layout = dataclasses.replace(PageLayout.of(config, _TRIAL_BLOCK), dtype="float32")
        pool = torch.zeros(1, layout.block_bytes, dtype=torch.uint8, device=place)
        rotary = torch.from_numpy(compute_cos_sin_cache(None, config.head_size, _TRIAL_TOKENS)).to(place)
        attention, logits = ReferenceAttention(layout, config.heads, pool), []
        for start, chunk in ((0, tokens[:-3]), (_TRIAL_TOKENS - 3, tokens[-3:])):
            runs = AttentionMetadata(chunk.new_tensor([[0, len(chunk), start, 0]]), chunk.new_zeros(1))
            batch = ForwardBatch(chunk, torch.zeros_like(chunk), runs, None, runs, None)
            logits.append(self.logits(self._run(Pass(config, batch, attention, rotary, windows))))
        return torch.cat(logits)
