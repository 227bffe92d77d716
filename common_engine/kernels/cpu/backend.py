"""The C++ kernels behind the kernel interface. Their results depend on neither the batch nor the thread count."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from common_engine.distributed.device import Device, Step
from common_engine.kernels.ceilings import PROBE_BYTES, best_rate
from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.context import CpuContext, checked_ptr, native_dtype, norm_arguments
from common_engine.kernels.cpu.linear import CpuLinear, CpuMoE
from common_engine.kernels.cpu.recording import OutputAllocator, RefuseTorchOperations
from common_engine.kernels.interface import AttentionMetadata, Ceilings, LoRAShape, MoERouting, RMSNormParams
from common_engine.kernels.memory import Arena, allocate_host_kv_cache, host_bytes
from common_engine.kernels.quantization import Weight
from common_engine.kernels.sampling_row import SamplingRow, pack_sampling_rows
from common_engine.kv_cache.page_layout import LAYOUT_VERSION, PageLayout

_PROBE_ROUNDS = 100_000
# In a larger batch the overhead of Python is negligible, so recording would gain nothing.
_MAX_CAPTURE_SIZE = 32


class CpuAttention:
    def __init__(self, context: CpuContext, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor) -> None:
        self._device = context.device
        self._empty = context.outputs.empty
        self._kv_cache = kv_cache  # This keeps it alive for as long as its pointer is in use.
        self._head_dim = layout.head_dim
        self._qkv_width = (num_heads + 2 * layout.num_kv_heads) * layout.head_dim
        self._out_width = num_heads * layout.head_dim
        self._native_kv_cache = _native.KVCache(
            kv_cache.data_ptr(),
            _native.Dtype[layout.dtype],
            layout.num_layers,
            num_heads,
            layout.num_kv_heads,
            layout.head_dim,
            layout.block_size,
        )

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        cos_sin_cache: torch.Tensor,
        qk_norm: RMSNormParams | None = None,
    ) -> None:
        spans = metadata.spans
        norm_ptr, eps = norm_arguments(qk_norm)
        self._device.rotate_and_store(
            self._native_kv_cache,
            checked_ptr(qkv, self._qkv_width),
            layer,
            spans.data_ptr(),
            spans.shape[0],
            metadata.block_tables.data_ptr(),
            checked_ptr(cos_sin_cache, self._head_dim),
            norm_ptr,
            eps,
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
        spans = metadata.spans
        self._device.attend(
            self._native_kv_cache,
            checked_ptr(qkv, self._qkv_width),
            layer,
            spans.data_ptr(),
            spans.shape[0],
            metadata.block_tables.data_ptr(),
            sliding_window,
            logits_soft_cap,
            out.data_ptr(),
        )
        return out


class CpuKernels:
    device = Device()
    is_async = False
    max_decode_query_len = 1
    allocate_kv_cache = staticmethod(allocate_host_kv_cache)
    page_layout = LAYOUT_VERSION

    def __init__(self, dtype: str, variant: str, threads: int) -> None:
        self.name = variant
        self._context = CpuContext(
            device=_native.Device(variant, threads),
            weight_arena=Arena(),
            outputs=OutputAllocator(),
            dtype=getattr(torch, dtype),
            background_device=_native.Device(variant, 1),
        )
        self._device = self._context.device
        self._empty = self._context.outputs.empty

    def create_linear(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, lora: LoRAShape | None = None
    ) -> CpuLinear:
        return CpuLinear(self._context, weight, bias, gated, lora)

    def create_moe(self, weights: Iterable[tuple[Weight, Weight]], routing: MoERouting) -> CpuMoE:
        return CpuMoE(self._context, weights, routing)

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> CpuAttention:
        return CpuAttention(self._context, layout, num_heads, kv_cache)

    def capture_sizes(self, max_num_tokens: int, *, has_collectives: bool) -> list[int]:
        """A recording cannot hold collectives. Recording is quick, so every size gets one and no batch is padded."""
        return [] if has_collectives else list(range(1, min(max_num_tokens, _MAX_CAPTURE_SIZE) + 1))

    def capture(self, step: Step) -> Step:
        recording = _native.Recording()
        self._device.record_into(recording)
        try:
            with self._context.outputs.recording(), RefuseTorchOperations():
                result = step()
        finally:
            self._device.record_into(None)

        def replay() -> torch.Tensor:
            self._device.replay(recording)
            return result

        return replay

    def ceilings(self, *, on_integers: bool) -> Ceilings:
        data = host_bytes(PROBE_BYTES).fill_(0x3C)
        dtypes = [self._context.dtype, torch.int8] if on_integers else [self._context.dtype]
        peaks = [
            best_rate(partial(self._device.probe_arithmetic, native_dtype(dtype), _PROBE_ROUNDS)) for dtype in dtypes
        ]
        bandwidth = best_rate(partial(self._device.probe_bandwidth, data.data_ptr(), PROBE_BYTES))
        return Ceilings(bandwidth, peaks[0], peaks[-1])

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        num_rows, vocab_size = logits.shape
        out = self._empty(num_rows, vocab_size)
        self._device.log_softmax(checked_ptr(logits, vocab_size), num_rows, vocab_size, out.data_ptr())
        return out

    def sample(self, logits: torch.Tensor, sampling_rows: list[SamplingRow]) -> torch.Tensor:
        num_rows, vocab_size = logits.shape
        assert num_rows == len(sampling_rows)
        packed_params = pack_sampling_rows(sampling_rows)
        tokens = np.empty(num_rows, np.int32)
        self._device.sample(
            checked_ptr(logits, vocab_size), num_rows, vocab_size, packed_params.ctypes.data, tokens.ctypes.data
        )
        return torch.from_numpy(tokens)
