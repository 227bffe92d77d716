"""What every layer is constructed from."""

from dataclasses import dataclass, field

import torch

from common_engine.config.model_config import ModelConfig
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import Kernels
from common_engine.kv_cache.spec import KVCacheGroup, single_group
from common_engine.layers.lora import LoRAManager
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.layers.weights import WeightSource


@dataclass
class ModelContext:
    """One worker's means of building its part of a model. Weights go to the device layer by layer, to save memory."""

    config: ModelConfig
    weights: WeightSource
    kernels: Kernels
    process_group: ProcessGroup
    lora: LoRAManager | None = None
    # If none are given, as for a drafter, all the layers form one group.
    kv_cache_groups: tuple[KVCacheGroup, ...] = ()
    # The model's distinct rotary embeddings. Attention layers with equal ones share a table.
    rotary_embeddings: list[RotaryEmbedding] = field(default_factory=list)
    # A layer sets this if its forward pass reads a tensor's values on the host, which a CUDA graph cannot do.
    requires_eager: bool = False

    def __post_init__(self) -> None:
        if not self.kv_cache_groups:
            self.kv_cache_groups = single_group(self.config)

    @property
    def parallel(self) -> ParallelLayout:
        return self.process_group.layout

    @property
    def device(self) -> torch.device:
        return self.kernels.device.torch_device

    def read_parameter(self, name: str, *shape: int) -> torch.Tensor:
        """Returns a tensor of the checkpoint in float32 on the device, for a layer that computes in plain torch."""
        return self.weights.read(name, *shape).to(self.device, torch.float32, copy=True)

    def share_rotary_embedding(self, rotary_emb: RotaryEmbedding) -> RotaryEmbedding:
        """Returns the first of the model's rotary embeddings that equals this one."""
        if rotary_emb not in self.rotary_embeddings:
            self.rotary_embeddings.append(rotary_emb)
        return self.rotary_embeddings[self.rotary_embeddings.index(rotary_emb)]

    def allocate_rotary_embeddings(self, num_positions: int) -> None:
        for rotary_emb in self.rotary_embeddings:
            rotary_emb.allocate(num_positions, self.device)
