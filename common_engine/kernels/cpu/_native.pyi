import enum

CORE_TABLE_BYTES: int
CORE_TABLE_SLOTS: int

class Dtype(enum.Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    float8 = 3
    int8 = 4
    int4 = 5
    nvfp4 = 6
    mxfp4 = 7
    w4a8 = 8

class ActivationFunction(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    sigmoid = 4
    relu = 5
    relu2 = 6
    swiglu_oai = 7
    clamped_silu = 8
    soft_cap = 9
    scale = 10

class Scoring(enum.Enum):
    softmax = 0
    sigmoid = 1
    sqrtsoftplus = 2

class Recording: ...

class CoreShare:
    def __init__(self, table: int, slot: int, own_threads: int, num_cores: int, /) -> None: ...

class Activation:
    def __init__(self, function: ActivationFunction, alpha: float, limit: float, /) -> None: ...

class View:
    def __init__(self, data: int, num_rows: int, num_columns: int, stride: int, /) -> None: ...

class Batch:
    def __init__(self, layer: int, spans: int, num_spans: int, block_tables: int, /) -> None: ...

class MergeOptions:
    def __init__(self, sliding_window: int, earlier_output: View, earlier_lse: View, lse: int, /) -> None: ...

class ScanParams:
    def __init__(self, a: int, dt_bias: int, d: int, dt_min: float, dt_max: float, /) -> None: ...

class Matrix:
    """A packed weight matrix. Here and below, a buffer is passed as its address. csrc/variant.h has the shapes."""

    def __init__(
        self,
        data: int,
        bias: int,
        dtype: Dtype,
        output_size: int,
        input_size: int,
        gated: bool,
        activation: Activation,
        num_columns: int,
        group_size: int,
        perm: int,
        output_scales: int,
        /,
    ) -> None: ...

class LoRASlots:
    """The LoRA slots of one linear layer."""

    def __init__(self, slots: int, dtype: Dtype, output_starts: list[int], /) -> None: ...
    def fill(self, slot: int, lora_a: Matrix, lora_b: Matrix, /) -> None: ...
    def clear(self, slot: int, /) -> None: ...

class MatrixList:
    def __init__(self, matrices: list[Matrix], /) -> None: ...

class Routing:
    def __init__(
        self,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        scoring: Scoring,
        correction_bias: int,
        num_groups: int,
        top_k_groups: int,
        expert_scales: int,
        weights_input: bool,
        expert_table: int,
        /,
    ) -> None: ...

class MoE:
    """The local experts of one MoE layer, and its routing."""

    def __init__(self, gate_ups: list[Matrix], downs: list[Matrix], first_expert: int, routing: Routing, /) -> None: ...

class KVCache:
    def __init__(
        self,
        data: int,
        dtype: Dtype,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        block_size: int,
        heads_per_slice: int,
        slice_stride: int,
        /,
    ) -> None: ...

class LatentCache:
    def __init__(
        self,
        data: int,
        dtype: Dtype,
        block_stride: int,
        num_heads: int,
        latent_dim: int,
        rope_dim: int,
        index_dim: int,
        positions_per_block: int,
        compress_ratio: int,
        /,
    ) -> None: ...

class StateCache:
    def __init__(
        self,
        data: int,
        num_heads: int,
        num_groups: int,
        state_size: int,
        head_dim: int,
        num_channels: int,
        conv_kernel_size: int,
        num_slices: int,
        num_layers: int,
        page_stride: int,
        /,
    ) -> None: ...

class Device:
    """The kernels for one instruction set, and the threads that run them."""

    def __init__(self, variant: str, threads: int | CoreShare, /) -> None: ...
    def active_threads(self) -> int: ...
    def record_into(self, recording: Recording | None, /) -> None: ...
    def replay(self, recording: Recording, /) -> None: ...
    def packed_bytes(self, matrix: Matrix, /) -> int: ...
    def pack(self, matrix: Matrix, rows: int, scales: int, /) -> None: ...
    def embed(self, matrix: Matrix, tokens: int, num_tokens: int, out: int, /) -> None: ...
    def linear(
        self, matrix: Matrix, x: int, out: int, num_rows: int, norm_weight: int, eps: float, add_to_out: bool, /
    ) -> None: ...
    def lora_linear(
        self,
        matrix: Matrix,
        x: int,
        out: int,
        num_rows: int,
        norm_weight: int,
        eps: float,
        add_to_out: bool,
        lora_slots: LoRASlots,
        lora_indices: int,
        /,
    ) -> None: ...
    def fused_moe(
        self,
        moe: MoE,
        x: int,
        out: int,
        num_rows: int,
        norm_weight: int,
        eps: float,
        add_to_out: bool,
        logits: int,
        input_ids: int,
        /,
    ) -> None: ...
    def moe_route(self, moe: MoE, logits: View, input_ids: int, weights: int, experts: int, /) -> None: ...
    def moe_linear(self, matrices: MatrixList, x: View, experts: int, row_scales: int, out: int, /) -> None: ...
    def moe_combine(
        self, moe: MoE, expert_outputs: View, sorted_rows: int, weights: int, out: View, add_to_out: bool, /
    ) -> None: ...
    def batched_linear(self, matrices: MatrixList, x: View, out: int, /) -> None: ...
    def normalize(
        self, x: View, weight: int, bias: int, eps: float, group_size: int, out: View, add_to_out: bool, /
    ) -> None: ...
    def activate(self, x: View, activation: Activation, up: View, out: View, add_to_out: bool, /) -> None: ...
    def rotate(
        self,
        x: View,
        head_dim: int,
        batch: Batch,
        cos_sin_cache: int,
        rotary_dim: int,
        position_step: int,
        inverse: bool,
        /,
    ) -> None: ...
    def rotate_and_store(
        self,
        kv_cache: KVCache,
        qkv: View,
        batch: Batch,
        cos_sin_cache: int,
        rotary_dim: int,
        norm_weight: int,
        eps: float,
        query_scale: float,
        position_scales: int,
        key_factor: float,
        value_factor: float,
        mrope_positions: int,
        mrope_axes: int,
        /,
    ) -> None: ...
    def attend(
        self,
        kv_cache: KVCache,
        qkv: View,
        batch: Batch,
        sliding_window: int,
        soft_cap: float,
        is_chunked: bool,
        sinks: int,
        context_lens: int,
        relative_bias: int,
        max_distance: int,
        out: int,
        /,
    ) -> None: ...
    def store_latent(self, cache: LatentCache, entries: View, batch: Batch, first_column: int, /) -> None: ...
    def select_positions(
        self, cache: LatentCache, queries: View, weights: View, batch: Batch, out: int, top_k: int, /
    ) -> None: ...
    def attend_latent(
        self,
        cache: LatentCache,
        q_latent: View,
        q_rope: View,
        batch: Batch,
        scale: float,
        positions: int,
        top_k: int,
        merge: MergeOptions,
        out: int,
        /,
    ) -> None: ...
    def conv(self, cache: StateCache, x: View, weight: int, bias: int, batch: Batch, out: int, /) -> None: ...
    def scan(
        self, cache: StateCache, qkv: View, dt: View, beta: View, params: ScanParams, batch: Batch, out: int, /
    ) -> None: ...
    def selective_scan(
        self, cache: StateCache, x: View, dt: View, bc: View, a: int, d: int, batch: Batch, out: int, /
    ) -> None: ...
    def compress(self, kv_gate: View, position_bias: View, states: View, batch: Batch, out: View, /) -> None: ...
    def hyper_connection_weights(
        self, logits: View, num_streams: int, num_iterations: int, eps: float, out: int, /
    ) -> None: ...
    def mix_streams(self, x: View, weights: View, hidden_size: int, out: View, add_to_out: bool, /) -> None: ...
    def probe_bandwidth(self, data: int, size: int, /) -> int: ...
    def probe_arithmetic(self, dtype: Dtype, rounds: int, /) -> float: ...
    def log_softmax(self, logits: int, num_rows: int, vocab_size: int, out: int, /) -> None: ...
    def sample(self, logits: int, num_rows: int, vocab_size: int, sampling_rows: int, tokens: int, /) -> None: ...

def round_to_w4a8(
    weights: int, num_rows: int, num_columns: int, nibbles: int, scales: int, threads: int, /
) -> bool: ...
def variants() -> list[str]: ...
