"""What a kernel back end provides. Weights and KV are in the model's dtype, or quantised.

Activations are contiguous fp32. Only the results of attention and of a gate, which go straight into
a product, may be narrower.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from common_engine.distributed.device import Device, Step
from common_engine.kernels.quantization import Weight
from common_engine.kernels.sampling_row import SamplingRow
from common_engine.kv_cache.memory import KVCacheBuffer
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.kv_cache.shard import KVShard


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation."""

    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Which sequence and position each row belongs to. A run is consecutive tokens of one sequence."""

    spans: torch.Tensor  # int32 [runs, 4]: first row, rows, first position, offset into `block_tables`
    block_tables: torch.Tensor  # int32, the sequences' block ids end to end


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    tokens: torch.Tensor  # int32 [rows]
    slots: torch.Tensor  # int32 [rows]: where each row's adapter is, or 0 for none
    runs: AttentionMetadata
    output_rows: torch.Tensor | None  # int32, the rows whose logits are wanted; None for all
    output_runs: AttentionMetadata  # the runs of those rows alone
    hidden: torch.Tensor | None  # [rows, hidden size], from the stage before, or for a drafter's head


class Ceilings(NamedTuple):
    bytes_per_s: float
    operations_per_s: float  # in the model's dtype
    products_per_s: float  # the same, on the weights' type


class Sight(NamedTuple):
    """What a layer's queries see. 0 turns either off."""

    window: int = 0  # positions, the query's own included
    softcap: float = 0  # a score becomes softcap * tanh(score / softcap)


class Bank(NamedTuple):
    """A layer's room for adapters."""

    slots: int  # counted from 1
    rank: int  # the largest
    parts: tuple[int, ...]  # the rows of each layer that is fused into it, three at most


class LowRank(NamedTuple):
    """An adapter adds up @ down to each part's weight. The rank is even."""

    down: torch.Tensor  # [parts * rank, inputs]
    up: torch.Tensor  # [the rows of all parts, rank]


class Routing(NamedTuple):
    """Each token takes its `active` likeliest experts, weighted by their probabilities."""

    total: int
    own: range  # that this worker holds
    active: int
    renormalize: bool  # the chosen ones' weights add up to 1


class Linear(Protocol):
    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: Norm | None = None,
        add_to: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """norm(x) @ weight.T + bias, added in place to `add_to` if there is one. `slots` are as in `ForwardBatch`."""


class Table(Linear, Protocol):
    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """An embedding lookup in the weight, which is plain or int8."""


class Packed(Table, Protocol):
    def hold(self, slot: int, adapter: LowRank | None) -> None:
        """Fills a slot of its bank. Steps that do not use that slot may run meanwhile, on another thread."""


class Experts(Protocol):
    def __call__(self, x: torch.Tensor, logits: torch.Tensor, norm: Norm, *, add_to: torch.Tensor) -> torch.Tensor:
        """Adds what its own experts make of norm(x). `logits` are the router's, for all the experts."""


class PagedAttention(Protocol):
    """`qkv` is [rows, (heads + 2 kv_heads) * head_size]."""

    def rotate_and_store(
        self, qkv: torch.Tensor, layer: int, runs: AttentionMetadata, head_norm: Norm | None = None
    ) -> None:
        """Applies `head_norm` and RoPE to the queries and keys in place, and writes keys and values to their pages.

        The norm's weight is [2, head_size]: for queries, and for keys.
        """

    def attend(self, qkv: torch.Tensor, layer: int, runs: AttentionMetadata, sight: Sight) -> torch.Tensor:
        """Causal attention of the queries over their pages: [rows, heads * head_size].

        It reads no block that lies wholly behind the window.
        """


class Kernels(Protocol):
    name: str
    device: Device
    queues_work: bool  # its calls may return before their work is done
    short_run: int  # a run of at most so many tokens must come as a run for each
    page_layout: str  # nodes can exchange blocks only if it is the same

    def pack(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, bank: Bank | None = None
    ) -> Packed:
        """A gated layer's weight is the gate above the up projection, and it yields silu(gate) * up."""

    def experts(self, weights: Iterable[tuple[Weight, Weight]], routing: Routing) -> Experts:
        """Each has a gated weight and a down projection. All are of one kind."""

    def allocate(self, num_blocks: int, shard: KVShard, page_bytes: int) -> tuple[torch.Tensor, KVCacheBuffer]:
        """A pool, as `attention` takes it and as transfers do."""

    def attention(self, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor) -> PagedAttention:
        """`pool` is uint8 [blocks, block_bytes], and `rotary` is the table of `rope.py`."""

    def replay_sizes(self, most_rows: int, *, with_peers: bool) -> list[int]:
        """The sizes of step that are worth recording, rising. `with_peers`, a step also calls torch."""

    def record(self, step: Step) -> Step:
        """A quicker way to run `step` again on its inputs' new contents."""

    def ceilings(self, *, on_integers: bool) -> Ceilings:
        """Measures the most that its threads can read and compute, with weights that may be integers."""

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor: ...

    def sample(self, logits: torch.Tensor, draws: list[SamplingRow]) -> torch.Tensor:
        """An int32 token for each row, or -1 for a row with a NaN or with no finite maximum."""
