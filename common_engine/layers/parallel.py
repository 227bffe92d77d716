"""Layers of which each worker in a stage has a part, and whose results every one of them gets whole."""

import torch

from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import Experts, Linear, Norm, Table


class SummedLinear:
    """Each worker has some of the inputs."""

    def __init__(self, part: Linear, peers: ProcessGroup) -> None:
        self._part, self._peers = part, peers

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: Norm | None = None,
        add_to: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        assert norm is None, "a norm needs all the inputs"
        own = self._part(x, slots=slots)
        return self._peers.add(own, to=torch.zeros_like(own) if add_to is None else add_to)


class SummedExperts:
    """Each worker has some of the experts, or some of each."""

    def __init__(self, part: Experts, peers: ProcessGroup) -> None:
        self._part, self._peers = part, peers

    def __call__(self, x: torch.Tensor, logits: torch.Tensor, norm: Norm, *, add_to: torch.Tensor) -> torch.Tensor:
        return self._peers.add(self._part(x, logits, norm, add_to=torch.zeros_like(x)), to=add_to)


class SharedTable:
    """Each worker has `share` rows of a vocabulary. The last one's are padded."""

    def __init__(self, part: Table, peers: ProcessGroup, share: int, vocab_size: int) -> None:
        self._part, self._peers, self._share, self._vocab_size = part, peers, share, vocab_size

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: Norm | None = None,
        add_to: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        parts = self._peers.gather(self._part(x, norm=norm))
        out = parts.transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()
        return out if add_to is None else add_to.add_(out)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        own = self._part.rows(indices % self._share)
        own.masked_fill_((indices // self._share != self._peers.split.index)[:, None], 0)
        return self._peers.add(own, to=torch.zeros_like(own))
