"""Decides which expert each slot of the expert-parallel workers holds. It needs no torch.

A slot is what vLLM calls a physical expert. Every worker has as many, and they are numbered worker by worker.
A placement is an array with each slot's expert.
An expert that is in several slots has its tokens divided evenly among those replicas.
"""

import numpy as np
import numpy.typing as npt

Placement = npt.NDArray[np.int64]
Loads = npt.NDArray[np.float64]  # the tokens of each expert

# Experts move only if that takes this share off the busiest worker, because a smaller gain may be noise.
_MIN_GAIN = 0.03


def initial_placement(num_experts: int, num_slots: int) -> Placement:
    """The experts are in order, and the redundant slots repeat the first ones."""
    return np.arange(num_slots) % num_experts


def worker_loads(placement: Placement, loads: Loads, num_workers: int) -> Loads:
    slot_loads = (loads / np.bincount(placement))[placement]
    totals: Loads = slot_loads.reshape(num_workers, -1).sum(axis=1)
    return totals


def rebalance(placement: Placement, loads: Loads, num_workers: int) -> Placement:
    """Returns a placement with a less busy busiest worker, or the same one. Equal arguments give equal results."""
    replicas = _replicate(loads, len(placement), num_workers)
    replica_loads = (loads / np.bincount(replicas))[replicas]
    packed = _pack(replica_loads, num_workers)
    _swap_while_better(packed, replica_loads)
    proposed = _keep_in_place(replicas[packed], placement.reshape(num_workers, -1))
    busiest_now = worker_loads(placement, loads, num_workers).max()
    is_better = worker_loads(proposed, loads, num_workers).max() < (1 - _MIN_GAIN) * busiest_now
    return proposed if is_better else placement


def _replicate(loads: Loads, num_slots: int, num_workers: int) -> Placement:
    """Returns the expert of each replica. Each spare slot goes to the expert whose replicas are then the busiest."""
    counts = np.ones(len(loads), np.int64)
    for _ in range(num_slots - len(loads)):
        # With more replicas than workers, two would share a worker and gain nothing.
        counts[np.argmax(np.where(counts < num_workers, loads / counts, -1))] += 1
    return np.arange(len(loads)).repeat(counts)


def _pack(replica_loads: Loads, num_workers: int) -> npt.NDArray[np.int64]:
    """Returns each worker's replicas as a row. From the busiest down, each goes to the least busy worker with room."""
    packed = np.empty((num_workers, len(replica_loads) // num_workers), np.int64)
    num_filled = np.zeros(num_workers, np.int64)
    totals = np.zeros(num_workers)
    for replica in np.argsort(-replica_loads, kind="stable"):
        worker = np.argmin(np.where(num_filled < packed.shape[1], totals, np.inf))
        packed[worker, num_filled[worker]] = replica
        num_filled[worker] += 1
        totals[worker] += replica_loads[replica]
    return packed


def _swap_while_better(packed: npt.NDArray[np.int64], replica_loads: Loads) -> None:
    """Swaps replicas between the busiest worker and another, since the last ones to be packed had little choice."""
    for _ in range(len(packed)):
        slot_loads = replica_loads[packed]
        totals = slot_loads.sum(axis=1)
        busiest = np.argmax(totals)
        # This is [the busiest worker's slot, the other worker, its slot].
        shifted = slot_loads[busiest][:, None, None] - slot_loads
        peaks = np.maximum(totals[busiest] - shifted, totals[:, None] + shifted)
        if peaks.min() >= totals[busiest]:
            return
        slot, worker, other_slot = np.unravel_index(np.argmin(peaks), peaks.shape)
        packed[busiest, slot], packed[worker, other_slot] = packed[worker, other_slot], packed[busiest, slot]


def _keep_in_place(proposed: npt.NDArray[np.int64], current: npt.NDArray[np.int64]) -> Placement:
    """Gives each worker the row of `proposed` that is most like its own, and leaves what they share in its slots."""
    unassigned: list[list[int]] = proposed.tolist()
    placement = []
    for held in current.tolist():
        overlaps = [len(set(row).intersection(held)) for row in unassigned]
        incoming = unassigned.pop(int(np.argmax(overlaps)))
        kept = {}
        for slot, expert in enumerate(held):
            if expert in incoming:
                incoming.remove(expert)
                kept[slot] = expert
        placement += [kept[slot] if slot in kept else incoming.pop() for slot in range(len(held))]
    return np.array(placement)
