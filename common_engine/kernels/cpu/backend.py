"""The C++ kernels behind the kernel interface. A row's result never depends on the batch or the thread count."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from common_engine.distributed.device import Device, Step
from common_engine.kernels.ceilings import PROBE_BYTES, best_rate
from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.linear import CpuExperts, CpuLinear
from common_engine.kernels.cpu.machine import Machine, address, native_dtype, norm_arguments
from common_engine.kernels.cpu.recording import RefuseTorchOperations, Results
from common_engine.kernels.interface import AttentionMetadata, Ceilings, LoRAShape, MoERouting, RMSNormParams
from common_engine.kernels.memory import Arena, host_bytes, host_pool
from common_engine.kernels.quantization import Weight
from common_engine.kernels.sampling_row import SamplingRow, pack_draws
from common_engine.kv_cache.page_layout import LAYOUT_VERSION, PageLayout

_PROBE_ROUNDS = 100_000
# Beside a larger step's arithmetic, the calls cost next to nothing.
_MOST_RECORDED_ROWS = 32


class CpuAttention:
    def __init__(self, machine: Machine, layout: PageLayout, heads: int, pool: torch.Tensor) -> None:
        self._device, self._empty = machine.device, machine.results.empty
        self._kv_cache = pool  # This keeps it alive for as long as its address is in use.
        self._head_dim = layout.head_dim
        self._qkv_width = (heads + 2 * layout.num_kv_heads) * layout.head_dim
        self._out_width = heads * layout.head_dim
        shape = (layout.num_layers, heads, layout.num_kv_heads, layout.head_dim, layout.block_size)
        self._pool = _native.Pool(pool.data_ptr(), _native.Dtype[layout.dtype], *shape)

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        cos_sin_cache: torch.Tensor,
        qk_norm: RMSNormParams | None = None,
    ) -> None:
        self._device.rotate_and_store(
            self._pool,
            *self._arguments(qkv, layer, metadata),
            address(cos_sin_cache, self._head_dim),
            *norm_arguments(qk_norm),
        )

    def attend(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sliding_window: int = 0,
        logits_soft_cap: float = 0,
    ) -> torch.Tensor:
        out = self._empty(qkv.shape[0], self._out_width)
        self._device.attend(
            self._pool, *self._arguments(qkv, layer, metadata), sliding_window, logits_soft_cap, out.data_ptr()
        )
        return out

    def _arguments(self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata) -> tuple[int, int, int, int, int]:
        spans = metadata.spans
        return address(qkv, self._qkv_width), layer, spans.data_ptr(), spans.shape[0], metadata.block_tables.data_ptr()


class CpuKernels:
    device = Device()
    is_async = False
    max_decode_query_len = 1
    allocate_kv_cache = staticmethod(host_pool)
    page_layout = LAYOUT_VERSION

    def __init__(self, dtype: str, variant: str, threads: int) -> None:
        self.name = variant
        self._machine = Machine(
            _native.Device(variant, threads), Arena(), Results(), getattr(torch, dtype), _native.Device(variant, 1)
        )
        self._device, self._empty = self._machine.device, self._machine.results.empty

    def create_linear(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, lora: LoRAShape | None = None
    ) -> CpuLinear:
        return CpuLinear(self._machine, weight, bias, gated, lora)

    def create_moe(self, weights: Iterable[tuple[Weight, Weight]], routing: MoERouting) -> CpuExperts:
        return CpuExperts(self._machine, weights, routing)

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> CpuAttention:
        return CpuAttention(self._machine, layout, num_heads, kv_cache)

    def capture_sizes(self, max_num_tokens: int, *, has_collectives: bool) -> list[int]:
        """A recording holds only these kernels' calls. Recording is quick, so no step is padded."""
        return [] if has_collectives else list(range(1, min(max_num_tokens, _MOST_RECORDED_ROWS) + 1))

    def capture(self, step: Step) -> Step:
        self._device.record_into(recording := _native.Recording())
        try:
            with self._machine.results.recording(), RefuseTorchOperations():
                result = step()
        finally:
            self._device.record_into(None)

        def replay() -> torch.Tensor:
            self._device.replay(recording)
            return result

        return replay

    def ceilings(self, *, on_integers: bool) -> Ceilings:
        data, dtypes = host_bytes(PROBE_BYTES).fill_(0x3C), [self._machine.dtype] + [torch.int8] * on_integers
        peaks = [
            best_rate(partial(self._device.probe_arithmetic, native_dtype(each), _PROBE_ROUNDS)) for each in dtypes
        ]
        bandwidth = best_rate(partial(self._device.probe_bandwidth, data.data_ptr(), PROBE_BYTES))
        return Ceilings(bandwidth, peaks[0], peaks[-1])

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        rows, vocab = logits.shape
        out = self._empty(rows, vocab)
        self._device.log_softmax(address(logits, vocab), rows, vocab, out.data_ptr())
        return out

    def sample(self, logits: torch.Tensor, sampling_rows: list[SamplingRow]) -> torch.Tensor:
        rows, vocab = logits.shape
        assert rows == len(sampling_rows)
        settings, tokens = pack_draws(sampling_rows), np.empty(rows, np.int32)
        self._device.sample(address(logits, vocab), rows, vocab, settings.ctypes.data, tokens.ctypes.data)
        return torch.from_numpy(tokens)
