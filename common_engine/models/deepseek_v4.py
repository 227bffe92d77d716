"""DeepSeek-V4: compressed attention, hyper-connections, and first layers whose experts are chosen by the token's id."""

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.activation import SiluAndMulWithClamp
from common_engine.layers.compressed_attention import CompressedAttention, Compressor, rope_first
from common_engine.layers.context import ModelContext
from common_engine.layers.expert_weights import ExpertFormat
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.layers.hyper_connection import HyperConnection
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import LinearBase, ReplicatedLinear, RowParallelLinear
from common_engine.layers.quantization import dequantized
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.layers.weights import LinearShard
from common_engine.models.llama import DecoderLayer, LlamaForCausalLM, LlamaMLP, Sublayer
from common_engine.models.mixtral import SparseMoeBlock

OPTIONAL_FEATURES = ("partial_rope", "mtp")


class DeepseekV4Indexer:
    """Every tensor-parallel worker runs all of it, so that they all choose the same entries."""

    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int, attn: CompressedAttention) -> None:
        config = ctx.config.compressed_attention
        assert config
        num_heads = config.indexer.num_heads
        rows = rope_first(range(num_heads), config.indexer.head_dim, config.rope_dim)
        self.attn = attn
        self.compressor = Compressor(ctx, prefix, layer_index, is_index_key=True)
        self.q_b_proj = ReplicatedLinear(ctx, f"{prefix}.q_b_proj", config.q_lora_rank, len(rows), rows=rows)
        self.weights_proj = ReplicatedLinear(ctx, f"{prefix}.scorer.weights_proj", ctx.config.hidden_size, num_heads)

    def forward(self, x: torch.Tensor, q_input: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Returns each token's entries. The scores' constant factors are left out, since only their order counts."""
        self.attn.store_entries(self.compressor(x, batch), batch, is_index_key=True)
        return self.attn.select_entries(self.q_b_proj(q_input, batch), self.weights_proj(x, batch), batch)


class DeepseekV4OutputProjection:
    """Takes each group of heads to a smaller size, and then all the groups to the hidden size."""

    def __init__(self, ctx: ModelContext, prefix: str) -> None:
        config = ctx.config.compressed_attention
        assert config
        columns = rope_first(range(ctx.config.num_heads // config.o_groups), ctx.config.head_dim, config.rope_dim)
        rows = ctx.parallel.tp_slice(config.o_groups, config.o_lora_rank)
        weight = dequantized(ctx.weights.read_matrix(f"{prefix}.o_a_proj", rows.full_size, len(columns))[rows.local, :])
        self.o_a_proj = ctx.kernels.create_batched_linear(weight[:, columns].split(config.o_lora_rank))
        self.o_b_proj = RowParallelLinear(ctx, f"{prefix}.o_b_proj", rows.full_size, ctx.config.hidden_size)

    def __call__(self, x: torch.Tensor, batch: ForwardBatch, *, residual: torch.Tensor | None) -> torch.Tensor:
        return self.o_b_proj(self.o_a_proj(x), batch, residual=residual)


class DeepseekV4Attention:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        config = ctx.config.compressed_attention
        assert config
        options = ctx.config.hf_config
        hidden_size = ctx.config.hidden_size
        num_heads = ctx.config.num_heads
        head_dim = ctx.config.head_dim
        heads = ctx.parallel.tp_range(num_heads)
        self.kernels = ctx.kernels
        self.q_a_proj = ReplicatedLinear(ctx, f"{prefix}.q_a_proj", hidden_size, config.q_lora_rank)
        self.q_a_norm = RMSNorm(ctx, f"{prefix}.q_a_norm", config.q_lora_rank)
        query_rows = ShardSlice(num_heads * head_dim, rope_first(heads, head_dim, config.rope_dim))
        q_b_shard = LinearShard({f"{prefix}.q_b_proj": query_rows}, ShardSlice.whole(config.q_lora_rank))
        self.q_b_proj = LinearBase(ctx, q_b_shard)
        self.q_b_norm = RMSNorm(ctx, None, head_dim, num_heads=len(heads))
        kv_rows = rope_first(range(1), head_dim, config.rope_dim)
        self.kv_proj = ReplicatedLinear(ctx, f"{prefix}.kv_proj", hidden_size, head_dim, rows=kv_rows)
        kv_norm_weight = ctx.read_parameter(f"{prefix}.kv_norm.weight", head_dim)[kv_rows]
        self.kv_norm = RMSNormParams(kv_norm_weight, options["rms_norm_eps"])
        has_compressor = config.compress_ratios[layer_index] > 0
        rope = options["rope_parameters"]["compress" if has_compressor else "main"]
        self.attn = CompressedAttention(
            ctx,
            layer_index,
            rotary_emb=RotaryEmbedding(config.rope_dim, rope),
            sinks=ctx.read_parameter(f"{prefix}.sinks", num_heads),
        )
        self.compressor = Compressor(ctx, f"{prefix}.compressor", layer_index) if has_compressor else None
        self.indexer = None
        if layer_index in config.indexer.layers:
            self.indexer = DeepseekV4Indexer(ctx, f"{prefix}.compressor.indexer", layer_index, self.attn)
        self.o_proj = DeepseekV4OutputProjection(ctx, prefix)

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        if norm:
            x = norm(x)
        q_input = self.q_a_norm(self.q_a_proj(x, batch))
        q = self.q_b_proj(q_input, batch)  # [num_tokens, num_heads * head_dim]
        self.q_b_norm.in_place(q)
        kv = self.kernels.normalize(self.kv_proj(x, batch), self.kv_norm)  # [num_tokens, head_dim]
        if self.compressor:
            self.attn.store_entries(self.compressor(x, batch), batch)
        selected = self.indexer.forward(x, q_input, batch) if self.indexer else None
        return self.o_proj(self.attn(q, kv, batch, selected), batch, residual=residual)


class DeepseekV4DecoderLayer:
    """Its hidden states are [num_tokens, num_residual_streams * hidden_size]."""

    def __init__(self, *sublayers: tuple[HyperConnection, RMSNorm, Sublayer]) -> None:
        self.sublayers = sublayers

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, ForwardBatch]:
        for connection, norm, sublayer in self.sublayers:
            weights = connection.weights(hidden_states)
            output = sublayer.forward(connection.collapse(hidden_states, weights), batch, norm=norm, residual=None)
            hidden_states = connection.expand(output, hidden_states, weights)
        return hidden_states, batch


class DeepseekV4MTPHead:
    """Unlike other models' layer for multi-token prediction, it takes and returns all the residual streams."""

    def __init__(self, ctx: ModelContext, target: LlamaForCausalLM, prefix: str) -> None:
        self.kernels = ctx.kernels
        self.target = target
        self.hidden_size = ctx.config.hidden_size
        self.enorm = target.build_norm(ctx, f"{prefix}.enorm")
        self.hnorm = target.build_norm(ctx, f"{prefix}.hnorm")
        self.e_proj = ReplicatedLinear(ctx, f"{prefix}.e_proj", self.hidden_size, self.hidden_size)
        self.h_proj = ReplicatedLinear(ctx, f"{prefix}.h_proj", self.hidden_size, self.hidden_size)
        self.layer = target.build_layer(ctx, prefix, 0)
        self.hc_head = HyperConnection(ctx, f"{prefix}.hc_head_", is_head=True)
        self.norm = target.build_norm(ctx, f"{prefix}.norm")

    def combine_hidden_states(self, target_hidden_states: torch.Tensor) -> torch.Tensor:
        """The last layer's streams follow the target model's own hidden states."""
        return target_hidden_states[:, self.hidden_size :].contiguous()

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        assert batch.hidden_states is not None
        embeddings = self.e_proj(self.target.embed_tokens(batch.input_ids), batch, norm=self.enorm)
        streams = [
            self.h_proj(self.hnorm(stream), batch, residual=self.kernels.copy(embeddings))
            for stream in batch.hidden_states.split(self.hidden_size, dim=1)
        ]
        hidden_states, batch = self.layer.forward(self.kernels.concat(streams), batch)
        return batch.select_outputs(hidden_states)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        collapsed = self.hc_head.collapse(hidden_states, self.hc_head.weights(hidden_states))
        return self.target.lm_head(collapsed, norm=self.norm)


class DeepseekV4ForCausalLM(LlamaForCausalLM):
    def __init__(self, ctx: ModelContext) -> None:
        super().__init__(ctx)
        self.ones = torch.ones(1, ctx.config.num_residual_streams, device=ctx.device)
        if self.is_last_stage:
            self.hc_head = HyperConnection(ctx, "model.hc_head.hc_", is_head=True)

    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        return DeepseekV4DecoderLayer(
            (
                HyperConnection(ctx, f"{prefix}.attn_hc."),
                self.build_norm(ctx, f"{prefix}.input_layernorm"),
                DeepseekV4Attention(ctx, f"{prefix}.self_attn", layer_index),
            ),
            (
                HyperConnection(ctx, f"{prefix}.ffn_hc."),
                self.build_norm(ctx, f"{prefix}.post_attention_layernorm"),
                self.build_mlp(ctx, f"{prefix}.mlp", layer_index),
            ),
        )

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        options = ctx.config.hf_config
        moe = ctx.config.moe
        assert moe
        expert_table = None
        correction_bias = None
        if options["mlp_layer_types"][layer_index] == "hash_moe":
            shape = (ctx.config.vocab_size, moe.top_k)
            expert_table = ctx.weights.read_indices(f"{prefix}.gate.tid2eid", *shape, limit=moe.num_experts)
            expert_table = expert_table.to(ctx.device, copy=True)
        else:
            correction_bias = ctx.read_parameter(f"{prefix}.gate.e_score_correction_bias", moe.num_experts)
        routing = TopKRouting(
            moe.top_k,
            renormalize=True,
            scoring=options["scoring_func"],
            correction_bias=correction_bias,
            scales=options["routed_scaling_factor"],
            expert_table=expert_table,
        )
        activation = SiluAndMulWithClamp(options["swiglu_limit"])
        stored_as = ExpertFormat(projection_names=("w1", "w3", "w2"))
        experts = FusedMoE(ctx, f"{prefix}.experts", routing=routing, activation=activation, stored_as=stored_as)
        shared_expert = LlamaMLP(
            ctx,
            f"{prefix}.shared_experts",
            intermediate_size=moe.shared_intermediate_size,
            bias=options["mlp_bias"],
            activation=activation,
        )
        return SparseMoeBlock(ctx, prefix, experts, shared_expert=shared_expert)

    def build_mtp_head(self, ctx: ModelContext) -> DeepseekV4MTPHead:
        return DeepseekV4MTPHead(ctx, self, "mtp.0")

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Every residual stream starts as a copy of the embedding."""
        embeddings = self.embed_tokens(input_ids)
        num_tokens, hidden_size = embeddings.shape
        return self.kernels.mix_streams(embeddings, self.ones.expand(num_tokens, -1), hidden_size)

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        streams = super().forward(batch)
        return self.hc_head.collapse(streams, self.hc_head.weights(streams)) if self.is_last_stage else streams
