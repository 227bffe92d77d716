"""What a worker exchanges with the others of its node, over torch.distributed."""

import torch
from torch import distributed

from common_engine.distributed.parallel_layout import ParallelLayout

# torch 2.13 has renamed it.
_all_gather = getattr(distributed, "all_gather_single", None) or getattr(distributed, "all_gather_into_tensor", None)


class ProcessGroup:
    def __init__(self, split: ParallelLayout, summed_as: torch.dtype | None = None) -> None:
        """Sums are left to the library if they have a type to travel as. Its order of adding varies with the batch."""
        self.split, self._summed_as, self._stage = split, summed_as, None
        if split.width > 1:
            self._stage, _ = distributed.new_subgroups(split.width)

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """[width, ...]: that of each worker in this stage."""
        assert _all_gather
        out = x.new_empty(self.split.width, *x.shape)
        _all_gather(out.flatten(0, 1), x, self._stage)
        return out

    def add(self, x: torch.Tensor, *, to: torch.Tensor) -> torch.Tensor:
        """Adds that of each worker in this stage."""
        if self._summed_as is None:
            for part in self.gather(x):
                to.add_(part)
            return to
        distributed.all_reduce(x := x.to(self._summed_as), group=self._stage)
        return to.add_(x)

    def pass_on(self, hidden: torch.Tensor) -> None:
        distributed.send(hidden, self.split.rank + self.split.width)

    def take_over(self, into: torch.Tensor) -> None:
        distributed.recv(into, self.split.rank - self.split.width)
