"""The collectives of tensor parallelism and the sends of pipeline parallelism, over torch.distributed."""

import torch
from torch import distributed

from common_engine.distributed.parallel_layout import ParallelLayout

# torch 2.13 renamed this function.
_all_gather = getattr(distributed, "all_gather_single", getattr(distributed, "all_gather_into_tensor", None))


class ProcessGroup:
    def __init__(self, layout: ParallelLayout, reduce_dtype: torch.dtype | None = None) -> None:
        """With a `reduce_dtype`, sums travel in that type and use the library's all-reduce, which is faster.

        The library's order of adding varies with the batch. So without one, the parts are added in rank order.
        """
        self.layout = layout
        self.reduce_dtype = reduce_dtype
        self._tp_group = None
        if layout.tp_size > 1:
            self._tp_group, _ = distributed.new_subgroups(layout.tp_size)

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Returns [tp_size, ...], with the `x` of each tensor-parallel worker."""
        assert _all_gather
        gathered = x.new_empty(self.layout.tp_size, *x.shape)
        _all_gather(gathered.flatten(0, 1), x, self._tp_group)
        return gathered

    def all_reduce(self, x: torch.Tensor, *, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the sum of `x` over the tensor-parallel workers, added in place to `residual` if there is one."""
        total = torch.zeros_like(x, dtype=torch.float32) if residual is None else residual
        if self.reduce_dtype is None:
            for part in self.all_gather(x):
                total.add_(part)
            return total
        x = x.to(self.reduce_dtype)
        distributed.all_reduce(x, group=self._tp_group)
        return total.add_(x)

    def send_to_next_stage(self, hidden_states: torch.Tensor) -> None:
        distributed.send(hidden_states, self.layout.rank + self.layout.tp_size)

    def recv_from_previous_stage(self, into: torch.Tensor) -> None:
        distributed.recv(into, self.layout.rank - self.layout.tp_size)
