"""What a kernel backend provides. Weights and the KV cache are in the model's dtype, or quantised.

Activations are contiguous float32. Only the outputs of attention, and of a linear layer with an activation or with
`narrow_output`, may be narrower. An argument that is called a view may be a range of a tensor's columns.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch

from common_engine.distributed.device import Device, Step
from common_engine.kernels.quantization import Weight
from common_engine.kernels.sampling_row import PackedSamplingRows, PenaltyRows
from common_engine.kv_cache.memory import KVCacheBuffer
from common_engine.kv_cache.page_layout import LatentLayout, PageLayout, StateLayout
from common_engine.kv_cache.shard import KVShard

# The function that turns a router's logits into the scores of its experts.
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


class CaptureRefused(Exception):
    """A step does something that a replay would leave out, so it must run eagerly. None of it has run yet."""


@dataclass
class RMSNormParams:
    """An RMS norm that a kernel applies to its input. The weight is float32."""

    weight: torch.Tensor
    eps: float


@dataclass(frozen=True)
class Activation:
    """An elementwise function. A gated one takes a gate and an up value, and returns function(gate) * up.

    "scale" is alpha * x, and "soft_cap" is limit * tanh(x / limit). "swiglu_oai" is x * sigmoid(alpha * x) of a gate
    that is at most `limit`, times 1 + an up value that is clamped to that limit.
    "clamped_silu" is silu(min(gate, limit)) * clamp(up, -limit, limit).
    """

    function: Literal[
        "silu", "gelu", "gelu_tanh", "sigmoid", "relu", "relu2", "swiglu_oai", "clamped_silu", "soft_cap", "scale"
    ]
    is_gated: bool = False
    alpha: float = 1.0
    limit: float = 0.0


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Says which sequence and position each row belongs to. A span is consecutive tokens of one sequence."""

    spans: torch.Tensor  # int32 [num_spans, 4]: first row, number of rows, first position, offset into `block_tables`
    block_tables: torch.Tensor  # int32, the block ids of all the sequences end to end
    max_query_len: int  # No span has more tokens than this.
    # A backend may keep here what it has derived from the spans, for the later layers of the same forward pass.
    plans: dict[Hashable, torch.Tensor] = field(default_factory=dict, init=False)


class MRoPEParams(NamedTuple):
    """Multi-axis RoPE. A token has a position in time, height and width, and each frequency follows one of them."""

    positions: torch.Tensor  # int32 [num_tokens, 3]
    axes: torch.Tensor  # int32 [rotary_dim / 2]: the axis of each frequency


class RopeParams(NamedTuple):
    """What happens to queries, keys and values between their projection and attention."""

    # This is float32 [num_positions, rotary_dim], with a position's cosines before its sines. The first `rotary_dim`
    # values of each query and key head are rotated.
    cos_sin_cache: torch.Tensor
    qk_norm: RMSNormParams | None = None  # It comes before the rotation. Its weight is [2, head_dim], queries first.
    query_scale: float = 1.0
    position_scales: torch.Tensor | None = None  # a further factor of the queries at each position
    kv_factors: tuple[float, float] = (1.0, 1.0)  # The keys and the values are multiplied by these as they are stored.
    mrope: MRoPEParams | None = None  # Without it, a token is rotated by its position in its sequence.


