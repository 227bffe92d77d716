"""The embedding and the LM head, of which each tensor-parallel worker holds a range of the vocabulary."""

import torch

from common_engine.kernels.interface import LinearKernel, RMSNormParams
from common_engine.layers.context import ModelContext
from common_engine.layers.quantization import Matrix, stack_weights
from common_engine.support.math import cdiv


class VocabParallelEmbedding:
    def __init__(self, ctx: ModelContext, prefix: str) -> None:
        weight = ctx.weights.read(f"{prefix}.weight", ctx.config.vocab_size, ctx.config.hidden_size)
        self.kernel = _load_vocab_shard(ctx, prefix, weight)
        self._shard_size = _shard_size(ctx)
        self._tp_group = ctx.process_group if ctx.parallel.tp_size > 1 else None

    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        if self._tp_group is None:
            return self.kernel.embed(input_ids)
        embeddings = self.kernel.embed(input_ids % self._shard_size)
        is_on_another_worker = input_ids // self._shard_size != self._tp_group.layout.tp_rank
        embeddings.masked_fill_(is_on_another_worker[:, None], 0)
        return self._tp_group.all_reduce(embeddings)


class LMHead:
    """Turns hidden states into logits. Every tensor-parallel worker gets those of the whole vocabulary."""

    def __init__(self, ctx: ModelContext, prefix: str, *, tied_to: VocabParallelEmbedding | None = None) -> None:
        """A head that is tied to an embedding shares its memory, and reads no weight of its own."""
        self._vocab_size = ctx.config.vocab_size
        self._tp_group = ctx.process_group if ctx.parallel.tp_size > 1 else None
        if tied_to:
            self._kernel = tied_to.kernel
        else:
            weight = ctx.weights.read_matrix(prefix, self._vocab_size, ctx.config.hidden_size)
            self._kernel = _load_vocab_shard(ctx, prefix, weight)

    def __call__(self, hidden_states: torch.Tensor, *, norm: RMSNormParams | None = None) -> torch.Tensor:
        logits = self._kernel(hidden_states, norm=norm)
        if self._tp_group is None:
            return logits
        return self._tp_group.gather_columns(logits, self._vocab_size)


def _shard_size(ctx: ModelContext) -> int:
    return cdiv(ctx.config.vocab_size, ctx.parallel.tp_size)


def _load_vocab_shard(ctx: ModelContext, prefix: str, weight: Matrix) -> LinearKernel:
    if ctx.parallel.tp_size > 1:
        weight = weight[ctx.parallel.padded_tp_slice(ctx.config.vocab_size).local, :]
    return ctx.kernels.create_linear(
        stack_weights({prefix: weight}, quantization=ctx.config.embedding_quantization), None
    )
