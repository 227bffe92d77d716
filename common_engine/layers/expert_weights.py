"""Reads a worker's part of a layer's experts, in each of the forms in which checkpoints store them."""

from collections.abc import Iterator
from dataclasses import dataclass

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import ExpertWeights
from common_engine.layers.context import ModelContext
from common_engine.layers.quantization import mixed_quantization_error, quantized_dtype, stack_weights
from common_engine.layers.weights import LinearShard


@dataclass(frozen=True, kw_only=True)
class ExpertFormat:
    """How an architecture's checkpoints store their experts."""

    # These are the names of the projections if each expert is stored by itself. Without a gate, there are two.
    projection_names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    has_bias: bool = False
    is_interleaved: bool = False  # Where experts are stacked, the rows of the gate and of the up projection alternate.


def read_experts(
    ctx: ModelContext, prefix: str, stored_as: ExpertFormat, local_experts: range
) -> Iterator[ExpertWeights]:
    moe = ctx.config.moe
    assert moe
    is_whole = ctx.parallel.expert_parallel
    intermediate = ShardSlice.whole(moe.intermediate_size) if is_whole else ctx.parallel.tp_slice(moe.intermediate_size)
    hidden = ShardSlice.whole(moe.latent_size or ctx.config.hidden_size)
    quantization = ctx.config.load_quantization
    seen_dtypes = set()
    for expert_id in local_experts:
        gate_up_rows, down_name = _projections(ctx, f"{prefix}.{expert_id}", stored_as, intermediate)
        shards = (LinearShard(gate_up_rows, hidden), LinearShard({down_name: hidden}, intermediate))
        gate_up, down = (shard.read_weights(ctx.weights) for shard in shards)
        seen_dtypes.add(tuple(quantized_dtype(matrix) for matrix in (gate_up | down).values()))
        if len(seen_dtypes) > 1:
            raise mixed_quantization_error(f"{prefix}.{local_experts[0]}", f"{prefix}.{expert_id}")
        biases = [shard.read_bias(ctx.weights) for shard in shards if stored_as.has_bias]
        # Only one of the workers that share an expert adds its last bias, or the sum would hold it several times.
        if not is_whole and ctx.parallel.tp_rank > 0:
            del biases[1:]
        yield ExpertWeights(
            stack_weights(gate_up, quantization=quantization), stack_weights(down, quantization=quantization), *biases
        )


def _projections(
    ctx: ModelContext, prefix: str, stored_as: ExpertFormat, intermediate: ShardSlice
) -> tuple[dict[str, ShardSlice], str]:
    """Returns this worker's rows of one expert's gate and up projections, and the name of its down projection."""
    assert ctx.config.moe
    if not ctx.config.moe.is_stacked:
        *gate_up_names, down_name = (f"{prefix}.{name}" for name in stored_as.projection_names)
        return dict.fromkeys(gate_up_names, intermediate), down_name
    if not ctx.config.has_gated_mlp:
        return {f"{prefix}.up_proj": intermediate}, f"{prefix}.down_proj"
    gate_rows = [2 * row for row in intermediate.indices] if stored_as.is_interleaved else intermediate.indices
    up_offset = 1 if stored_as.is_interleaved else intermediate.full_size
    rows = ShardSlice(2 * intermediate.full_size, gate_rows + [row + up_offset for row in gate_rows])
    return {f"{prefix}.gate_up_proj": rows}, f"{prefix}.down_proj"
