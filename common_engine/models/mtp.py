"""Multi-token prediction: one more decoder layer, which a checkpoint ships to predict the token after the next."""

import torch

from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.linear import ReplicatedLinear
from common_engine.models.llama import LlamaForCausalLM


class MTPHead:
    """It shares the target model's embedding and LM head. Its layer runs once for each draft token, as in vLLM."""

    def __init__(
        self,
        ctx: ModelContext,
        target: LlamaForCausalLM,
        *,
        enorm: str,
        hnorm: str,
        eh_proj: str,
        layer: str,
        norm: str,
    ) -> None:
        """The keyword arguments are the checkpoint's names for its parts."""
        hidden_size = ctx.config.hidden_size
        self._kernels = ctx.kernels
        self._target = target
        self._enorm = target.build_norm(ctx, enorm)
        self._hnorm = target.build_norm(ctx, hnorm)
        self._eh_proj = ReplicatedLinear(ctx, eh_proj, 2 * hidden_size, hidden_size)
        self._layer = target.build_layer(ctx, layer, 0)
        self._norm = target.build_norm(ctx, norm)

    def combine_hidden_states(self, target_hidden_states: torch.Tensor) -> torch.Tensor:
        return self._target.norm(target_hidden_states)

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        assert batch.hidden_states is not None
        embeddings = self._enorm(self._target.embed_tokens(batch.input_ids))
        hidden_states = self._eh_proj(self._kernels.concat([embeddings, self._hnorm(batch.hidden_states)]), batch)
        hidden_states, batch = self._layer.forward(hidden_states, batch)
        return batch.select_outputs(self._norm(hidden_states))

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._target.lm_head(hidden_states)
