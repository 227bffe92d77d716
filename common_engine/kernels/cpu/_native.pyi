import enum

class Dtype(enum.Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    float8 = 3
    int8 = 4
    int4 = 5

class Recording: ...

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
        num_columns: int,
        group_size: int,
        perm: int,
        /,
    ) -> None: ...

class LoRASlots:
    """The LoRA slots of one linear layer."""

    def __init__(self, slots: int, dtype: Dtype, output_starts: list[int], /) -> None: ...
    def fill(self, slot: int, lora_a: Matrix, lora_b: Matrix, /) -> None: ...
    def clear(self, slot: int, /) -> None: ...

class MoE:
    """The local experts of one MoE layer, and its routing."""

    def __init__(
        self,
        gate_ups: list[Matrix],
        downs: list[Matrix],
        first_expert: int,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        /,
    ) -> None: ...

class KVCache:
    """A KV cache and its shape."""

    def __init__(
        self,
        data: int,
        dtype: Dtype,
        num_layers: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        block_size: int,
        /,
    ) -> None: ...

class Device:
    """The kernels for one instruction set, and the threads that run them."""

    def __init__(self, variant: str, threads: int, /) -> None: ...
    def record_into(self, recording: Recording | None, /) -> None: ...
    def replay(self, recording: Recording, /) -> None: ...
    def packed_bytes(self, matrix: Matrix, /) -> int: ...
    def pack(self, matrix: Matrix, weight: int, scales: int, /) -> None: ...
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
        /,
    ) -> None: ...
    def rotate_and_store(
        self,
        kv_cache: KVCache,
        qkv: int,
        layer: int,
        spans: int,
        num_spans: int,
        block_tables: int,
        cos_sin_cache: int,
        norm_weight: int,
        eps: float,
        /,
    ) -> None: ...
    def attend(
        self,
        kv_cache: KVCache,
        qkv: int,
        layer: int,
        spans: int,
        num_spans: int,
        block_tables: int,
        sliding_window: int,
        soft_cap: float,
        out: int,
        /,
    ) -> None: ...
    def probe_bandwidth(self, data: int, size: int, /) -> int: ...
    def probe_arithmetic(self, dtype: Dtype, rounds: int, /) -> float: ...
    def log_softmax(self, logits: int, num_rows: int, vocab_size: int, out: int, /) -> None: ...
    def sample(self, logits: int, num_rows: int, vocab_size: int, sampling_rows: int, tokens: int, /) -> None: ...

def variants() -> list[str]: ...
