"""BERT, and RoBERTa, whose layers XLM-RoBERTa has too. Prompts lie end to end, with no padding."""

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import Activation
from common_engine.layers.activation import Tanh
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import LayerNorm
from common_engine.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from common_engine.layers.vocab_parallel_embedding import VocabParallelEmbedding
from common_engine.layers.weights import LinearShard


def _layer_norm(ctx: ModelContext, prefix: str) -> LayerNorm:
    return LayerNorm(ctx, f"{prefix}.LayerNorm", ctx.config.hidden_size, eps=ctx.config.hf_config["layer_norm_eps"])


class BertLayer:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        config = ctx.config
        size = config.hidden_size
        heads = ctx.parallel.tp_slice(config.num_heads, config.head_dim)
        projections = {f"{prefix}.attention.self.{name}": heads for name in ("query", "key", "value")}
        self.qkv_proj = LinearBase(ctx, LinearShard(projections, ShardSlice.whole(size)), bias=True, narrow_output=True)
        self.attn = Attention(ctx, layer_index, rotary_emb=None)
        self.o_proj = RowParallelLinear(ctx, f"{prefix}.attention.output.dense", size, size, bias=True)
        self.attention_norm = _layer_norm(ctx, f"{prefix}.attention.output")
        activation = Activation(config.hf_config["activation"])
        self.up_proj = ColumnParallelLinear(
            ctx, f"{prefix}.intermediate.dense", size, config.intermediate_size, bias=True, activation=activation
        )
        self.down_proj = RowParallelLinear(ctx, f"{prefix}.output.dense", config.intermediate_size, size, bias=True)
        self.output_norm = _layer_norm(ctx, f"{prefix}.output")
        self.is_last = layer_index == config.num_layers - 1

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        qkv = self.qkv_proj(hidden_states, batch)
        self.attn.store_kv(qkv, batch)
        if self.is_last:
            # A classifier pools only the first token, and needs nothing more of the others than their keys and values.
            hidden_states = batch.select_outputs(hidden_states)
            qkv = batch.select_outputs(qkv)
            batch = batch.outputs_only()
            if not len(hidden_states):
                return hidden_states
        hidden_states = self.o_proj(self.attn.attend(qkv, batch), batch, residual=hidden_states)
        hidden_states = self.attention_norm.in_place(hidden_states)
        hidden_states = self.down_proj(self.up_proj(hidden_states, batch), batch, residual=hidden_states)
        return self.output_norm.in_place(hidden_states)


class BertModel:
    # A classifier has these two layers, with tanh between them.
    classifier_names = ("pooler.dense", "classifier")

    def __init__(self, ctx: ModelContext) -> None:
        config = ctx.config
        options = config.hf_config
        size = config.hidden_size
        self.word_embeddings = VocabParallelEmbedding(ctx, config.embedding_name)
        self.position_embeddings = ctx.read_parameter(
            "embeddings.position_embeddings.weight", options["max_position_embeddings"], size
        )
        self.token_type_embeddings = ctx.read_parameter(
            "embeddings.token_type_embeddings.weight", options["type_vocab_size"], size
        )
        self.embeddings_norm = _layer_norm(ctx, "embeddings")
        self.layers = [BertLayer(ctx, f"encoder.layer.{index}", index) for index in range(config.num_layers)]

    def build_classifier(self, ctx: ModelContext, num_labels: int) -> list[LinearBase]:
        hidden = ShardSlice.whole(ctx.config.hidden_size)
        dense, output = self.classifier_names
        return [
            LinearBase(ctx, LinearShard({dense: hidden}, hidden), bias=True, activation=Tanh()),
            LinearBase(ctx, LinearShard({output: ShardSlice.whole(num_labels)}, hidden), bias=True),
        ]

    def position_ids(self, batch: ForwardBatch) -> torch.Tensor:
        return batch.compute_positions()

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        hidden_states = self.word_embeddings(batch.input_ids)
        hidden_states += self.token_type_embeddings[0 if batch.token_type_ids is None else batch.token_type_ids]
        hidden_states += self.position_embeddings.index_select(0, self.position_ids(batch))
        hidden_states = self.embeddings_norm.in_place(hidden_states)
        for layer in self.layers:
            hidden_states = layer.forward(hidden_states, batch)
        return hidden_states


class RobertaModel(BertModel):
    classifier_names = ("classifier.dense", "classifier.out_proj")

    def __init__(self, ctx: ModelContext) -> None:
        super().__init__(ctx)
        self.pad_token_id: int = ctx.config.hf_config["pad_token_id"]

    def position_ids(self, batch: ForwardBatch) -> torch.Tensor:
        """They count on from the padding token's id. If a text holds that token, its id is its position."""
        is_counted = (batch.input_ids != self.pad_token_id).long()
        num_before = is_counted.cumsum(0) - is_counted
        first_rows = torch.arange(len(is_counted), device=is_counted.device) - batch.compute_positions()
        return self.pad_token_id + is_counted * (num_before - num_before[first_rows] + 1)
