"""Reads a worker's part of a layer's experts, in each of the forms in which checkpoints store them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import ExpertWeights
from common_engine.kernels.quantization import QuantizedWeight, Weight
from common_engine.layers.context import ModelContext
from common_engine.layers.linear import RowParallelShard
from common_engine.layers.quantization import mixed_quantization_error, quantized_dtype, stack_weights
from common_engine.layers.weights import LinearShard
from common_engine.support.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class ExpertFormat:
    """How an architecture's checkpoints store their experts."""

    # These are the names of the projections if each expert is stored by itself. Without a gate, there are two.
    projection_names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    has_bias: bool = False
    is_interleaved: bool = False  # Where experts are stacked, the rows of the gate and of the up projection alternate.


def read_experts(
    ctx: ModelContext, prefix: str, stored_as: ExpertFormat, expert_ids: Sequence[int]
) -> Iterator[ExpertWeights]:
    moe = ctx.config.moe
    assert moe
    hidden = ShardSlice.whole(moe.latent_size or ctx.config.hidden_size)
    intermediate = ShardSlice.whole(moe.intermediate_size)
    down_shard = RowParallelShard(hidden, intermediate, adds_bias=True)
    if not ctx.parallel.expert_parallel:
        down_shard = RowParallelShard.of(ctx, intermediate.full_size, hidden.full_size)
        intermediate = ctx.parallel.tp_slice(moe.intermediate_size)
    quantization = ctx.config.load_quantization
    seen_dtypes = set()
    for expert_id in expert_ids:
        gate_up_rows, down_name = _projections(ctx, f"{prefix}.{expert_id}", stored_as, intermediate)
        shards = (LinearShard(gate_up_rows, hidden), LinearShard({down_name: down_shard.outputs}, down_shard.inputs))
        gate_up, down = (shard.read_weights(ctx.weights) for shard in shards)
        seen_dtypes.add(tuple(quantized_dtype(matrix) for matrix in (gate_up | down).values()))
        if len(seen_dtypes) > 1:
            raise mixed_quantization_error(f"{prefix}.{expert_ids[0]}", f"{prefix}.{expert_id}")
        biases = [shard.read_bias(ctx.weights) for shard in shards if stored_as.has_bias]
        if not down_shard.adds_bias:
            del biases[1:]
        weights = [stack_weights(matrices, quantization=quantization) for matrices in (gate_up, down)]
        if ctx.parallel.enable_eplb and any(map(_is_reordered, weights)):
            raise StartupError(
                "--enable-eplb cannot move experts that are quantised with act-order or uneven groups, "
                "because they may differ in size. Drop it."
            )
        yield ExpertWeights(weights[0], weights[1], *biases)


def _is_reordered(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.perm is not None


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