class AttentionOptions(NamedTuple):
    # The window includes the query's own position, and no block that lies wholly behind it is read. 0 means none.
    sliding_window: int = 0
    is_chunked: bool = False  # The window starts at the last multiple of its size.
    logits_soft_cap: float = 0  # Unless this is 0, a score becomes cap * tanh(score / cap).
    sinks: torch.Tensor | None = None  # float32 [num_heads]: the score of one more position, whose value is zero
    # int32 [num_tokens]: how many positions each token attends to, if not just those up to its own. Within a span they
    # never fall, and are above the span's first position. A window still starts from the token's own position.
    context_lens: torch.Tensor | None = None
    # float32 [num_heads, 2 * max_distance + 1]: what is added to a score, by the key's position minus the query's.
    # The middle column is for a distance of 0, and the outer two also stand for all greater distances.
    relative_bias: torch.Tensor | None = None

    @property
    def max_distance(self) -> int:
        return 0 if self.relative_bias is None else self.relative_bias.shape[1] // 2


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
    """Each token goes to the `top_k` experts with the highest scores, which are then their weights."""

    num_experts: int
    local_experts: range  # those that this worker holds
    top_k: int
    renormalize: bool  # whether the weights of the chosen experts add up to 1
    scoring: Scoring = "softmax"
    # float32 [num_experts], which is added to the scores for the choice, but not for the weights. Softmax takes none.
    correction_bias: torch.Tensor | None = None
    # Experts are chosen only from the `top_k_groups` groups whose two best corrected scores have the highest sum.
    num_groups: int = 1
    top_k_groups: int = 1
    expert_scales: torch.Tensor | None = None  # float32 [num_experts], a further factor of each expert's weight
    weights_input: bool = False  # The weight multiplies an expert's input, and not its output.
    # int32 [vocab_size, top_k]. With this table, a token's id decides its experts, and the scores only weight them.
    expert_table: torch.Tensor | None = None


class ExpertWeights(NamedTuple):
    gate_up: Weight  # only the up projection, if the activation is not gated
    down: Weight
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None


class ScanParams(NamedTuple):
    """The parameters of a recurrent layer. The tensors are float32 [num_heads], and have Mamba-2's names."""

    A: torch.Tensor  # A state decays by exp(A * time step).
    dt_bias: torch.Tensor
    D: torch.Tensor  # the share of a value that goes straight to the output
    dt_limit: tuple[float, float] = (0.0, float("inf"))


class PartialAttention(NamedTuple):
    """The result of attention over a part of each token's context, with which further parts can be merged."""

    output: torch.Tensor | None  # [num_tokens, num_heads * latent_dim], or None for zeros
    lse: torch.Tensor  # a view of [num_tokens, num_heads]: the logarithm of the sum of exp(score)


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


