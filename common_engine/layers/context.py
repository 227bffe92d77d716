"""What every layer is constructed from."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch

from common_engine.config.model_config import ModelConfig
from common_engine.distributed.expert_placement import Placement
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import Kernels
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.shard import KVShard
from common_engine.layers.lora import LoRAManager
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.layers.weights import WeightSource


class CacheLayer(Protocol):
    """A layer that keeps something in the KV cache, which is allocated only after the weights have been loaded."""

    def bind_kv_cache(self, kernels: Kernels, kv_cache: torch.Tensor, max_model_len: int) -> None: ...


class ExpertLayer(Protocol):
    """A layer's experts under expert parallelism. `AllToAllExperts` describes the members."""

    has_run: bool
    counts_own_tokens: bool
    placement: Placement
    slot_loads: npt.NDArray[np.int64]

    def run_empty(self) -> None: ...

    def move_experts(self, placement: Placement) -> int: ...

    def check_placement(self) -> None: ...


@dataclass
class ModelContext:
    """One worker's means of building its part of a model. Weights go to the device layer by layer, to save memory."""

    config: ModelConfig
    weights: WeightSource
    kernels: Kernels
    process_group: ProcessGroup
    block_layout: BlockLayout
    lora: LoRAManager | None = None
    cache_layers: list[CacheLayer] = field(default_factory=list)
    expert_layers: list[ExpertLayer] = field(default_factory=list)  # in the order in which they run
    # The model's distinct rotary embeddings. Attention layers with equal ones share a table.
    rotary_embeddings: list[RotaryEmbedding] = field(default_factory=list)
    # A layer sets this if its forward pass reads a tensor's values on the host, which a CUDA graph cannot do.
    # With --enforce-eager it is set from the start.
    requires_eager: bool = False

    @property
    def parallel(self) -> ParallelLayout:
        return self.process_group.layout

    @property
    def device(self) -> torch.device:
        return self.kernels.device.torch_device

    @property
    def kv_shard(self) -> KVShard:
        return self.parallel.shard(self.block_layout)

    def read_parameter(self, name: str, *shape: int) -> torch.Tensor:
        """Returns a tensor of the checkpoint in float32 on the device."""
        return self.weights.read(name, *shape).to(self.device, torch.float32, copy=True)

    def share_rotary_embedding(self, rotary_emb: RotaryEmbedding) -> RotaryEmbedding:
        """Returns the first of the model's rotary embeddings that equals this one."""
        if rotary_emb not in self.rotary_embeddings:
            self.rotary_embeddings.append(rotary_emb)
        return self.rotary_embeddings[self.rotary_embeddings.index(rotary_emb)]

    def bind_kv_cache(self, kernels: Kernels, kv_cache: torch.Tensor, max_model_len: int) -> None:
        """Gives every layer its cache, and sizes the RoPE tables for the longest context that the cache allows."""
        for layer in self.cache_layers:
            layer.bind_kv_cache(kernels, kv_cache, max_model_len)
        for rotary_emb in self.rotary_embeddings:
            rotary_emb.allocate(max_model_len, self.device)
