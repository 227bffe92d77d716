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
    def __init__(
        self,
        data: int,
        bias: int,
        dtype: Dtype,
        outputs: int,
        inputs: int,
        gated: bool,
        columns: int,
        group: int,
        order: int,
        /,
    ) -> None: ...

class Bank:
    def __init__(self, slots: int, dtype: Dtype, part_starts: list[int], /) -> None: ...
    def fill(self, slot: int, down: Matrix, up: Matrix, /) -> None: ...
    def clear(self, slot: int, /) -> None: ...

class Mixture:
    def __init__(
        self, gate_ups: list[Matrix], downs: list[Matrix], first: int, total: int, active: int, renormalize: bool, /
    ) -> None: ...

class Pool:
    def __init__(
        self, data: int, dtype: Dtype, layers: int, heads: int, kv_heads: int, head_size: int, block_size: int, /
    ) -> None: ...

class Device:
    def __init__(self, variant: str, threads: int, /) -> None: ...
    def record_into(self, recording: Recording | None, /) -> None: ...
    def replay(self, recording: Recording, /) -> None: ...
    def packed_bytes(self, matrix: Matrix, /) -> int: ...
    def pack(self, matrix: Matrix, weight: int, scales: int, /) -> None: ...
    def embed(self, matrix: Matrix, tokens: int, count: int, out: int, /) -> None: ...
    def linear(self, matrix: Matrix, x: int, out: int, rows: int, norm: int, epsilon: float, add: bool, /) -> None: ...
    def adapted_linear(
        self,
        matrix: Matrix,
        x: int,
        out: int,
        rows: int,
        norm: int,
        epsilon: float,
        add: bool,
        bank: Bank,
        slots: int,
        /,
    ) -> None: ...
    def mix(
        self, mixture: Mixture, x: int, out: int, rows: int, norm: int, epsilon: float, add: bool, logits: int, /
    ) -> None: ...
    def rotate_and_store(
        self,
        pool: Pool,
        qkv: int,
        layer: int,
        runs: int,
        count: int,
        tables: int,
        rotary: int,
        norm: int,
        epsilon: float,
        /,
    ) -> None: ...
    def attend(
        self,
        pool: Pool,
        qkv: int,
        layer: int,
        runs: int,
        count: int,
        tables: int,
        window: int,
        softcap: float,
        out: int,
        /,
    ) -> None: ...
    def probe_bandwidth(self, data: int, size: int, /) -> int: ...
    def probe_arithmetic(self, dtype: Dtype, rounds: int, /) -> float: ...
    def log_softmax(self, logits: int, rows: int, vocab: int, out: int, /) -> None: ...
    def sample(self, logits: int, rows: int, vocab: int, draws: int, tokens: int, /) -> None: ...

def variants() -> list[str]: ...
