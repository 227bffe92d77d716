"""What a kernel backend provides. Weights and the KV cache are in the model's dtype, or quantised.

Activations are contiguous float32. Only the outputs of attention and of a gated linear layer, which go straight into
a matrix multiplication, may be narrower.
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


class CaptureRefused(Exception):
    """A step does something that a replay would leave out, so it must run eagerly. None of it has run yet."""


@dataclass(frozen=True, slots=True)
class RMSNormParams:
    """An RMS norm that a kernel applies to its input. The weight is float32."""

    weight: torch.Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Says which sequence and position each row belongs to. A span is consecutive tokens of one sequence."""

    spans: torch.Tensor  # int32 [num_spans, 4]: first row, number of rows, first position, offset into `block_tables`
    block_tables: torch.Tensor  # int32, the block ids of all the sequences end to end


class Ceilings(NamedTuple):
    """The ceilings of a roofline plot: the most that this machine can read and compute."""

    bytes_per_s: float
    operations_per_s: float  # in the model's dtype
    matmul_operations_per_s: float  # operations in the type of the weights, which may be integers


class LoRAShape(NamedTuple):
    """The room that a linear layer keeps for LoRA adapters."""

    num_slots: int  # Slots are numbered from 1, as 0 stands for no adapter.
    max_rank: int
    output_sizes: tuple[int, ...]  # of the projections that are merged into the layer, which are three at most


class LoRAWeights(NamedTuple):
    """One adapter's change to a linear layer: B @ A for each merged projection. The rank is even."""

    lora_a: torch.Tensor  # [num_projections * rank, input_size]
    lora_b: torch.Tensor  # [the outputs of all the projections, rank]


class MoERouting(NamedTuple):
    """Each token goes to its `top_k` likeliest experts, which are weighted by the softmax of the router's logits."""

    num_experts: int
    local_experts: range  # those that this worker holds
    top_k: int
    renormalize: bool  # whether the weights of the chosen experts add up to 1


class LinearKernel(Protocol):
    """A weight matrix in the backend's own layout, and the operations on it."""

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns norm(x) @ weight.T + bias. With a `residual`, it adds that to the residual in place and returns it.

        `lora_indices` is int32 [num_tokens]: the slot of each row's adapter, or 0 for none.
        """

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        """Looks up rows of the weight, which must be plain or int8."""

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        """Fills or clears a LoRA slot. Steps that do not use that slot may run meanwhile, on another thread."""


class MoEKernel(Protocol):
    """This worker's experts of one layer, fused with their routing."""

    def __call__(
        self, x: torch.Tensor, router_logits: torch.Tensor, *, norm: RMSNormParams | None, residual: torch.Tensor
    ) -> torch.Tensor:
        """Adds the local experts' outputs for norm(x) to `residual` in place. The logits cover all the experts."""


class PagedAttention(Protocol):
    """Attention over one KV cache. `layer` is an index among the layers of a block.

    `qkv` is [num_tokens, (num_heads + 2 * num_kv_heads) * head_dim].
    """

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        cos_sin_cache: torch.Tensor,
        qk_norm: RMSNormParams | None = None,
    ) -> None:
        """Applies `qk_norm` and RoPE to the queries and keys in place, and writes keys and values to the KV cache.

        `cos_sin_cache` is float32 [num_positions, head_dim] on the device, with a position's cosines before its sines.
        The norm's weight is [2, head_dim], with a row for the queries and a row for the keys.
        """

    def attend(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sliding_window: int = 0,
        logits_soft_cap: float = 0,
    ) -> torch.Tensor:
        """Returns the causal attention of the queries over the KV cache, as [num_tokens, num_heads * head_dim].

        `sliding_window` includes the query's own position, and no block that lies wholly behind it is read.
        With `logits_soft_cap`, a score becomes cap * tanh(score / cap). A value of 0 turns either off.
        """


class Kernels(Protocol):
    name: str
    device: Device
    is_async: bool  # Its calls may return before their work is done.
    max_decode_query_len: int  # A span of at most this many tokens must be passed as one span for each token.
    page_layout: str  # Nodes can exchange blocks only if this is the same.

    def create_linear(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, lora: LoRAShape | None = None
    ) -> LinearKernel:
        """A gated layer's weight is the gate projection above the up projection, and it returns silu(gate) * up."""

    def create_moe(self, weights: Iterable[tuple[Weight, Weight]], routing: MoERouting) -> MoEKernel:
        """Each local expert has a gated weight and a down projection. All experts must be quantised alike."""

    def allocate_kv_cache(self, num_blocks: int, shard: KVShard, page_bytes: int) -> tuple[torch.Tensor, KVCacheBuffer]:
        """Returns two views of one new KV cache: the tensor for `create_attention`, and the buffer for transfers."""

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> PagedAttention:
        """`kv_cache` is uint8 [num_blocks, block_bytes]."""

    def capture_sizes(self, max_num_tokens: int, *, has_collectives: bool) -> list[int]:
        """Returns the batch sizes that are worth capturing, in rising order."""

    def capture(self, step: Step) -> Step:
        """Returns a quicker way to run `step` again on the new contents of its inputs.

        It either captures everything that the step does or raises `CaptureRefused`. It never leaves an operation out.
        """

    def ceilings(self, *, on_integers: bool) -> Ceilings:
        """Measures the most that its threads can read and compute, with weights that may be integers."""

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor: ...

    def sample(self, logits: torch.Tensor, sampling_rows: list[SamplingRow]) -> torch.Tensor:
        """Returns an int32 token for each row, or -1 for a row with a NaN or with no finite maximum."""
