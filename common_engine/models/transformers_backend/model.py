"""Runs transformers' own module for a model, with Baton's attention and linear layers in it."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from common_engine.checkpoint.files import Checkpoint
from common_engine.kernels.interface import AttentionMetadata
from common_engine.kernels.reference.backend import ReferenceKernels
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.transformers_backend import compilation
from common_engine.models.transformers_backend.capture_check import find_capture_obstacle
from common_engine.models.transformers_backend.inspection import SEE_DOCS, UnsupportedModel, errors_as_unsupported
from common_engine.models.transformers_backend.layers import (
    ATTENTION_IMPLEMENTATION,
    ForwardContext,
    LinearModule,
    forward_context,
)
from common_engine.models.transformers_backend.loading import load_module
from common_engine.support.errors import StartupError, first_line

log = logging.getLogger("baton.engine")

_CHECK_NUM_TOKENS = 8
# The chunks have one token and several, because torch.compile makes different code for those.
_CHECK_CHUNK_BOUNDARIES = (0, 4, 7, _CHECK_NUM_TOKENS)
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
        self._config = ctx.config
        self._attention_layers = _build_attention_layers(ctx)
        try:
            self._module = load_module(ctx, checkpoint)
            linear_modules = [each for each in self._module.modules() if isinstance(each, LinearModule)]
            self._linear_modules = sorted(linear_modules, key=lambda each: each.index)
            with errors_as_unsupported("it fails on Baton's layers"), torch.inference_mode():
                self._switch_to_paged_attention(ctx)
                # The CPU replays only its own C++ kernels, and no torch operations.
                ctx.requires_eager = ctx.requires_eager or not ctx.kernels.is_async or not self._can_be_captured(ctx)
                if not ctx.requires_eager and compilation.is_worthwhile(ctx.device):
                    self._compile(ctx)
        except UnsupportedModel as error:
            raise StartupError(f"Cannot serve {checkpoint.source.model}: {error}") from None

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        return self._run_decoder(self._decoder, batch, self._attention_layers)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Runs the whole module, because many scale or cap their logits. Its decoder only returns `hidden_states`."""
        self._decoder_output.last_hidden_state = hidden_states[None]
        input_ids = hidden_states.new_zeros(1, len(hidden_states), dtype=torch.long)
        logits: torch.Tensor = self._module(input_ids=input_ids).logits[0]
        return logits.float().contiguous()

    def _call_module(self, input_ids: torch.Tensor, positions: torch.Tensor) -> Any:
        return self._decoder_forward(input_ids=input_ids, position_ids=positions, use_cache=False)

    def _eager_decoder(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        hidden_states: torch.Tensor = self._call_module(input_ids, positions).last_hidden_state[0]
        return hidden_states

    def _run_decoder(
        self, decoder: compilation.Decoder, batch: ForwardBatch, attention_layers: list[Attention]
    ) -> torch.Tensor:
        # The rows that pad a captured batch belong to no sequence, and must still lie within a table of positions.
        positions = batch.compute_positions().clamp(0, self._config.max_position_embeddings - 1)
        with self._forward_context(batch, attention_layers):
            hidden_states = decoder(batch.input_ids.long()[None], positions[None])
        return batch.select_outputs(hidden_states)

    @contextlib.contextmanager
    def _forward_context(
        self, batch: ForwardBatch, attention_layers: list[Attention], *, is_dry_run: bool = False
    ) -> Iterator[None]:
        context = ForwardContext(self._config, batch, attention_layers, self._linear_modules, is_dry_run)
        reset_token = forward_context.set(context)
        try:
            yield
        finally:
            forward_context.reset(reset_token)
        if context.num_layers_done != self._config.num_layers:
            raise UnsupportedModel(
                f"only {context.num_layers_done} of its {self._config.num_layers} layers have attention to page. "
                f"{SEE_DOCS}"
            )

    def _dry_run(self, batch: ForwardBatch) -> Any:
        with self._forward_context(batch, self._attention_layers, is_dry_run=True):
            return self._call_module(batch.input_ids.long()[None], batch.compute_positions()[None])

    def _switch_to_paged_attention(self, ctx: ModelContext) -> None:
        """Compares the result with the module's own attention, to find any state, bias or window that paging loses."""
        checks = self._prepare_checks(self._check_input_ids(ctx))

        decoder: Any = self._module.get_decoder()
        self._decoder_forward = decoder.forward
        self._decoder: compilation.Decoder = self._eager_decoder
        self._module.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        _fix_rope_frequencies(self._module)
        # `compute_logits` puts its own input in this, so it needs nothing that a replayed step would fail to refresh.
        self._decoder_output = self._dry_run(self._check_batches(ctx)[0])
        decoder.forward = lambda *_, **__: self._decoder_output

        for check in checks:
            if not _is_close(self._paged_logits(ctx, self._decoder, check.sliding_windows), check.expected_logits):
                raise UnsupportedModel(check.error_message)

    def _can_be_captured(self, ctx: ModelContext) -> bool:
        for batch in self._check_batches(ctx):
            if obstacle := find_capture_obstacle(partial(self._dry_run, batch), ctx.device):
                log.info(f"This model runs eagerly, with no CUDA graphs or torch.compile. In its module, {obstacle}.")
                return False
        return True

    def _compile(self, ctx: ModelContext) -> None:
        log.info("Compiling the model with torch.compile. --enforce-eager skips this.")
        windows = self._config.sliding_windows
        expected_logits = self._paged_logits(ctx, self._eager_decoder, windows)
        try:
            logits = self._paged_logits(ctx, compilation.compiling(self._eager_decoder), windows)
        except Exception as error:
            log.warning(f"Going on without torch.compile, which failed: {first_line(error)}")
            return
        if _is_close(logits, expected_logits):
            self._decoder = compilation.precompiled(self._eager_decoder)
        else:
            log.warning("Going on without torch.compile, which changed the model's logits.")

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

    def _paged_logits(self, ctx: ModelContext, decoder: compilation.Decoder, windows: tuple[int, ...]) -> torch.Tensor:
        """Runs the tokens in chunks, so that each knows the earlier ones only through the KV cache."""
        attention = tuple(
            dataclasses.replace(self._config.attention_of(index), window=window) for index, window in enumerate(windows)
        )
        config = dataclasses.replace(self._config, attention=attention, kv_cache_dtype="float32")
        layout = BlockLayout(config, _CHECK_BLOCK_SIZE, is_single_group=True)
        ctx = dataclasses.replace(ctx, config=config, block_layout=layout, cache_layers=[], rotary_embeddings=[])
        attention_layers = _build_attention_layers(ctx)
        kv_cache = torch.zeros(1, layout.block_bytes, dtype=torch.uint8, device=ctx.device)
        ctx.bind_kv_cache(ReferenceKernels("float32"), kv_cache, _CHECK_NUM_TOKENS)
        batches = self._check_batches(ctx)
        return torch.cat([self.compute_logits(self._run_decoder(decoder, each, attention_layers)) for each in batches])

    def _check_input_ids(self, ctx: ModelContext) -> torch.Tensor:
        arbitrary_ids = 61 * torch.arange(1, _CHECK_NUM_TOKENS + 1, dtype=torch.int32, device=ctx.device)
        return arbitrary_ids % self._config.vocab_size

    def _check_batches(self, ctx: ModelContext) -> list[ForwardBatch]:
        input_ids = self._check_input_ids(ctx)
        batches = []
        for start, end in itertools.pairwise(_CHECK_CHUNK_BOUNDARIES):
            chunk = input_ids[start:end]
            spans = chunk.new_tensor([[0, len(chunk), start, 0]])
            metadata = [AttentionMetadata(spans, block_tables=chunk.new_zeros(1), max_query_len=len(chunk))]
            batch = ForwardBatch(
                input_ids=chunk,
                lora_indices=torch.zeros_like(chunk),
                attn_metadata=metadata,
                output_attn_metadata=metadata,
            )
            batches.append(batch)
        return batches


def _is_close(logits: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((logits - expected).std(1).mean() <= _CHECK_TOLERANCE * expected.std(1).mean())


def _fix_rope_frequencies(module: torch.nn.Module) -> None:
    """Stops dynamic RoPE and LongRoPE from reading each step's positions, which a CUDA graph cannot do on the host.

    The context ends where they would begin to scale, so their frequencies never change.
    """
    for layer in module.modules():
        if getattr(layer, "rope_type", None) in ("dynamic", "longrope"):
            vars(layer)["rope_type"] = "default"


def _build_attention_layers(ctx: ModelContext) -> list[Attention]:
    """The layers have no RoPE, because transformers' module applies its own."""
    return [Attention(ctx, layer_index, rotary_emb=None) for layer_index in range(ctx.config.num_layers)]
