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
from common_engine.kernels.cpu.recording import Results
from common_engine.kernels.interface import AttentionMetadata, Bank, Ceilings, Norm, Routing, Sight
from common_engine.kernels.memory import Arena, host_bytes, host_pool
from common_engine.kernels.quantization import Weight
from common_engine.kernels.sampling_row import SamplingRow, pack_draws
from common_engine.kv_cache.page_layout import LAYOUT_VERSION, PageLayout

_PROBE_ROUNDS = 100_000
# Beside a larger step's arithmetic, the calls cost next to nothing.
_MOST_RECORDED_ROWS = 32


class CpuAttention:
    def __init__(
        self, machine: Machine, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor
    ) -> None:
        self._device, self._empty = machine.device, machine.results.empty
        self._buffers = pool, rotary  # alive for as long as their addresses are in use
        self._rotary = address(rotary, layout.head_size)
        self._qkv_width = (heads + 2 * layout.kv_heads) * layout.head_size
        self._out_width = heads * layout.head_size
        shape = (layout.layers, heads, layout.kv_heads, layout.head_size, layout.block_size)
        self._pool = _native.Pool(pool.data_ptr(), _native.Dtype[layout.dtype], *shape)

    def rotate_and_store(
        self, qkv: torch.Tensor, layer: int, runs: AttentionMetadata, head_norm: Norm | None = None
    ) -> None:
        self._device.rotate_and_store(
            self._pool, *self._arguments(qkv, layer, runs), self._rotary, *norm_arguments(head_norm)
        )

    def attend(self, qkv: torch.Tensor, layer: int, runs: AttentionMetadata, sight: Sight) -> torch.Tensor:
        out = self._empty(qkv.shape[0], self._out_width)
        self._device.attend(self._pool, *self._arguments(qkv, layer, runs), *sight, out.data_ptr())
        return out

    def _arguments(self, qkv: torch.Tensor, layer: int, runs: AttentionMetadata) -> tuple[int, int, int, int, int]:
        spans = runs.spans
        return address(qkv, self._qkv_width), layer, spans.data_ptr(), spans.shape[0], runs.block_tables.data_ptr()


class CpuKernels:
    device = Device()
    queues_work = False
    short_run = 1
    allocate = staticmethod(host_pool)
    page_layout = LAYOUT_VERSION

    def __init__(self, dtype: str, variant: str, threads: int) -> None:
        self.name = variant
        self._machine = Machine(
            _native.Device(variant, threads), Arena(), Results(), getattr(torch, dtype), _native.Device(variant, 1)
        )
        self._device, self._empty = self._machine.device, self._machine.results.empty

    def pack(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, bank: Bank | None = None
    ) -> CpuLinear:
        return CpuLinear(self._machine, weight, bias, gated, bank)

    def experts(self, weights: Iterable[tuple[Weight, Weight]], routing: Routing) -> CpuExperts:
        return CpuExperts(self._machine, weights, routing)

    def attention(self, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor) -> CpuAttention:
        return CpuAttention(self._machine, layout, heads, pool, rotary)

    def replay_sizes(self, most_rows: int, *, with_peers: bool) -> list[int]:
        """A recording holds only these kernels' calls. Recording is quick, so no step is padded."""
        return [] if with_peers else list(range(1, min(most_rows, _MOST_RECORDED_ROWS) + 1))

    def record(self, step: Step) -> Step:
        self._device.record_into(recording := _native.Recording())
        try:
            with self._machine.results.recording():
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

    def sample(self, logits: torch.Tensor, draws: list[SamplingRow]) -> torch.Tensor:
        rows, vocab = logits.shape
        assert rows == len(draws)
        settings, tokens = pack_draws(draws), np.empty(rows, np.int32)
        self._device.sample(address(logits, vocab), rows, vocab, settings.ctypes.data, tokens.ctypes.data)
        return torch.from_numpy(tokens)
