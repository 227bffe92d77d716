"""Multi-head latent attention (MLA), with its up projections absorbed into the queries and the output."""

import torch

from common_engine.kernels.interface import AttentionMetadata, Kernels, LatentAttention
from common_engine.kernels.quantization import QuantizedWeight
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.quantization import stack_weights
from common_engine.layers.rotary_embedding import RotaryEmbedding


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
        head_size = mla.qk_nope_head_dim + mla.v_head_dim
        rows = ctx.parallel.tp_slice(ctx.config.num_heads, head_size)
        matrix = ctx.weights.read_matrix(kv_b_prefix, rows.full_size, mla.kv_lora_rank)
        kv_b = stack_weights({kv_b_prefix: matrix[rows.local, :]}, to_int8=False)
        if isinstance(kv_b, QuantizedWeight):
            # The keys' part is used transposed, which would put its scales on the wrong axis.
            kv_b = kv_b.dequantize()
        heads = kv_b.split(head_size)
        self._absorb_queries = ctx.kernels.create_batched_linear([head[: mla.qk_nope_head_dim].T for head in heads])
        self._expand_values = ctx.kernels.create_batched_linear([head[mla.qk_nope_head_dim :] for head in heads])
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
        q_latent = self._absorb_queries(q_nope)  # [num_tokens, num_heads * kv_lora_rank]
        latent_output = self._kernel.attend(q_latent, q_rope, self._page_index, metadata, self._scale, positions)
        return self._expand_values(latent_output)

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