class BatchedLinearKernel(Protocol):
    """A matrix of its own for each head."""

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Takes a view of [num_tokens, num_heads * input_size], and returns [num_tokens, num_heads * output_size]."""


class MoEKernel(Protocol):
    """This worker's experts of one layer, fused with their routing.

    Workers that exchange rows in mid-layer call the five stages instead, from `route` to `combine`, and get the same
    bits. Between those there is a row for each pair of a token and one of its experts. `sorted_rows` is int32
    [num_tokens, top_k], with each pair's row. `experts` is int32, and has each row's local expert, in rising order.
    """

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the local experts' outputs for norm(x), added in place to any `residual`.

        The logits cover all the experts. Only a routing with an `expert_table` needs the `input_ids`.
        """

    def route(self, router_logits: torch.Tensor, input_ids: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the weights and the int32 ids of each token's experts, both as [num_tokens, top_k]."""

    def permute(self, x: torch.Tensor, norm: RMSNormParams | None, sorted_rows: torch.Tensor) -> torch.Tensor:
        """Returns a copy of norm(x) in each of a token's rows."""

    def run_gate_up(self, x: torch.Tensor, experts: torch.Tensor, input_weights: torch.Tensor | None) -> torch.Tensor:
        """Returns the activation of the first projections. A routing with `weights_input` needs each row's weight."""

    def run_down(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor: ...

    def combine(
        self,
        expert_outputs: torch.Tensor,
        sorted_rows: torch.Tensor,
        topk_weights: torch.Tensor,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns the weighted sum of each token's rows, added in place to any `residual`."""

    def expert_tensors(self, index: int) -> list[torch.Tensor]:
        """Returns views of all that a local expert consists of. Copying another's into them replaces the expert."""


class PagedAttention(Protocol):
    """Attention over one KV cache. `layer` is an index among the layers of a block.

    `qkv` is [num_tokens, (num_heads + 2 * num_kv_heads) * head_dim].
    """

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, rope: RopeParams) -> None:
        """Applies `rope` to the queries and keys in place, and writes the keys and values to the KV cache."""

    def attend(
        self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, options: AttentionOptions
    ) -> torch.Tensor:
        """Returns the attention of the queries over the KV cache, as [num_tokens, num_heads * head_dim].

        Only the queries are read, so `qkv` may end after them.
        """

    def store_and_attend(
        self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, rope: RopeParams, options: AttentionOptions
    ) -> torch.Tensor:
        """Does both, which a backend may fuse. Each span must be another sequence's, and `qkv` is left undefined."""
        self.rotate_and_store(qkv, layer, metadata, rope)
        return self.attend(qkv, layer, metadata, options)


class LatentAttention(Protocol):
    """Attention over a cache of latent vectors, each of which is the key and the value of all the heads.

    If the layout has a `compress_ratio`, the cache has one position for each group of that many tokens. Only a group's
    last token is stored, and only that token and later ones see the position.
    """

    def store(self, entries: torch.Tensor, layer: int, metadata: AttentionMetadata, first_column: int = 0) -> None:
        """Writes each row into its position's row of the cache, from this column of `LatentLayout` on."""

    def select_positions(
        self, queries: torch.Tensor, weights: torch.Tensor, layer: int, metadata: AttentionMetadata, top_k: int
    ) -> torch.Tensor:
        """Returns int32 [num_tokens, top_k]: each token's positions with the highest scores, in rising order.

        A position's score is the sum over the indexer's heads of weight * relu(query . key). A tie goes to the earlier
        position. If a token has fewer positions than `top_k`, the rest of its row is undefined.
        """

    def attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns [num_tokens, num_heads * latent_dim], over the selected `positions` or else over all earlier ones.

        `q_rope` is a view. The two parts of the queries meet the two parts of the cache's rows.
        """

    def attend_and_merge(
        self,
        q: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        earlier: PartialAttention,
        *,
        positions: torch.Tensor | None = None,
        sliding_window: int = 0,
    ) -> PartialAttention:
        """Returns the result of one softmax over what `earlier` covers and over this cache, which has no RoPE keys."""


class RecurrentKernel(Protocol):
    """The operations on recurrent states. They take views, and go token by token in prefill as in decode.

    A span's table names the block with the state before it, which counts as zero at position 0. Then it names, for each
    token, the block that gets the state after that token, or has -1.
    """

    def conv(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, layer: int, metadata: AttentionMetadata
    ) -> torch.Tensor:
        """Returns the SiLU of a causal convolution of each channel. `weight` is float32 [kernel size, channels]."""

    def scan(
        self,
        qkv: torch.Tensor,
        dt: torch.Tensor,
        beta: torch.Tensor | None,
        params: ScanParams,
        layer: int,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        """Updates each head's state S with the output of `conv`, and returns q @ S + D * v for each token and head.

        The time step is softplus(dt + dt_bias), within `dt_limit`. S decays, and then gains the outer product of k and
        an update. In Mamba-2 the update is time step * v. With `beta`, it is the delta rule's
        sigmoid(beta) * (v - k @ S), where k has unit length and q has the length 1 / sqrt(state_size).
        """

    def selective_scan(
        self,
        x: torch.Tensor,
        dt: torch.Tensor,
        bc: torch.Tensor,
        A: torch.Tensor,
        D: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        """Mamba-1's scan, in which every channel of `x` has a time step and a state S of its own.

        With t = softplus(dt), S becomes exp(t * A) * S + t * x * B, and the result is C . S + D * x. `bc` has B and
        then C. `A` is float32 [num_heads, state_size, head_dim], like the states, and `D` is float32 [channels].
        """


class Kernels(Protocol):
    name: str
    device: Device
    is_async: bool  # Its calls may return before their work is done.
    captures_prefill: bool  # Launches cost it so much that even a step with a prompt is worth padding for a replay.
    page_layout: str  # Nodes can exchange blocks only if this is the same.

    def create_linear(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        *,
        activation: Activation | None = None,
        lora: LoRAShape | None = None,
        narrow_output: bool = False,
    ) -> LinearKernel:
        """With a gated activation, the weight is the gate projection above the up projection.

        With `narrow_output`, the backend may return the model's dtype in place of float32.
        """

    def create_batched_linear(self, weights: Sequence[torch.Tensor]) -> BatchedLinearKernel: ...

    def create_moe(self, weights: Iterable[ExpertWeights], routing: MoERouting, activation: Activation) -> MoEKernel:
        """Takes the weights of the local experts, which must all be quantised alike."""

    def normalize(
        self,
        x: torch.Tensor,
        norm: RMSNormParams,
        *,
        group_size: int = 0,
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        add_to_out: bool = False,
    ) -> torch.Tensor:
        """Returns the RMS norm of each row of a view, or of each `group_size` columns. The weight covers the whole row.

        With a `bias` it is a layer norm, which first subtracts the mean. `out` is a view, and may be `x` itself.
        """

    def concat(self, views: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns a new tensor with the views' columns side by side."""

    def copy(self, view: torch.Tensor) -> torch.Tensor:
        """Returns a contiguous copy. Unlike torch's own, it can be captured on every backend."""

    def activate(
        self,
        x: torch.Tensor,
        activation: Activation,
        *,
        up: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the activation of a view, added in place to any `residual`. As a gate, `x` may have one column."""

    def rotate(
        self,
        x: torch.Tensor,
        head_dim: int,
        metadata: AttentionMetadata,
        cos_sin_cache: torch.Tensor,
        *,
        position_step: int = 1,
        inverse: bool = False,
    ) -> None:
        """Applies RoPE in place to each head of a view, as `PagedAttention.rotate_and_store` does, or undoes it.

        Each position is first rounded down to a multiple of `position_step`.
        """

    def compress(
        self,
        kv_gate: torch.Tensor,
        position_bias: torch.Tensor,
        head_dim: int,
        states: torch.Tensor,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        """Returns [num_tokens, head_dim]: for each token, the weighted mean of the values of its group so far.

        `position_bias` is float32 [tokens in a group, width]. `kv_gate` has `width` values and then as many gates. Each
        column's weights are the softmax of its gates plus the bias. If `width` is twice `head_dim`, groups overlap:
        the first half of the columns counts towards the next group.

        The softmax is computed online. `states` is a float32 view of [num_blocks, 3 * width] that holds each column's
        maximum, total weight and weighted sum. The tables are those that `RecurrentKernel` describes.
        """

    def hyper_connection_weights(
        self, logits: torch.Tensor, num_streams: int, num_iterations: int, eps: float
    ) -> torch.Tensor:
        """Turns [num_tokens, 2 * num_streams + num_streams**2] logits into as many weights.

        The first part becomes sigmoid + eps, and the second 2 * sigmoid. The rest is a square matrix, which becomes the
        softmax of its rows, and is then made doubly stochastic by Sinkhorn's iterations.
        """

    def mix_streams(
        self, x: torch.Tensor, weights: torch.Tensor, hidden_size: int, *, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns weighted sums of the streams of `hidden_size` values in each row, added in place to any `residual`.

        `weights` is a view of [num_tokens, input streams * output streams].
        """

    def allocate_kv_cache(self, num_blocks: int, shard: KVShard, page_bytes: int) -> tuple[torch.Tensor, KVCacheBuffer]:
        """Returns two views of one new KV cache: the tensor for `create_attention`, and the buffer for transfers."""

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> PagedAttention:
        """`kv_cache` is uint8 [num_blocks, block_bytes]."""

    def create_latent_attention(
        self, layout: LatentLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> LatentAttention: ...

    def create_recurrent(self, layout: StateLayout, kv_cache: torch.Tensor) -> RecurrentKernel: ...

    def capture_sizes(self, max_num_tokens: int, *, has_collectives: bool) -> list[int]:
        """Returns the numbers of tokens that are worth capturing, in rising order."""

    def capture(self, step: Step) -> Step:
        """Returns a quicker way to run `step` again on the new contents of its inputs.

        It either captures everything that the step does or raises `CaptureRefused`. It never leaves an operation out.
        """

    def ceilings(self, *, integer_bits: int) -> Ceilings:
        """Measures the most that its threads can read and compute, for a model's `integer_activation_bits`."""

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor: ...

    def apply_penalties(self, logits: torch.Tensor, token_counts: torch.Tensor, penalties: PenaltyRows) -> None:
        """Applies the repetition penalty in place, and then the presence and frequency penalties.

        `token_counts` is int32 [num_slots, vocab_size], and `PenaltyRows` describes it.
        """

    def sample(self, logits: torch.Tensor, sampling_rows: PackedSamplingRows) -> torch.Tensor:
        """Returns an int32 token for each row, or -1 for a row with a NaN or with no finite maximum."""
