"""Qwen3.5: Qwen3-Next with dense MLPs, whose checkpoints store the inputs of a delta-net layer as four projections."""

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.layers.context import ModelContext
from common_engine.models.qwen3_next import GatedDeltaNet, Qwen3NextForCausalLM

OPTIONAL_FEATURES = ("partial_rope", "mtp")


class Qwen3_5GatedDeltaNet(GatedDeltaNet):
    def projection_rows(
        self, ctx: ModelContext, prefix: str, channels: list[int]
    ) -> tuple[dict[str, ShardSlice], dict[str, ShardSlice]]:
        recurrent = ctx.config.recurrent
        assert recurrent
        qkvz_rows = {
            f"{prefix}.in_proj_qkv": ShardSlice(recurrent.num_conv_channels, channels),
            f"{prefix}.in_proj_z": ctx.parallel.tp_slice(recurrent.num_heads, recurrent.head_dim),
        }
        heads = ctx.parallel.tp_slice(recurrent.num_heads)
        return qkvz_rows, {f"{prefix}.in_proj_b": heads, f"{prefix}.in_proj_a": heads}


class Qwen3_5ForCausalLM(Qwen3NextForCausalLM):
    delta_net_class = Qwen3_5GatedDeltaNet
