"""Layers of which each worker in a stage has a part, and whose results every one of them gets whole."""

import torch

from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import LinearKernel, LoRAWeights, MoEKernel, RMSNormParams


class SummedLinear(LinearKernel):
    """Each worker has some of the inputs."""

    def __init__(self, part: LinearKernel, peers: ProcessGroup) -> None:
        self._part, self._peers = part, peers

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        assert norm is None, "a norm needs all the inputs"
        own = self._part(x, lora_indices=lora_indices)
        return self._peers.add(own, to=torch.zeros_like(own) if residual is None else residual)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        self._part.set_lora(slot, adapter)

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        return self._part.embed(indices)


class SummedExperts:
    """Each worker has some of the experts, or some of each."""

    def __init__(self, part: MoEKernel, peers: ProcessGroup) -> None:
        self._part, self._peers = part, peers

    def __call__(
        self, x: torch.Tensor, router_logits: torch.Tensor, *, norm: RMSNormParams | None, residual: torch.Tensor
    ) -> torch.Tensor:
        return self._peers.add(self._part(x, router_logits, norm=norm, residual=torch.zeros_like(x)), to=residual)


class SharedTable(LinearKernel):
    """Each worker has `share` rows of a vocabulary. The last one's are padded."""

    def __init__(self, part: LinearKernel, peers: ProcessGroup, share: int, vocab_size: int) -> None:
        self._part, self._peers, self._share, self._vocab_size = part, peers, share, vocab_size

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        parts = self._peers.gather(self._part(x, norm=norm))
        out = parts.transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()
        return out if residual is None else residual.add_(out)

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        own = self._part.embed(indices % self._share)
        own.masked_fill_((indices // self._share != self._peers.split.index)[:, None], 0)
        return self._peers.add(own, to=torch.zeros_like(own))

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        self._part.set_lora(slot, adapter)
