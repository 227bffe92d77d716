"""Attention over the paged KV cache."""

from collections.abc import Callable

import torch

from common_engine.kernels.interface import (
    AttentionOptions,
    Kernels,
    MRoPEParams,
    PagedAttention,
    RMSNormParams,
    RopeParams,
)
from common_engine.layers.activation import Scale
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.rotary_embedding import RotaryEmbedding


class Attention:
    """One layer's attention. Only this class knows where a layer's pages are and which block tables it reads.

    It takes `qkv` as `QKVParallelLinear` returns it. The norms of the queries and keys, RoPE and the write to the KV
    cache run as one kernel. The window and the shape come from the config, because the scheduler must know them too.
    """

    _kernel: PagedAttention

    def __init__(
        self,
        ctx: ModelContext,
        layer_index: int,
        *,
        rotary_emb: RotaryEmbedding | None,
        qk_norms: tuple[RMSNormParams, RMSNormParams] | None = None,
        scale: float | None = None,
        position_scale: Callable[[torch.Tensor], torch.Tensor] | None = None,
        logits_soft_cap: float = 0,
        sinks: torch.Tensor | None = None,
        relative_bias: torch.Tensor | None = None,
        is_always_causal: bool = False,
    ) -> None:
        """`qk_norms` normalise each head of the queries and of the keys before RoPE.

        `scale` multiplies the scores in place of the usual 1 / sqrt(head_dim). `position_scale` maps the positions of
        queries to a further factor. `sinks` has a score for each of the model's heads, which joins its softmax.
        `relative_bias` is as in `AttentionOptions`, for all the model's heads. With `is_always_causal`, the layer
        ignores the batch's `context_lens`.
        """
        config = ctx.config.attention_of(layer_index)
        self._config = config
        self.logits_soft_cap = logits_soft_cap
        self.rotary_emb = ctx.share_rotary_embedding(rotary_emb or RotaryEmbedding(0, None))
        cache_layer = layer_index if config.kv_source is None else config.kv_source
        self._group_index, self._page_index = ctx.block_layout.place_of(cache_layer)
        self.layout = ctx.block_layout.page_layout(config, ctx.kv_shard)
        heads = ctx.parallel.tp_slice(ctx.config.num_heads)
        self.num_heads = heads.local_size
        self._sinks = None if sinks is None else sinks[heads.local].clone()
        self._relative_bias = None if relative_bias is None else relative_bias[heads.local].contiguous()
        self._is_always_causal = is_always_causal
        self._qk_norm = _stack_norms(*qk_norms) if qk_norms else None
        # The kernels always divide the scores by the root of the head size.
        self._query_scale = 1.0 if scale is None else scale * config.head_dim**0.5
        self._kernels = ctx.kernels
        # The cache holds keys and values divided by these. The queries and the output make up for that.
        self._key_scale, self._value_scale = (
            ctx.weights.read_kv_scales(cache_layer) if ctx.config.uses_kv_scales else (1.0, 1.0)
        )
        self._query_scale *= self._key_scale
        self._position_scale = position_scale
        self._position_scales: torch.Tensor | None = None
        ctx.cache_layers.append(self)

    def bind_kv_cache(self, kernels: Kernels, kv_cache: torch.Tensor, max_model_len: int) -> None:
        self._kernel = kernels.create_attention(self.layout, self.num_heads, kv_cache, max_model_len)
        if self._position_scale:
            # The table is computed in float64, so that every machine rounds it to the same values.
            scales = self._position_scale(torch.arange(max_model_len, dtype=torch.float64))
            self._position_scales = scales.to(kv_cache.device, torch.float32)

    @property
    def options(self) -> AttentionOptions:
        config = self._config
        return AttentionOptions(
            config.window, config.is_chunked, self.logits_soft_cap, self._sinks, relative_bias=self._relative_bias
        )

    def __call__(self, qkv: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Does both `store_kv` and `attend`, which a GPU fuses in decode."""
        self.before_rope(qkv)
        metadata = batch.attn_metadata[self._group_index]
        rope = self._rope_params(batch)
        output = self._kernel.store_and_attend(qkv, self._page_index, metadata, rope, self._options_for(batch))
        return self._undo_value_scale(output)

    def store_kv(self, qkv: torch.Tensor, batch: ForwardBatch) -> None:
        """Normalises and rotates the queries and keys in place, and writes the keys and values to the KV cache."""
        self.before_rope(qkv)
        metadata = batch.attn_metadata[self._group_index]
        self._kernel.rotate_and_store(qkv, self._page_index, metadata, self._rope_params(batch))

    def attend(self, qkv: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Returns [num_tokens, num_heads * head_dim] for a `qkv` that has been through `store_kv`."""
        metadata = batch.attn_metadata[self._group_index]
        output = self._kernel.attend(qkv, self._page_index, metadata, self._options_for(batch))
        return self._undo_value_scale(output)

    def before_rope(self, qkv: torch.Tensor) -> None:
        """A subclass can change `qkv` in place here."""

    def _options_for(self, batch: ForwardBatch) -> AttentionOptions:
        if batch.context_lens is None or self._is_always_causal:
            return self.options
        return self.options._replace(context_lens=batch.context_lens)

    def _rope_params(self, batch: ForwardBatch) -> RopeParams:
        positions = batch.mrope_positions
        return RopeParams(
            self.rotary_emb.cos_sin_cache,
            self._qk_norm,
            self._query_scale,
            self._position_scales,
            kv_factors=(1 / self._key_scale, 1 / self._value_scale),
            mrope=None if positions is None else MRoPEParams(positions, self.rotary_emb.mrope_axes),
        )

    def _undo_value_scale(self, output: torch.Tensor) -> torch.Tensor:
        return output if self._value_scale == 1 else self._kernels.activate(output, Scale(self._value_scale))


class SharedKVAttention(Attention):
    """Attends to the keys and values that an earlier layer has stored. It takes only the queries."""

    def __init__(
        self,
        ctx: ModelContext,
        layer_index: int,
        *,
        rotary_emb: RotaryEmbedding,
        q_norm: RMSNormParams,
        scale: float,
        is_always_causal: bool,
    ) -> None:
        super().__init__(ctx, layer_index, rotary_emb=rotary_emb, scale=scale, is_always_causal=is_always_causal)
        self._q_norm = RMSNormParams(q_norm.weight.repeat(self.num_heads) * self._query_scale, q_norm.eps)

    def __call__(self, qkv: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        self.store_kv(qkv, batch)
        return self.attend(qkv, batch)

    def store_kv(self, qkv: torch.Tensor, batch: ForwardBatch) -> None:
        head_dim = self._config.head_dim
        self._kernels.normalize(qkv, self._q_norm, group_size=head_dim, out=qkv)
        self._kernels.rotate(qkv, head_dim, batch.attn_metadata[self._group_index], self.rotary_emb.cos_sin_cache)


def _stack_norms(q_norm: RMSNormParams, k_norm: RMSNormParams) -> RMSNormParams:
    assert q_norm.eps == k_norm.eps, "The kernel takes one epsilon for both norms."
    return RMSNormParams(torch.stack((q_norm.weight, k_norm.weight)), q_norm.eps)
