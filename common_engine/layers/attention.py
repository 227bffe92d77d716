"""Causal self-attention over the paged KV cache."""

import torch

from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.rotary_embedding import RotaryEmbedding


class Attention:
    """One layer's attention. Only this class knows where a layer's pages are and which block tables it reads.

    It takes `qkv` as `QKVParallelLinear` returns it. The norms of the queries and keys, RoPE and the write to the KV
    cache run as one kernel. The sliding window comes from the config, because the scheduler must know it too.
    """

    def __init__(
        self,
        ctx: ModelContext,
        layer_index: int,
        *,
        rotary_emb: RotaryEmbedding | None,
        qk_norms: tuple[RMSNormParams, RMSNormParams] | None = None,
        scale: float | None = None,
        logits_soft_cap: float = 0,
    ) -> None:
        """`qk_norms` normalise each head of the queries and of the keys before RoPE.

        `scale` multiplies the scores in place of the usual 1 / sqrt(head_dim), at the cost of a torch operation.
        """
        config = ctx.config
        self.sliding_window = config.sliding_windows[layer_index]
        self.logits_soft_cap = logits_soft_cap
        self.rotary_emb = ctx.share_rotary_embedding(rotary_emb or RotaryEmbedding(config.head_dim, None))
        groups = ctx.kv_cache_groups
        self._group_index = next(index for index, group in enumerate(groups) if layer_index in group.layers)
        # A worker's blocks have pages only for the layers of its own pipeline stage.
        first_local_page = ctx.parallel.shard(config, groups).first_layer
        self._page_index = groups[self._group_index].layers.index(layer_index) - first_local_page
        self._qk_norm = _stack_norms(*qk_norms) if qk_norms else None
        self._query_size = ctx.parallel.tp_slice(config.num_heads, config.head_dim).local_size
        # The kernels always divide the scores by the root of the head size.
        self._query_factor = None if scale is None else scale * config.head_dim**0.5

    def __call__(self, qkv: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        self.store_kv(qkv, batch)
        return self.attend(qkv, batch)

    def store_kv(self, qkv: torch.Tensor, batch: ForwardBatch) -> None:
        """Normalises and rotates the queries and keys in place, and writes the keys and values to the KV cache."""
        batch.paged_attention.rotate_and_store(
            qkv, self._page_index, batch.attn_metadata[self._group_index], self.rotary_emb.cos_sin_cache, self._qk_norm
        )
        if self._query_factor is not None:
            qkv[:, : self._query_size] *= self._query_factor

    def attend(self, qkv: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Returns [num_tokens, num_heads * head_dim] for a `qkv` that has been through `store_kv`."""
        return batch.paged_attention.attend(
            qkv, self._page_index, batch.attn_metadata[self._group_index], self.sliding_window, self.logits_soft_cap
        )


def _stack_norms(q_norm: RMSNormParams, k_norm: RMSNormParams) -> RMSNormParams:
    assert q_norm.eps == k_norm.eps, "The kernel takes one epsilon for both norms."
    return RMSNormParams(torch.stack((q_norm.weight, k_norm.weight)), q_norm.eps)
