"""Reads a worker's part of a layer's experts, in each of the forms in which checkpoints store them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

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
    # The last two options describe experts that are stacked into 3D tensors.
    is_transposed: bool = False  # The tensors are [experts, inputs, outputs].
    is_interleaved: bool = False  # The rows of the gate and of the up projection alternate.


def read_experts(
    ctx: ModelContext, prefix: str, stored_as: ExpertFormat, local_experts: range
) -> Iterator[ExpertWeights]:
    moe = ctx.config.moe
    assert moe
    is_whole = ctx.parallel.expert_parallel
    intermediate = ShardSlice.whole(moe.intermediate_size) if is_whole else ctx.parallel.tp_slice(moe.intermediate_size)
    hidden = ShardSlice.whole(moe.latent_size or ctx.config.hidden_size)
    read = _read_stacked if moe.is_stacked else _read_separate
    for expert in read(ctx, prefix, stored_as, local_experts, hidden, intermediate):
        # Only one of the workers that share an expert adds its last bias, or the sum would hold it several times.
        yield expert if is_whole or ctx.parallel.tp_rank == 0 else expert._replace(down_bias=None)


def _read_separate(
    ctx: ModelContext,
    prefix: str,
    stored_as: ExpertFormat,
    local_experts: range,
    hidden: ShardSlice,
    intermediate: ShardSlice,
) -> Iterator[ExpertWeights]:
    to_int8 = ctx.config.quantize_to_int8
    seen_dtypes = set()
    for expert_id in local_experts:
        *gate_up_names, down_name = (f"{prefix}.{expert_id}.{name}" for name in stored_as.projection_names)
        shards = (
            LinearShard(dict.fromkeys(gate_up_names, intermediate), hidden),
            LinearShard({down_name: hidden}, intermediate),
        )
        gate_up, down = (shard.read_weights(ctx.weights) for shard in shards)
        seen_dtypes.add(tuple(quantized_dtype(matrix) for matrix in (gate_up | down).values()))
        if len(seen_dtypes) > 1:
            raise mixed_quantization_error(f"{prefix}.{local_experts[0]}", f"{prefix}.{expert_id}")
        biases = [shard.read_bias(ctx.weights) for shard in shards if stored_as.has_bias]
        yield ExpertWeights(stack_weights(gate_up, to_int8=to_int8), stack_weights(down, to_int8=to_int8), *biases)


def _read_stacked(
    ctx: ModelContext,
    prefix: str,
    stored_as: ExpertFormat,
    local_experts: range,
    hidden: ShardSlice,
    intermediate: ShardSlice,
) -> Iterator[ExpertWeights]:
    moe = ctx.config.moe
    assert moe
    to_int8 = ctx.config.quantize_to_int8
    rows = intermediate.indices
    gate_up_name = f"{prefix}.gate_up_proj"
    gate_up_size = 2 * moe.intermediate_size
    if not ctx.config.has_gated_mlp:
        gate_up_name = f"{prefix}.up_proj"
        gate_up_size = moe.intermediate_size
    elif stored_as.is_interleaved:
        rows = [2 * row for row in rows] + [2 * row + 1 for row in rows]
    else:
        rows += [moe.intermediate_size + row for row in rows]

    def read(name: str, output_size: int, input_size: int) -> torch.Tensor:
        if stored_as.is_transposed or moe.is_transposed:
            return ctx.weights.read(name, moe.num_experts, input_size, output_size).mT
        return ctx.weights.read(name, moe.num_experts, output_size, input_size)

    gate_ups = read(gate_up_name, gate_up_size, hidden.full_size)
    downs = read(f"{prefix}.down_proj", hidden.full_size, moe.intermediate_size)
    biases = []
    if stored_as.has_bias:
        biases.append(ctx.weights.read(f"{gate_up_name}_bias", moe.num_experts, gate_up_size)[:, rows])
        biases.append(ctx.weights.read(f"{prefix}.down_proj_bias", moe.num_experts, hidden.full_size))
    for expert_id in local_experts:
        gate_up = stack_weights({"gate_up": gate_ups[expert_id][rows]}, to_int8=to_int8)
        down = stack_weights({"down": downs[expert_id][:, intermediate.local]}, to_int8=to_int8)
        yield ExpertWeights(gate_up, down, *(bias[expert_id] for bias in biases))
