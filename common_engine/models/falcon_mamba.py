"""Falcon Mamba: Mamba with norms, which have no weights, of the time step, B and C."""

from common_engine.layers.context import ModelContext
from common_engine.layers.layernorm import RMSNorm
from common_engine.models.llama import Sublayer
from common_engine.models.mamba import MambaForCausalLM, MambaMixer


class FalconMambaForCausalLM(MambaForCausalLM):
    def build_mixer(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        options = ctx.config.hf_config
        sizes = (options["time_step_rank"], options["state_size"], options["state_size"])
        norms = tuple(RMSNorm(ctx, None, size, eps=options["mixer_rms_eps"]) for size in sizes)
        return MambaMixer(
            ctx, prefix, layer_index, bias=options["use_bias"], conv_bias=options["use_conv_bias"], dt_b_c_norms=norms
        )
