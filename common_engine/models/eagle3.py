"""An EAGLE-3 head: Llama layers that work from several of the target model's layers, with an LM head of their own."""

from collections.abc import Collection

import torch

from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.layers.vocab_parallel_embedding import VocabParallelEmbedding
from common_engine.models.eagle import build_llama_layer
from common_engine.models.interfaces import SupportsDraftHeads
from common_engine.models.llama import LlamaMLP
from common_engine.support.errors import StartupError


class Eagle3FirstLayer:
    """Its attention takes the token's embedding and the hidden state side by side."""

    def __init__(self, ctx: ModelContext, prefix: str) -> None:
        config = ctx.config
        options = config.hf_config
        hidden_size = config.hidden_size
        bias = options["attention_bias"]
        self._kernels = ctx.kernels
        self._norm_before_residual = options.get("norm_before_residual", False)
        self._input_layernorm = RMSNorm(ctx, f"{prefix}.input_layernorm", hidden_size)
        self._hidden_norm = RMSNorm(ctx, f"{prefix}.hidden_norm", hidden_size)
        self._qkv_proj = QKVParallelLinear(ctx, f"{prefix}.self_attn", input_size=2 * hidden_size, bias=bias)
        self._attn = Attention(ctx, 0, rotary_emb=RotaryEmbedding(config.head_dim, options["rope_parameters"]))
        self._o_proj = RowParallelLinear(
            ctx, f"{prefix}.self_attn.o_proj", config.num_heads * config.head_dim, hidden_size, bias=bias
        )
        self._post_attention_layernorm = RMSNorm(ctx, f"{prefix}.post_attention_layernorm", hidden_size)
        self._mlp = LlamaMLP(ctx, f"{prefix}.mlp", bias=options["mlp_bias"])

    def forward(self, embeddings: torch.Tensor, hidden_states: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        normalized = self._hidden_norm(hidden_states)
        qkv = self._qkv_proj(self._kernels.concat([self._input_layernorm(embeddings), normalized]), batch)
        residual = normalized if self._norm_before_residual else self._kernels.copy(hidden_states)
        hidden_states = self._o_proj(self._attn(qkv, batch), batch, residual=residual)
        return self._mlp.forward(hidden_states, batch, norm=self._post_attention_layernorm, residual=hidden_states)


class Eagle3Head:
    """It uses the target model's embedding or LM head only if its checkpoint has none."""

    def __init__(
        self, ctx: ModelContext, weight_names: Collection[str], target: SupportsDraftHeads, num_aux_layers: int
    ) -> None:
        config = ctx.config
        self._hidden_size = config.hidden_size
        self._vocab_size = config.vocab_size
        self._target = target
        self._embed_tokens = target.embed_tokens
        if "embed_tokens.weight" in weight_names:
            self._embed_tokens = VocabParallelEmbedding(ctx, "embed_tokens")
        aux_size = num_aux_layers * config.hidden_size
        self._input_norm = RMSNorm(ctx, "input_norm", aux_size) if config.hf_config.get("norm_before_fc") else None
        self._fc = ReplicatedLinear(ctx, "fc", aux_size, config.hidden_size, bias="fc.bias" in weight_names)
        is_original_layout = any(name.startswith("midlayer.") for name in weight_names)
        self._first_layer = Eagle3FirstLayer(ctx, "midlayer" if is_original_layout else "layers.0")
        self._later_layers = [build_llama_layer(ctx, layer_index) for layer_index in range(1, config.num_layers)]
        self._norm = RMSNorm(ctx, "norm", config.hidden_size)
        draft_vocab_size = config.hf_config.get("draft_vocab_size") or config.vocab_size
        self._lm_head = None
        if draft_vocab_size != config.vocab_size or "lm_head.weight" in weight_names:
            self._lm_head = ReplicatedLinear(ctx, "lm_head", config.hidden_size, draft_vocab_size)
        self._target_ids = None
        if draft_vocab_size != config.vocab_size:
            self._target_ids = _read_target_ids(ctx, draft_vocab_size)

    def combine_hidden_states(self, target_hidden_states: torch.Tensor) -> torch.Tensor:
        aux_hidden_states = target_hidden_states[:, self._hidden_size :].contiguous()
        return self._fc(aux_hidden_states, None, norm=self._input_norm)

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        assert batch.hidden_states is not None
        hidden_states = self._first_layer.forward(self._embed_tokens(batch.input_ids), batch.hidden_states, batch)
        for layer in self._later_layers:
            hidden_states, batch = layer.forward(hidden_states, batch)
        return batch.select_outputs(hidden_states)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self._lm_head is None:
            return self._target.lm_head(hidden_states, norm=self._norm)
        logits = self._lm_head(hidden_states, None, norm=self._norm)
        if self._target_ids is None:
            return logits
        # The logits go to the target model's ids, so that each token gets the same sampling noise in both.
        all_logits = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return all_logits.index_copy_(1, self._target_ids, logits)


def _read_target_ids(ctx: ModelContext, draft_vocab_size: int) -> torch.Tensor:
    """Returns the target model's id for each token of the head. The checkpoint stores the differences."""
    vocab_size = ctx.config.vocab_size
    target_ids = ctx.weights.read_indices("d2t", draft_vocab_size, limit=vocab_size) + torch.arange(draft_vocab_size)
    if target_ids.max() >= vocab_size:
        raise StartupError(f"The EAGLE-3 head's d2t names tokens past the model's {vocab_size}. Choose another head.")
    return target_ids.to(ctx.device)
