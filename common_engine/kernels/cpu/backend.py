"""The C++ kernels behind the kernel interface. Their results depend on neither the batch nor the thread count."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch

from common_engine.distributed.device import Device, Step
from common_engine.kernels.ceilings import PROBE_BYTES, best_rate
from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.caches import CpuAttention, CpuLatentAttention, CpuRecurrent
from common_engine.kernels.cpu.context import (
    CpuContext,
    checked_ptr,
    native_activation,
    native_batch,
    native_dtype,
    native_view,
    optional_ptr,
)
from common_engine.kernels.cpu.core_share import open_core_share
from common_engine.kernels.cpu.linear import CpuBatchedLinear, CpuLinear, CpuMoE
from common_engine.kernels.cpu.recording import OutputAllocator, RefuseTorchOperations
from common_engine.kernels.cpu.weight_cache import CachedWeights
from common_engine.kernels.interface import (
    Activation,
    AttentionMetadata,
    Ceilings,
    ExpertWeights,
    LoRAShape,
    MoERouting,
    RMSNormParams,
)
from common_engine.kernels.memory import Arena, allocate_host_kv_cache, host_bytes
from common_engine.kernels.quantization import Weight
from common_engine.kernels.reference.penalties import apply_penalties
from common_engine.kernels.sampling_row import PackedSamplingRows
from common_engine.kv_cache.page_layout import LAYOUT_VERSION, LatentLayout, PageLayout, StateLayout

_PROBE_ROUNDS = 100_000
# In a larger batch the overhead of Python is negligible, so recording would gain nothing.
_MAX_CAPTURE_SIZE = 32


class CpuKernels:
    device = Device()
    is_async = False
    captures_prefill = False
    apply_penalties = staticmethod(apply_penalties)
    allocate_kv_cache = staticmethod(allocate_host_kv_cache)
    page_layout = LAYOUT_VERSION

    def __init__(
        self,
        dtype: str,
        variant: str,
        threads: int,
        *,
        shared_cores: str | None = None,
        cached_weights: CachedWeights | None = None,
    ) -> None:
        self.name = variant
        self._context = CpuContext(
            device=_native.Device(variant, open_core_share(shared_cores, threads) if shared_cores else threads),
            cached_weights=cached_weights,
            weight_arena=Arena(),
            outputs=OutputAllocator(),
            dtype=getattr(torch, dtype),
            background_device=_native.Device(variant, 1),
        )
        self._device = self._context.device
        self._empty = self._context.outputs.empty

    def create_linear(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        *,
        activation: Activation | None = None,
        lora: LoRAShape | None = None,
        narrow_output: bool = False,
    ) -> CpuLinear:
        return CpuLinear(self._context, weight, bias, activation, lora)

    def create_batched_linear(self, weights: Sequence[torch.Tensor]) -> CpuBatchedLinear:
        return CpuBatchedLinear(self._context, weights)

    def create_moe(self, weights: Iterable[ExpertWeights], routing: MoERouting, activation: Activation) -> CpuMoE:
        return CpuMoE(self._context, weights, routing, activation)

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> CpuAttention:
        return CpuAttention(self._context, layout, num_heads, kv_cache)

    def create_latent_attention(
        self, layout: LatentLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> CpuLatentAttention:
        return CpuLatentAttention(self._context, layout, num_heads, kv_cache)

    def create_recurrent(self, layout: StateLayout, kv_cache: torch.Tensor) -> CpuRecurrent:
        return CpuRecurrent(self._context, layout, kv_cache)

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
        num_columns = norm.weight.shape[0]
        if out is None:
            out = self._empty(x.shape[0], num_columns)
        self._device.normalize(
            native_view(x, num_columns),
            norm.weight.data_ptr(),
            optional_ptr(bias),
            norm.eps,
            group_size or num_columns,
            native_view(out, num_columns),
            add_to_out,
        )
        return out

    def copy(self, view: torch.Tensor) -> torch.Tensor:
        return self.concat([view])

    def concat(self, views: Sequence[torch.Tensor]) -> torch.Tensor:
        widths = [view.shape[1] for view in views]
        out = self._empty(views[0].shape[0], sum(widths))
        identity = native_activation(Activation("scale"))
        for view, part in zip(views, out.split(widths, dim=1), strict=True):
            self._device.activate(native_view(view), identity, native_view(None), native_view(part), False)
        return out

    def activate(
        self,
        x: torch.Tensor,
        activation: Activation,
        *,
        up: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        num_rows, num_columns = x.shape if up is None else up.shape
        assert x.shape[1] in (1, num_columns)
        out = self._empty(num_rows, num_columns) if residual is None else residual
        add_to_out = residual is not None
        self._device.activate(
            native_view(x), native_activation(activation), native_view(up), native_view(out, num_columns), add_to_out
        )
        return out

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
        batch = native_batch(0, metadata)
        rotary_dim = cos_sin_cache.shape[1]
        self._device.rotate(
            native_view(x), head_dim, batch, cos_sin_cache.data_ptr(), rotary_dim, position_step, inverse
        )

    def compress(
        self,
        kv_gate: torch.Tensor,
        position_bias: torch.Tensor,
        head_dim: int,
        states: torch.Tensor,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        width = position_bias.shape[1]
        assert width in (head_dim, 2 * head_dim)
        out = self._empty(kv_gate.shape[0], head_dim)
        self._device.compress(
            native_view(kv_gate, 2 * width),
            native_view(position_bias),
            native_view(states, 3 * width),
            native_batch(0, metadata),
            native_view(out),
        )
        return out

    def hyper_connection_weights(
        self, logits: torch.Tensor, num_streams: int, num_iterations: int, eps: float
    ) -> torch.Tensor:
        num_columns = (2 + num_streams) * num_streams
        out = self._empty(logits.shape[0], num_columns)
        view = native_view(logits, num_columns)
        self._device.hyper_connection_weights(view, num_streams, num_iterations, eps, out.data_ptr())
        return out

    def mix_streams(
        self, x: torch.Tensor, weights: torch.Tensor, hidden_size: int, *, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        num_inputs = x.shape[1] // hidden_size
        num_columns = weights.shape[1] // num_inputs * hidden_size
        out = self._empty(x.shape[0], num_columns) if residual is None else residual
        add_to_out = residual is not None
        self._device.mix_streams(
            native_view(x), native_view(weights), hidden_size, native_view(out, num_columns), add_to_out
        )
        return out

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

    def ceilings(self, *, integer_bits: int) -> Ceilings:
        data = host_bytes(PROBE_BYTES).fill_(0x3C)
        dtypes = [native_dtype(self._context.dtype)]
        if integer_bits:
            dtypes.append(_native.Dtype.w4a8 if integer_bits == 8 else _native.Dtype.int8)
        peaks = [best_rate(partial(self._device.probe_arithmetic, dtype, _PROBE_ROUNDS)) for dtype in dtypes]
        bandwidth = best_rate(partial(self._device.probe_bandwidth, data.data_ptr(), PROBE_BYTES))
        return Ceilings(bandwidth, peaks[0], peaks[-1])

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        num_rows, vocab_size = logits.shape
        out = self._empty(num_rows, vocab_size)
        self._device.log_softmax(checked_ptr(logits, vocab_size), num_rows, vocab_size, out.data_ptr())
        return out

    def sample(self, logits: torch.Tensor, sampling_rows: PackedSamplingRows) -> torch.Tensor:
        num_rows, vocab_size = logits.shape
        assert num_rows == len(sampling_rows)
        tokens = np.empty(num_rows, np.int32)
        self._device.sample(
            checked_ptr(logits, vocab_size), num_rows, vocab_size, sampling_rows.ctypes.data, tokens.ctypes.data
        )
        return torch.from_numpy(tokens)
