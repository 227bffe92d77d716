"""The collectives and sends of one worker, over torch.distributed."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import distributed
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.support.errors import first_line

# torch 2.13 renamed this function.
_all_gather = getattr(distributed, "all_gather_single", getattr(distributed, "all_gather_into_tensor", None))


class CommunicationError(RuntimeError):
    """A collective has failed, which usually means that another worker has left it."""


class ProcessGroup:
    """The `ep_` methods span the expert-parallel workers. The other collectives span the tensor-parallel ones."""

    def __init__(self, layout: ParallelLayout, reduce_dtype: torch.dtype | None = None) -> None:
        """With a `reduce_dtype`, layers may add up the workers' partial sums in that type.

        The result of such a sum depends on the batch and on the number of workers. So without one, layers divide their
        outputs among the workers instead, and each output is computed whole, exactly as in a single process.
        """
        self.layout = layout
        self.reduce_dtype = reduce_dtype
        self.is_aborted = False
        self._nccl_epoch: int | None = None
        self._tp_group: distributed.ProcessGroup | None = None
        self._ep_group: distributed.ProcessGroup | None = None
        self._abort_lock = threading.Lock()

    @property
    def splits_sums(self) -> bool:
        return self.layout.tp_size > 1 and self.reduce_dtype is not None

    def connect(self, store: Store, device: torch.device, epoch: int = 0) -> None:
        """Waits for all the other workers. Each time that they connect anew, they must give another `epoch`."""
        layout = self.layout
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = PrefixStore(f"epoch-{epoch}", store)
        distributed.init_process_group(backend, store=store, rank=layout.global_rank, world_size=layout.num_workers)
        self._tp_group, _ = distributed.new_subgroups(layout.tp_size)
        self._ep_group = self._tp_group
        if layout.dp_size > 1:
            stages = [layout.ranks_of_stage(pp_rank) for pp_rank in range(layout.pp_size)]
            self._ep_group, _ = distributed.new_subgroups_by_enumeration(stages)
        self._use_each_connection(device)
        self._nccl_epoch = epoch if backend == "nccl" else None
        self.is_aborted = False
        # No worker may start a step, and so cause an abort, before all are ready for one.
        store.set(f"connected-{layout.global_rank}", "")
        store.wait([f"connected-{rank}" for rank in range(layout.num_workers)])

    def disconnect(self) -> None:
        """Closes the connections, so that a worker which waits for this one over gloo gets a CommunicationError."""
        self._tp_group = None
        self._ep_group = None
        if not self.is_aborted:
            distributed.destroy_process_group()

    def abort(self, epoch: int) -> None:
        """Ends that epoch's NCCL kernels, which would wait for a missing worker forever. Any thread may call it.

        It returns only once every CUDA graph that holds a collective has been freed.
        """
        with self._abort_lock:
            if self._nccl_epoch == epoch:
                self._nccl_epoch = None
                self.is_aborted = True
                distributed.distributed_c10d._abort_process_group()

    def check_not_aborted(self) -> None:
        """An aborted collective ends without an error and leaves garbage, so call this before the host acts on one."""
        if self.is_aborted:
            raise CommunicationError("The process group has been aborted.")

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Returns [tp_size, ...], with the `x` of each worker."""
        return _gather(x, self.layout.tp_size, self._tp_group)

    def all_reduce(self, x: torch.Tensor, *, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the sum of `x` over the workers, added in place to `residual` if there is one."""
        x = x.to(self.reduce_dtype or torch.float32)
        with _communicating():
            distributed.all_reduce(x, group=self._tp_group)
        return x.float() if residual is None else residual.add_(x)

    def select_columns(self, x: torch.Tensor | None) -> torch.Tensor | None:
        """Returns a copy of the columns that `ParallelLayout.padded_tp_slice` gives to this worker."""
        if x is None:
            return None
        shard = self.layout.padded_tp_slice(x.shape[1])
        if isinstance(shard.local, slice):
            return x[:, shard.local].clone(memory_format=torch.contiguous_format)
        first = self.layout.tp_rank * shard.local_size
        columns = torch.arange(first, first + shard.local_size, device=x.device).clamp(max=shard.full_size - 1)
        return x.index_select(1, columns)

    def gather_columns(self, x: torch.Tensor, num_columns: int = 0, out: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the workers' columns side by side. `num_columns` cuts off the padding, if there is any."""
        columns = self.all_gather(x).transpose(0, 1).flatten(1)[:, : num_columns or None]
        return columns.contiguous() if out is None else out.copy_(columns)

    def ep_all_gather(self, x: torch.Tensor) -> torch.Tensor:
        return _gather(x, self.layout.ep_size, self._ep_group)

    def ep_all_to_all(self, x: torch.Tensor, num_sent: list[int], num_received: list[int]) -> torch.Tensor:
        """Sends so many consecutive rows to each worker, and returns those that arrive, in their senders' order."""
        received = x.new_empty(sum(num_received), *x.shape[1:])
        with _communicating():
            distributed.all_to_all_single(received, x, num_received, num_sent, self._ep_group)
        return received

    def ep_exchange(
        self, sends: Sequence[tuple[torch.Tensor, int]], receives: Sequence[tuple[torch.Tensor, int]]
    ) -> None:
        """Each entry has a tensor and a peer's `ep_rank`. Both ends must list their tensors in the same order."""
        peers = self.layout.ranks_of_stage(self.layout.pp_rank)
        operations = [distributed.P2POp(distributed.isend, x, peers[peer], self._ep_group) for x, peer in sends]
        operations += [distributed.P2POp(distributed.irecv, x, peers[peer], self._ep_group) for x, peer in receives]
        with _communicating():
            for work in distributed.batch_isend_irecv(operations) if operations else ():
                work.wait()

    def send_to_next_stage(self, hidden_states: torch.Tensor) -> None:
        with _communicating():
            distributed.send(hidden_states, self.layout.global_rank + self.layout.tp_size)

    def recv_from_previous_stage(self, into: torch.Tensor) -> None:
        with _communicating():
            distributed.recv(into, self.layout.global_rank - self.layout.tp_size)

    def _use_each_connection(self, device: torch.device) -> None:
        """NCCL sets up a communicator when it is first used, and a worker that waits in that cannot be aborted."""
        x = torch.zeros(1, device=device)
        self.all_gather(x)
        if self.layout.dp_size > 1:
            self.ep_all_gather(x)
        if not self.layout.is_first:
            self.recv_from_previous_stage(x)
        if not self.layout.is_last:
            self.send_to_next_stage(x)
        x.item()


def _gather(x: torch.Tensor, group_size: int, group: distributed.ProcessGroup | None) -> torch.Tensor:
    assert _all_gather
    gathered = x.new_empty(group_size, *x.shape)
    if len(x):
        with _communicating():
            _all_gather(gathered.flatten(0, 1), x.contiguous(), group)
    return gathered


@contextlib.contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CommunicationError(first_line(error)) from None
