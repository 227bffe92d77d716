"""The C++ kernels behind the kernel interface. A row's result never depends on the batch or the thread count."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from common_engine.devices.device import Device, Step
from common_engine.kernels.ceilings import PROBE_BYTES, best_rate
from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.recording import Results
from common_engine.kernels.draws import DrawSettings, pack_draws
from common_engine.kernels.interface import Ceilings, Norm, Runs
from common_engine.kernels.memory import Arena, host_bytes, host_pool
from common_engine.kernels.pages import LAYOUT_VERSION, PageLayout
from common_engine.kernels.quantization import Quantized

_PROBE_ROUNDS = 100_000
# Beside a larger step's arithmetic, the calls cost next to nothing.
_MOST_RECORDED_ROWS = 32


class _Machine(NamedTuple):
    device: _native.Device
    arena: Arena
    results: Results


def _address(x: torch.Tensor, width: int) -> int:
    assert x.dtype is torch.float32 and x.shape[1] == width and x.is_contiguous()  # noqa: PT018
    return x.data_ptr()


class CpuLinear:
    def __init__(
        self,
        machine: _Machine,
        weight: torch.Tensor,
        scales: torch.Tensor | None,
        bias: torch.Tensor | None,
        gated: bool,
    ) -> None:
        self._device, self._empty = machine.device, machine.results.empty
        self._outputs, self._inputs = len(weight) // (2 if gated else 1), weight.shape[1]
        self._bias = bias
        shape = (_native.Dtype[str(weight.dtype).removeprefix("torch.")], self._outputs, self._inputs, gated)
        self._packed = machine.arena.take(self._device.packed_bytes(_native.Matrix(0, 0, *shape)))
        self._matrix = _native.Matrix(self._packed.data_ptr(), 0 if bias is None else bias.data_ptr(), *shape)
        self._device.pack(self._matrix, weight.data_ptr(), 0 if scales is None else scales.data_ptr())

    def __call__(
        self, x: torch.Tensor, *, norm: Norm | None = None, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = x.shape[0]
        out = self._empty(rows, self._outputs) if add_to is None else add_to
        scales, epsilon = (norm.weight.data_ptr(), norm.epsilon) if norm else (0, 0.0)
        source, target = _address(x, self._inputs), _address(out, self._outputs)
        self._device.linear(self._matrix, source, target, rows, scales, epsilon, add_to is not None)
        return out

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        assert indices.dtype is torch.int32
        out = self._empty(len(indices), self._inputs)
        self._device.embed(self._matrix, indices.data_ptr(), len(indices), out.data_ptr())
        return out


class CpuAttention:
    def __init__(
        self, machine: _Machine, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor
    ) -> None:
        self._device, self._empty = machine.device, machine.results.empty
        self._buffers = pool, rotary  # alive for as long as their addresses are in use
        self._rotary = _address(rotary, layout.head_size)
        self._qkv_width = (heads + 2 * layout.kv_heads) * layout.head_size
        self._out_width = heads * layout.head_size
        shape = (layout.layers, heads, layout.kv_heads, layout.head_size, layout.block_size)
        self._pool = _native.Pool(pool.data_ptr(), _native.Dtype[layout.dtype], *shape)

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, runs: Runs) -> None:
        self._device.rotate_and_store(self._pool, *self._arguments(qkv, layer, runs), self._rotary)

    def attend(self, qkv: torch.Tensor, layer: int, runs: Runs) -> torch.Tensor:
        out = self._empty(qkv.shape[0], self._out_width)
        self._device.attend(self._pool, *self._arguments(qkv, layer, runs), out.data_ptr())
        return out

    def _arguments(self, qkv: torch.Tensor, layer: int, runs: Runs) -> tuple[int, int, int, int, int]:
        spans = runs.spans
        return _address(qkv, self._qkv_width), layer, spans.data_ptr(), spans.shape[0], runs.block_tables.data_ptr()


class CpuKernels:
    device = Device()
    queues_work = False
    short_run = 1
    allocate = staticmethod(host_pool)
    page_layout = LAYOUT_VERSION

    def __init__(self, dtype: str, variant: str, threads: int, quantization: str | None) -> None:
        self.name = variant
        self._dtype, self._quantization = getattr(torch, dtype), quantization
        self._machine = _Machine(_native.Device(variant, threads), Arena(), Results())
        self._device, self._empty = self._machine.device, self._machine.results.empty

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None, *, gated: bool = False) -> CpuLinear:
        bias = None if bias is None else bias.to(torch.float32, copy=True).contiguous()
        values, scales = Quantized.of(weight) if self._quantization else (weight.to(self._dtype).contiguous(), None)
        return CpuLinear(self._machine, values, scales, bias, gated)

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

    def ceilings(self) -> Ceilings:
        data, dtype = host_bytes(PROBE_BYTES).fill_(0x3C), str(self._dtype).removeprefix("torch.")
        peaks = [
            best_rate(partial(self._device.probe_arithmetic, _native.Dtype[name], _PROBE_ROUNDS))
            for name in filter(None, (dtype, self._quantization))
        ]
        bandwidth = best_rate(partial(self._device.probe_bandwidth, data.data_ptr(), PROBE_BYTES))
        return Ceilings(bandwidth, peaks[0], peaks[-1])

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        rows, vocab = logits.shape
        out = self._empty(rows, vocab)
        self._device.log_softmax(_address(logits, vocab), rows, vocab, out.data_ptr())
        return out

    def sample(self, logits: torch.Tensor, draws: list[DrawSettings]) -> torch.Tensor:
        rows, vocab = logits.shape
        assert rows == len(draws)
        settings, tokens = pack_draws(draws), np.empty(rows, np.int32)
        self._device.sample(_address(logits, vocab), rows, vocab, settings.ctypes.data, tokens.ctypes.data)
        return torch.from_numpy(tokens)
