"""What a kernel back end provides. Weights and KV are in the model's dtype.

Activations are contiguous fp32. Only the results of attention and of a gate, which go straight into
a product, may be narrower.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from common_engine.devices.device import Device, Step
from common_engine.kernels.draws import DrawSettings
from common_engine.kernels.pages import PageLayout
from common_engine.memory.blocks import Pool
from common_engine.memory.shard import Shard


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation."""

    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class Runs:
    """Which sequence and position each row belongs to. A run is consecutive tokens of one sequence."""

    spans: torch.Tensor  # int32 [runs, 4]: first row, rows, first position, offset into `block_tables`
    block_tables: torch.Tensor  # int32, the sequences' block ids end to end


@dataclass(frozen=True, slots=True)
class Batch:
    tokens: torch.Tensor  # int32 [rows]
    runs: Runs
    output_rows: torch.Tensor | None  # int32, the rows whose logits are wanted; None for all
    output_runs: Runs  # the runs of those rows alone
    hidden: torch.Tensor | None  # [rows, hidden size], from the stage before, or for a drafter's head


class Ceilings(NamedTuple):
    bytes_per_s: float
    operations_per_s: float  # in the model's dtype
    products_per_s: float  # the same, on the weights' type


class Linear(Protocol):
    def __call__(
        self, x: torch.Tensor, *, norm: Norm | None = None, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        """norm(x) @ weight.T + bias, added in place to `add_to` if there is one."""


class Table(Linear, Protocol):
    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """An embedding lookup in the weight."""


class PagedAttention(Protocol):
    """`qkv` is [rows, (heads + 2 kv_heads) * head_size]."""

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, runs: Runs) -> None:
        """Applies RoPE to the queries and keys in place, and writes the keys and values to their pages."""

    def attend(self, qkv: torch.Tensor, layer: int, runs: Runs) -> torch.Tensor:
        """Causal attention of the queries over their pages: [rows, heads * head_size]."""


class Kernels(Protocol):
    name: str
    device: Device
    queues_work: bool  # its calls may return before their work is done
    short_run: int  # a run of at most so many tokens must come as a run for each
    page_layout: str  # nodes can exchange blocks only if it is the same

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None, *, gated: bool = False) -> Table:
        """A gated layer's weight is the gate above the up projection, and it yields silu(gate) * up."""

    def allocate(self, num_blocks: int, shard: Shard, page_bytes: int) -> tuple[torch.Tensor, Pool]:
        """A pool, as `attention` takes it and as transfers do."""

    def attention(self, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor) -> PagedAttention:
        """`pool` is uint8 [blocks, block_bytes], and `rotary` is the table of `rope.py`."""

    def replay_sizes(self, most_rows: int, *, with_peers: bool) -> list[int]:
        """The sizes of step that are worth recording, rising. `with_peers`, a step also calls torch."""

    def record(self, step: Step) -> Step:
        """A quicker way to run `step` again on its inputs' new contents."""

    def ceilings(self) -> Ceilings:
        """Measures the most that its threads can read and compute."""

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor: ...

    def sample(self, logits: torch.Tensor, draws: list[DrawSettings]) -> torch.Tensor:
        """An int32 token for each row, or -1 for a row with a NaN or with no finite maximum."""
