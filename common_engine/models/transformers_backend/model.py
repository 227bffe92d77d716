"""Runs transformers' own module for a model, with Baton's attention and linear layers in it."""

import dataclasses
from typing import Any, NamedTuple

import torch

from common_engine.checkpoint.files import Checkpoint
from common_engine.kernels.interface import AttentionMetadata
from common_engine.kernels.reference.backend import ReferenceKernels
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.transformers_backend.inspection import SEE_DOCS, UnsupportedModel, errors_as_unsupported
from common_engine.models.transformers_backend.layers import ATTENTION_IMPLEMENTATION, ForwardContext, forward_context
from common_engine.models.transformers_backend.loading import load_module
from common_engine.support.errors import StartupError

_CHECK_NUM_TOKENS = 8
_CHECK_FIRST_CHUNK = 5
_CHECK_WINDOW = 3
_CHECK_BLOCK_SIZE = 16
# This is a share of the logits' standard deviation. Rounding activations to 16 bits comes to about 0.01.
_CHECK_TOLERANCE = 0.05
_NEEDS_MORE_STATE = f"its results change with paged attention, so it needs more than keys and values. {SEE_DOCS}"
_IGNORES_WINDOWS = (
    "transformers' module does not apply sliding_window in the layers that its config.json implies. "
    "If the model has no window, remove that key."
)


class _StartupCheck(NamedTuple):
    """Logits from the module's own attention, which paged attention must reproduce with these windows."""

    sliding_windows: tuple[int, ...]
    expected_logits: torch.Tensor
    error_message: str


class TransformersModel:
    """The module sees a batch as a single sequence, whose positions jump wherever a real sequence starts."""

    def __init__(self, ctx: ModelContext, checkpoint: Checkpoint) -> None:
        ctx.requires_eager = True  # transformers' code between the kernels may not be fit to capture.
        self._config = ctx.config
        self._attention_layers = _build_attention_layers(ctx)
        try:
            self._module = load_module(ctx, checkpoint)
            with errors_as_unsupported("it fails on Baton's layers"), torch.inference_mode():
                self._switch_to_paged_attention(ctx)
        except UnsupportedModel as error:
            raise StartupError(f"Cannot serve {checkpoint.source.model}: {error}") from None

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        return self._run_decoder(batch, self._attention_layers)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Runs the whole module, because many scale or cap their logits. Its decoder only returns `hidden_states`."""
        self._decoder_output.last_hidden_state = hidden_states[None]
        input_ids = hidden_states.new_zeros(1, len(hidden_states), dtype=torch.long)
        logits: torch.Tensor = self._module(input_ids=input_ids).logits[0]
        return logits.float().contiguous()

    def _run_decoder(self, batch: ForwardBatch, attention_layers: list[Attention]) -> torch.Tensor:
        context = ForwardContext(self._config, batch, attention_layers)
        reset_token = forward_context.set(context)
        try:
            self._decoder_output = self._decoder_forward(
                input_ids=batch.input_ids.long()[None], position_ids=batch.compute_positions()[None], use_cache=False
            )
        finally:
            forward_context.reset(reset_token)
        if context.num_layers_done != self._config.num_layers:
            raise UnsupportedModel(
                f"only {context.num_layers_done} of its {self._config.num_layers} layers have attention to page. "
                f"{SEE_DOCS}"
            )
        return batch.select_outputs(self._decoder_output.last_hidden_state[0])

    def _switch_to_paged_attention(self, ctx: ModelContext) -> None:
        """Compares the result with the module's own attention, to find any state, bias or window that paging loses."""
        arbitrary_ids = 61 * torch.arange(1, _CHECK_NUM_TOKENS + 1, dtype=torch.int32, device=ctx.device)
        input_ids = arbitrary_ids % self._config.vocab_size
        checks = self._prepare_checks(input_ids)

        decoder: Any = self._module.get_decoder()
        self._decoder_forward = decoder.forward
        decoder.forward = lambda *_, **__: self._decoder_output
        self._module.set_attn_implementation(ATTENTION_IMPLEMENTATION)

        for check in checks:
            error = self._paged_logits(ctx, input_ids, check.sliding_windows) - check.expected_logits
            if not error.std(1).mean() <= _CHECK_TOLERANCE * check.expected_logits.std(1).mean():
                raise UnsupportedModel(check.error_message)

    def _prepare_checks(self, input_ids: torch.Tensor) -> list[_StartupCheck]:
        config = self._config
        checks = [_StartupCheck(config.sliding_windows, self._unpaged_logits(input_ids), _NEEDS_MORE_STATE)]
        # Some modules ignore `sliding_window`, and only a window that is shorter than the input can show that.
        window = getattr(self._module.config, "sliding_window", None) or 0
        if _CHECK_WINDOW < window < config.max_position_embeddings:
            short_windows = tuple(_CHECK_WINDOW if layer_window else 0 for layer_window in config.sliding_windows)
            self._module.config.sliding_window = _CHECK_WINDOW
            checks.append(_StartupCheck(short_windows, self._unpaged_logits(input_ids), _IGNORES_WINDOWS))
            self._module.config.sliding_window = window
        return checks

    def _unpaged_logits(self, input_ids: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._module(input_ids=input_ids.long()[None], use_cache=False).logits[0]
        return logits.float()

    def _paged_logits(self, ctx: ModelContext, input_ids: torch.Tensor, windows: tuple[int, ...]) -> torch.Tensor:
        """Runs the tokens in two chunks, so that the second knows the first only through the KV cache."""
        attention = tuple(
            dataclasses.replace(self._config.attention_of(index), window=window) for index, window in enumerate(windows)
        )
        config = dataclasses.replace(self._config, attention=attention, kv_cache_dtype="float32")
        layout = BlockLayout(config, _CHECK_BLOCK_SIZE, is_single_group=True)
        ctx = dataclasses.replace(ctx, config=config, block_layout=layout, cache_layers=[], rotary_embeddings=[])
        attention_layers = _build_attention_layers(ctx)
        kv_cache = torch.zeros(1, layout.block_bytes, dtype=torch.uint8, device=ctx.device)
        ctx.bind_kv_cache(ReferenceKernels("float32"), kv_cache, _CHECK_NUM_TOKENS)
        logits = []
        for start, end in ((0, _CHECK_FIRST_CHUNK), (_CHECK_FIRST_CHUNK, _CHECK_NUM_TOKENS)):
            chunk = input_ids[start:end]
            spans = chunk.new_tensor([[0, len(chunk), start, 0]])
            metadata = [AttentionMetadata(spans, block_tables=chunk.new_zeros(1), max_query_len=len(chunk))]
            batch = ForwardBatch(
                input_ids=chunk,
                lora_indices=torch.zeros_like(chunk),
                attn_metadata=metadata,
                output_attn_metadata=metadata,
            )
            logits.append(self.compute_logits(self._run_decoder(batch, attention_layers)))
        return torch.cat(logits)


def _build_attention_layers(ctx: ModelContext) -> list[Attention]:
    """The layers have no RoPE, because transformers' module applies its own."""
    return [Attention(ctx, layer_index, rotary_emb=None) for layer_index in range(ctx.config.num_layers)]
