"""Expert parallelism by all-to-all: each token goes to the workers that hold its experts, and their outputs come back.

A token's outputs are weighted and added up by the worker that sent it, in the order in which it chose the experts. So
the result is that of a single process, wherever the experts are.
"""

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from common_engine.distributed.expert_placement import Placement, initial_placement
from common_engine.kernels.interface import MoEKernel, RMSNormParams
from common_engine.layers.context import ModelContext
from common_engine.support.errors import EngineLost
from common_engine.support.math import cdiv


class AllToAllExperts:
    """One layer's experts. All the expert-parallel workers must call it, or `run_empty`, once in every step."""

    def __init__(self, ctx: ModelContext, kernel: MoEKernel, *, weights_input: bool) -> None:
        """`kernel` holds the experts of this worker's slots, as `initial_placement` assigns them."""
        moe = ctx.config.moe
        assert moe
        ctx.requires_eager = True  # The host must know how many rows go to each worker.
        ctx.expert_layers.append(self)
        self._kernel = kernel
        self._group = ctx.process_group
        self._layout = ctx.parallel
        self._device = ctx.kernels.device
        self._weights_input = weights_input
        self._hidden_size = moe.latent_size or ctx.config.hidden_size
        self._num_experts = moe.num_experts
        self._num_slots = moe.num_experts + ctx.parallel.num_redundant_experts
        self._slots_per_worker = self._num_slots // ctx.parallel.ep_size
        self._num_calls = 0
        self.has_run = False
        # The dummy steps of a start are not counted, because all their tokens choose the same experts.
        self.counts_own_tokens = False
        # These are the tokens that each slot has had, from all the workers. Every worker has the same numbers.
        self.slot_loads: npt.NDArray[np.int64] = np.zeros(self._num_slots, np.int64)
        self._set_placement(initial_placement(moe.num_experts, self._num_slots))
        if ctx.parallel.enable_eplb:
            kernel.expert_tensors(0)  # A kernel whose experts cannot move says so now, and not in a step.

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        self.has_run = True
        # The tensor-parallel workers all have the same tokens, so each sends only its share of them.
        share = cdiv(len(x), self._layout.tp_size)
        tokens = slice(self._layout.tp_rank * share, (self._layout.tp_rank + 1) * share)
        topk_weights, topk_ids = self._kernel.route(
            router_logits[tokens], None if input_ids is None else input_ids[tokens]
        )
        slots = self._choose_slots(topk_ids)
        order, sorted_rows = sort_pairs(slots)
        inputs = self._kernel.permute(x[tokens], norm, sorted_rows)
        input_weights = topk_weights.flatten()[order] if self._weights_input else None
        outputs = self._run_on_owners(inputs, input_weights, slots.flatten())
        own = self._kernel.combine(outputs, sorted_rows, topk_weights, None if residual is None else residual[tokens])
        if self._layout.tp_size == 1:
            return own if residual is None else residual
        gathered = self._group.all_gather(functional.pad(own, (0, 0, 0, share - len(own)))).flatten(0, 1)[: len(x)]
        return gathered if residual is None else residual.copy_(gathered)

    def run_empty(self) -> None:
        """Serves the other workers' tokens, with none of its own."""
        device = self._device.torch_device
        x = torch.empty(0, self._hidden_size, device=device)
        input_ids = torch.empty(0, dtype=torch.int32, device=device)
        self(x, x.new_empty(0, self._num_experts), norm=None, residual=None, input_ids=input_ids)

    def move_experts(self, placement: Placement) -> int:
        """Copies weights between the workers, all of which must call this. Returns how many slots it has refilled."""
        own_rank = self._layout.ep_rank
        sends = []
        receives = []
        arrivals = {}
        for slot in np.flatnonzero(placement != self.placement).tolist():
            target_rank, target_index = divmod(slot, self._slots_per_worker)
            source_rank, source_index = divmod(self._source_slot(placement[slot], target_rank), self._slots_per_worker)
            if source_rank == own_rank and target_rank == own_rank:
                arrivals[target_index] = [tensor.clone() for tensor in self._kernel.expert_tensors(source_index)]
            elif source_rank == own_rank:
                sends += [(tensor, target_rank) for tensor in self._kernel.expert_tensors(source_index)]
            elif target_rank == own_rank:
                # The slot's present expert may still be on its way to another worker, so the new one waits beside it.
                arrivals[target_index] = list(map(torch.empty_like, self._kernel.expert_tensors(target_index)))
                receives += [(tensor, source_rank) for tensor in arrivals[target_index]]
        # This waits for all the workers, so none moves an expert after the last step has failed in another.
        self.check_placement()
        self._group.ep_exchange(sends, receives)
        self._device.synchronize()
        self._group.check_not_aborted()
        for index, tensors in arrivals.items():
            for destination, tensor in zip(self._kernel.expert_tensors(index), tensors, strict=True):
                destination.copy_(tensor)
        self._set_placement(placement)
        return len(arrivals)

    def check_placement(self) -> None:
        """A move that was interrupted may have reached only some workers, which would then use the wrong experts."""
        if (self._gather_on_host(self._device.upload(self.placement)) != self.placement).any():
            raise EngineLost("A failure interrupted the moving of experts, and the workers disagree on where they are.")

    def _source_slot(self, expert: int, target_rank: int) -> int:
        """Returns the slot that holds the expert on the nearest worker, which is likeliest to be on the same host."""
        slots = np.flatnonzero(self.placement == expert)
        return int(slots[np.argmin(abs(slots // self._slots_per_worker - target_rank))])

    def _set_placement(self, placement: Placement) -> None:
        self.placement = placement
        num_replicas = np.bincount(placement)
        self._num_replicas = self._device.upload(num_replicas)
        self._first_replicas = self._device.upload(num_replicas.cumsum() - num_replicas)
        self._slots_by_expert = self._device.upload(np.argsort(placement, kind="stable"))

    def _choose_slots(self, topk_ids: torch.Tensor) -> torch.Tensor:
        """Tokens go to an expert's replicas round-robin. The offset varies, so that small batches are spread too."""
        self._num_calls += 1
        offset = self._num_calls + self._layout.ep_rank
        token_numbers = torch.arange(offset, offset + len(topk_ids), device=topk_ids.device)[:, None]
        replicas = token_numbers % self._num_replicas[topk_ids]
        return self._slots_by_expert[self._first_replicas[topk_ids] + replicas]

    def _run_on_owners(
        self, inputs: torch.Tensor, input_weights: torch.Tensor | None, pair_slots: torch.Tensor
    ) -> torch.Tensor:
        """Takes rows that are sorted by slot, and returns the output of each one's expert."""
        ep_rank = self._layout.ep_rank
        counts = self._gather_counts(pair_slots)
        num_sent = counts[ep_rank].sum(axis=1).tolist()
        num_received = counts[:, ep_rank].sum(axis=1).tolist()
        # The rows arrive sorted by sender and then by slot, and the kernel takes them sorted by slot.
        slots = np.tile(np.arange(self._slots_per_worker, dtype=np.int32), len(counts)).repeat(counts[:, ep_rank].flat)
        order = self._device.upload(np.argsort(slots, kind="stable"))
        experts = self._device.upload(np.sort(slots))
        inputs = self._group.ep_all_to_all(inputs, num_sent, num_received)[order]
        if input_weights is not None:
            input_weights = self._group.ep_all_to_all(input_weights, num_sent, num_received)[order]
        outputs = self._kernel.run_down(self._kernel.run_gate_up(inputs, experts, input_weights), experts)
        outputs = torch.empty_like(outputs).index_copy_(0, order, outputs)
        return self._group.ep_all_to_all(outputs, num_received, num_sent)

    def _gather_counts(self, pair_slots: torch.Tensor) -> npt.NDArray[np.int64]:
        """Returns the number of rows for each [sender, receiver, slot of the receiver], and adds them to the loads."""
        # torch's bincount would make the host wait for the GPU.
        rows_per_slot = pair_slots.new_zeros(self._num_slots).index_add_(0, pair_slots, torch.ones_like(pair_slots))
        messages = self._gather_on_host(functional.pad(rows_per_slot, (0, 1), value=int(self.counts_own_tokens)))
        counts = messages[:, :-1]
        self.slot_loads += messages[:, -1] @ counts
        return counts.reshape(len(counts), len(counts), -1)

    def _gather_on_host(self, x: torch.Tensor) -> npt.NDArray[np.int64]:
        (gathered,) = self._device.download([self._group.ep_all_gather(x)])()
        self._group.check_not_aborted()
        return gathered


def sort_pairs(experts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Sorts the pairs of a token and an expert by expert. Returns each row's pair, and each pair's row."""
    order = experts.flatten().argsort(stable=True)
    return order, order.argsort().int().view(experts.shape)
