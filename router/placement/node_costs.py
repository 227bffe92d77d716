"""A node's limits and step times, which hold whatever its load is. All times are in seconds."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Protocol

from common_engine.scheduler.step_time import Drafting, StepTime

# During a rollout, the autoscaler may read /cluster from a router of release 0.1.0, which lacks these fields.
_OPTIONAL_COSTS = (
    *("window_size", "window_share", "window_pair_share", "all_experts", "expert_share", "state_blocks"),
    *Drafting._fields,
)


@dataclass(frozen=True)
class Capacity:
    """A node's scheduler limits, and its time to fetch one block. /cluster shows these fields by name."""

    block_size: int = 16
    blocks: int = 0
    max_num_seqs: int = 1
    max_num_batched_tokens: int = 1
    peer_block_seconds: float = 0
    store_block_seconds: float = 0
    state_blocks: int = 0  # what each sequence's recurrent state takes of `blocks`, beside its tokens

    @property
    def num_tokens(self) -> int:
        return self.blocks * self.block_size

    def num_sequences_that_fit(self, mean_context: float) -> float:
        return self.num_tokens / (mean_context + self.state_blocks * self.block_size)


@dataclass(frozen=True)
class NodeCosts:
    """What the autoscaler and the simulator need to model a node."""

    step_time: StepTime
    capacity: Capacity
    max_model_len: int
    pp_size: int = 1
    dp_size: int = 1  # The other fields are those of one rank.

    @property
    def num_steps_at_once(self) -> int:
        return self.pp_size * self.dp_size

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return min(self.max_model_len, self.capacity.num_tokens)

    @classmethod
    def of(cls, node: Mapping[str, Any]) -> "NodeCosts":
        """Reads a node's entry in /cluster, and ignores the fields that a newer release may have added."""
        step_time = _known_fields(node["step_time"], StepTime)
        capacity = _known_fields(node["capacity"], Capacity)
        sizes = (node.get(name) or 1 for name in ("pipeline_parallel_size", "data_parallel_size"))
        return cls(StepTime(**step_time), Capacity(**capacity), node["max_model_len"], *sizes)


def _known_fields(values: Mapping[str, Any], of_class: type) -> dict[str, Any]:
    values = dict.fromkeys(_OPTIONAL_COSTS, 0) | dict(values)
    return {field.name: values[field.name] for field in fields(of_class)}


class ModeledNode(Protocol):
    """A `NodeCosts`, or a router's view of a running node."""

    @property
    def step_time(self) -> StepTime: ...

    @property
    def capacity(self) -> Capacity: ...

    @property
    def pp_size(self) -> int: ...


def largest_batch(node: ModeledNode, mean_context: float, max_seconds: float) -> int:
    """Returns the most sequences that fit on a rank and each get a token within that time, and at least 1."""
    capacity = node.capacity
    fitting_sizes = range(1, min(capacity.max_num_seqs, int(capacity.num_sequences_that_fit(mean_context))) + 1)
    num_in_time = bisect.bisect(fitting_sizes, max_seconds, key=lambda size: batch_seconds(node, size, mean_context))
    return max(num_in_time, 1)


def batch_seconds(node: ModeledNode, num_sequences: int, mean_context: float) -> float:
    """Predicts the time between two tokens with no prefill. A pipeline's steps share its sequences."""
    return node.step_time.token_seconds(math.ceil(num_sequences / node.pp_size), mean_context)
