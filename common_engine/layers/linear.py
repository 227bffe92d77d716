"""Linear layers for tensor parallelism, with an RMS norm before them and a residual add after them fused in."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import Activation, RMSNormParams
from common_engine.layers.activation import GatedActivation
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.quantization import stack_weights
from common_engine.layers.rotary_embedding import deinterleave
from common_engine.layers.weights import LinearShard


class LinearBase:
    """One matrix multiplication over this worker's shard of one or more projections, with their LoRA adapters.

    A model can use it directly, to choose and order the rows of a projection itself.
    """

    def __init__(
        self,
        ctx: ModelContext,
        shard: LinearShard,
        *,
        bias: bool = False,
        activation: Activation | None = None,
        narrow_output: bool = False,
    ) -> None:
        """With `narrow_output`, the output may be in the model's dtype, and not in float32."""
        bias_tensor = shard.read_bias(ctx.weights) if bias else None
        quantization = ctx.config.load_quantization_of(shard.outputs)
        weight = stack_weights(shard.read_weights(ctx.weights), quantization=quantization)
        lora_shape = ctx.lora.shape_for(shard) if ctx.lora else None
        self._kernel = ctx.kernels.create_linear(
            weight, bias_tensor, activation=activation, lora=lora_shape, narrow_output=narrow_output
        )
        if ctx.lora and lora_shape:
            ctx.lora.register(shard, self._kernel)

    def __call__(
        self,
        x: torch.Tensor,
        batch: ForwardBatch | None,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns norm(x) @ weight.T + bias, added in place to any `residual`.

        `batch` says which adapter each row uses, and None means no adapters.
        """
        return self._kernel(x, norm=norm, residual=residual, lora_indices=batch.lora_indices if batch else None)


class ColumnParallelLinear(LinearBase):
    """Each worker takes all the inputs and computes its share of the outputs."""

    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        input_size: int,
        output_size: int,
        *,
        bias: bool = False,
        activation: Activation | None = None,
    ) -> None:
        shard = LinearShard({prefix: ctx.parallel.tp_slice(output_size)}, ShardSlice.whole(input_size))
        super().__init__(ctx, shard, bias=bias, activation=activation)


class MergedColumnParallelLinear(LinearBase):
    """Up to three column-parallel projections of one size, whose outputs lie side by side.

    With an `activation`, the projections are an MLP's gate and up, and the layer returns the activation of the two.
    """

    def __init__(
        self,
        ctx: ModelContext,
        prefixes: Sequence[str],
        input_size: int,
        output_size: int,
        *,
        bias: bool = False,
        activation: Activation | GatedActivation | None = None,
    ) -> None:
        shard = LinearShard(dict.fromkeys(prefixes, ctx.parallel.tp_slice(output_size)), ShardSlice.whole(input_size))
        super().__init__(ctx, shard, bias=bias, activation=activation if isinstance(activation, Activation) else None)
        self._unfused_activation = activation if isinstance(activation, GatedActivation) else None

    def __call__(
        self,
        x: torch.Tensor,
        batch: ForwardBatch | None,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        assert residual is None, "A worker has only its share of the outputs."
        output = self._kernel(x, norm=norm, lora_indices=batch.lora_indices if batch else None)
        return self._unfused_activation(output) if self._unfused_activation else output


class QKVParallelLinear(LinearBase):
    """The `q_proj`, `k_proj` and `v_proj` under `prefix`. It returns this worker's heads as `Attention` takes them.

    If there are fewer KV heads than workers, neighbouring workers compute the same one.
    """

    def __init__(
        self, ctx: ModelContext, prefix: str, *, input_size: int = 0, bias: bool = False, interleaved_rope: bool = False
    ) -> None:
        """`input_size` defaults to the hidden size. `interleaved_rope` is for RoPE that rotates neighbours together."""
        config = ctx.config
        query_rows = ctx.parallel.tp_slice(config.num_heads, config.head_dim)
        kv_rows = ctx.parallel.tp_slice(config.num_kv_heads, config.head_dim)
        key_rows = kv_rows
        if interleaved_rope:
            query_rows = query_rows._replace(local=deinterleave(query_rows.indices, config.head_dim))
            key_rows = key_rows._replace(local=deinterleave(key_rows.indices, config.head_dim))
        outputs = {f"{prefix}.q_proj": query_rows, f"{prefix}.k_proj": key_rows, f"{prefix}.v_proj": kv_rows}
        shard = LinearShard(outputs, ShardSlice.whole(input_size or config.hidden_size))
        super().__init__(ctx, shard, bias=bias, narrow_output=True)


class RowParallelShard(NamedTuple):
    """A worker's part of a projection whose input is divided among the tensor-parallel workers."""

    outputs: ShardSlice
    inputs: ShardSlice
    adds_bias: bool

    @classmethod
    def of(cls, ctx: ModelContext, input_size: int, output_size: int) -> "RowParallelShard":
        parallel = ctx.parallel
        if ctx.process_group.splits_sums:
            # Only one worker adds the bias, or the sum would hold it several times.
            return cls(ShardSlice.whole(output_size), parallel.tp_slice(input_size), adds_bias=parallel.tp_rank == 0)
        return cls(parallel.padded_tp_slice(output_size), ShardSlice.whole(input_size), adds_bias=True)


class RowParallelLinear(LinearBase):
    """Each worker passes its share of the inputs, and gets all the outputs.

    Usually it multiplies those inputs, and an all-reduce adds up the partial sums. But their rounding depends on the
    number of workers. So with batch-invariant kernels, a worker gathers all the inputs and computes a share of the
    outputs instead, which are then gathered too. It holds as many weights either way.
    """

    def __init__(
        self, ctx: ModelContext, prefix: str, input_size: int, output_size: int, *, bias: bool = False
    ) -> None:
        self._tp_group = ctx.process_group if ctx.parallel.tp_size > 1 else None
        self._output_size = output_size
        shard = RowParallelShard.of(ctx, input_size, output_size)
        super().__init__(
            ctx,
            LinearShard({prefix: shard.outputs}, shard.inputs),
            bias=bias and shard.adds_bias,
            narrow_output=ctx.process_group.splits_sums,
        )

    def __call__(
        self,
        x: torch.Tensor,
        batch: ForwardBatch | None,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        assert norm is None, "A norm needs all the inputs, and a worker has only its share."
        lora_indices = batch.lora_indices if batch else None
        group = self._tp_group
        if group is None:
            return self._kernel(x, residual=residual, lora_indices=lora_indices)
        if group.splits_sums:
            return group.all_reduce(self._kernel(x, lora_indices=lora_indices), residual=residual)
        x = group.gather_columns(x)
        own_columns = self._kernel(x, residual=group.select_columns(residual), lora_indices=lora_indices)
        return group.gather_columns(own_columns, self._output_size, out=residual)


class ReplicatedLinear(LinearBase):
    """Every worker holds the whole weight, with its `rows` in any given order."""

    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        input_size: int,
        output_size: int,
        *,
        rows: list[int] | None = None,
        bias: bool = False,
    ) -> None:
        outputs = ShardSlice.whole(output_size) if rows is None else ShardSlice(output_size, rows)
        super().__init__(ctx, LinearShard({prefix: outputs}, ShardSlice.whole(input_size)), bias=bias)


class GateLinear:
    """The router of a mixture of experts, which every worker holds whole.

    It takes no adapter and `--quantization` leaves it alone, because a small error changes a token's experts.
    """

    def __init__(self, ctx: ModelContext, prefix: str, num_experts: int, *, bias: bool = False) -> None:
        matrix = ctx.weights.read_matrix(prefix, num_experts, ctx.config.hidden_size)
        bias_tensor = ctx.weights.read(f"{prefix}.bias", num_experts) if bias else None
        self._kernel = ctx.kernels.create_linear(stack_weights({prefix: matrix}, quantization=None), bias_tensor)

    def __call__(self, x: torch.Tensor, *, norm: RMSNormParams | None = None) -> torch.Tensor:
        return self._kernel(x, norm=norm)
