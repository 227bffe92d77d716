"""Multi-head latent attention (MLA), with its up projections absorbed into the queries and the output."""

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import (
    AttentionMetadata,
    Kernels,
    LatentAttention,
    LinearKernel,
    LoRAShape,
    LoRAWeights,
)
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.quantization import dequantized
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.layers.weights import LinearShard


class AbsorbedProjection:
    """The projection from the latent vector to every head's key and value, which is never applied to the cache.

    The keys' part multiplies the queries instead, and the values' part the output of attention.
    """

    def __init__(self, ctx: ModelContext, prefix: str) -> None:
        mla = ctx.config.mla
        assert mla
        self._key_dim = mla.qk_nope_head_dim
        self._head_size = mla.qk_nope_head_dim + mla.v_head_dim
        rows = ctx.parallel.tp_slice(ctx.config.num_heads, self._head_size)
        shard = LinearShard({prefix: rows}, ShardSlice.whole(mla.kv_lora_rank))
        # The keys' part is used transposed, which would put a quantised weight's scales on the wrong axis.
        heads = dequantized(shard.read_weights(ctx.weights)[prefix]).split(self._head_size)
        lora_shape = ctx.lora.shape_for(shard) if ctx.lora else None
        self.absorb_queries = _PerHeadLinear(ctx, [head[: self._key_dim].T for head in heads], lora_shape)
        self.expand_values = _PerHeadLinear(ctx, [head[self._key_dim :] for head in heads], lora_shape)
        if ctx.lora and lora_shape:
            ctx.lora.register(shard, self)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        for head, kernels in enumerate(zip(self.absorb_queries.heads, self.expand_values.heads, strict=True)):
            parts: tuple[LoRAWeights | None, ...] = (None, None)
            if adapter:
                lora_b = adapter.lora_b.narrow(0, head * self._head_size, self._head_size)
                key_part = LoRAWeights(lora_b[: self._key_dim].T.contiguous(), adapter.lora_a.T.contiguous())
                parts = (key_part, LoRAWeights(adapter.lora_a, lora_b[self._key_dim :]))
            for kernel, part in zip(kernels, parts, strict=True):
                kernel.set_lora(slot, part)


class _PerHeadLinear:
    """A matrix for each head. The batched kernel takes no adapters, so with a `lora` each head runs by itself."""

    def __init__(self, ctx: ModelContext, weights: list[torch.Tensor], lora: LoRAShape | None) -> None:
        self._batched = None if lora else ctx.kernels.create_batched_linear(weights)
        self.heads: list[LinearKernel] = []
        if lora:
            lora = lora._replace(output_sizes=(len(weights[0]),))
            self.heads = [ctx.kernels.create_linear(weight, None, lora=lora) for weight in weights]

    def __call__(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        if self._batched:
            return self._batched(x)
        pairs = zip(self.heads, x.chunk(len(self.heads), dim=1), strict=True)
        return torch.cat([kernel(part.contiguous(), lora_indices=batch.lora_indices) for kernel, part in pairs], dim=1)


class MLAAttention:
    """The cache holds each position's latent vector and RoPE key, and no head's keys or values are ever computed.

    Prefill is absorbed as decode is, although that takes more arithmetic, so that both give the same bits.
    """

    _kernel: LatentAttention

    def __init__(
        self, ctx: ModelContext, layer_index: int, *, kv_b_prefix: str, rotary_emb: RotaryEmbedding, scale: float
    ) -> None:
        """`kv_b_prefix` names the projection from the latent vector to every head's key and value."""
        mla = ctx.config.mla
        assert mla
        self._mla = mla
        self._kernels = ctx.kernels
        self._scale = scale
        self._rotary_emb = ctx.share_rotary_embedding(rotary_emb)
        self._group_index, self._page_index = ctx.block_layout.place_of(layer_index)
        self._layout = ctx.block_layout.latent_layout(ctx.kv_shard)
        self._num_heads = len(ctx.parallel.tp_range(ctx.config.num_heads))
        self._kv_b_proj = AbsorbedProjection(ctx, kv_b_prefix)
        ctx.cache_layers.append(self)

    def bind_kv_cache(self, kernels: Kernels, kv_cache: torch.Tensor, max_model_len: int) -> None:
        self._kernel = kernels.create_latent_attention(self._layout, self._num_heads, kv_cache, max_model_len)

    def __call__(
        self, q: torch.Tensor, kv: torch.Tensor, batch: ForwardBatch, positions: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns [num_tokens, num_heads * v_head_dim], over the selected `positions` or else over all.

        `q` has every head's part without RoPE, and then every head's RoPE part. `kv` has the normalised latent vector,
        and then the RoPE key. Both RoPE parts are rotated here, in place.
        """
        mla = self._mla
        metadata = batch.attn_metadata[self._group_index]
        rope_dim = mla.qk_rope_head_dim
        q_nope, q_rope = q.split((self._num_heads * mla.qk_nope_head_dim, self._num_heads * rope_dim), dim=1)
        self._rotate(q_rope, rope_dim, metadata)
        self._rotate(kv.narrow(1, mla.kv_lora_rank, rope_dim), rope_dim, metadata)
        self._kernel.store(kv, self._page_index, metadata)
        q_latent = self._kv_b_proj.absorb_queries(q_nope, batch)  # [num_tokens, num_heads * kv_lora_rank]
        latent_output = self._kernel.attend(q_latent, q_rope, self._page_index, metadata, self._scale, positions)
        return self._kv_b_proj.expand_values(latent_output, batch)

    def select_positions(
        self, queries: torch.Tensor, key: torch.Tensor, weights: torch.Tensor, batch: ForwardBatch
    ) -> torch.Tensor:
        """Rotates the indexer's queries and key, stores the key, and returns the positions that score highest."""
        indexer = self._mla.indexer
        assert indexer
        metadata = batch.attn_metadata[self._group_index]
        self._rotate(queries, indexer.head_dim, metadata)
        self._rotate(key, indexer.head_dim, metadata)
        self._kernel.store(key, self._page_index, metadata, self._layout.latent_dim + self._layout.rope_dim)
        return self._kernel.select_positions(queries, weights, self._page_index, metadata, indexer.top_k)

    def _rotate(self, x: torch.Tensor, head_dim: int, metadata: AttentionMetadata) -> None:
        self._kernels.rotate(x, head_dim, metadata, self._rotary_emb.cos_sin_cache)
