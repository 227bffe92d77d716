"""How layers read their weights. common_engine/loading has the implementations."""

from typing import NamedTuple, Protocol

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.layers.quantization import Matrix


class WeightSource(Protocol):
    """A model's weights, by their names in the checkpoint. A missing or misshapen one raises StartupError."""

    def read(self, name: str, *shape: int) -> torch.Tensor: ...

    def read_indices(self, name: str, *shape: int, limit: int) -> torch.Tensor:
        """Returns an int32 tensor whose values are all in range(limit)."""

    def read_matrix(self, prefix: str, output_size: int, input_size: int) -> Matrix:
        """Returns the weight of the linear layer named `prefix`, which may be quantised."""

    def read_kv_scales(self, layer_index: int) -> tuple[float, float]:
        """Returns what an fp8 KV cache divides a layer's keys and its values by."""


class LinearShard(NamedTuple):
    """The checkpoint's projections that are merged into one matrix multiplication, and this worker's part of them."""

    outputs: dict[str, ShardSlice]  # by the projection's name
    inputs: ShardSlice
    unbiased: frozenset[str] = frozenset()  # These projections have no bias, even if the others do.

    def read_weights(self, weights: WeightSource) -> dict[str, Matrix]:
        return {
            name: weights.read_matrix(name, rows.full_size, self.inputs.full_size)[rows.local, self.inputs.local]
            for name, rows in self.outputs.items()
        }

    def read_bias(self, weights: WeightSource) -> torch.Tensor:
        parts = {
            name: weights.read(f"{name}.bias", rows.full_size)[rows.local]
            for name, rows in self.outputs.items()
            if name not in self.unbiased
        }
        some_bias = next(iter(parts.values()))
        return torch.cat([parts.get(name, some_bias.new_zeros(rows.local_size)) for name, rows in self.outputs.items()])
