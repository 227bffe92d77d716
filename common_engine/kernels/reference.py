"""The kernels in plain torch, on the CPU. The others are tested against these.

torch's sums change order with the batch and the thread count, so the last bits here do too.
"""

import torch
from torch.nn import functional

from common_engine.config import STRIP
from common_engine.devices.device import Device, Step
from common_engine.kernels.ceilings import torch_ceilings
from common_engine.kernels.draws import DrawSettings
from common_engine.kernels.interface import Ceilings, Norm, Runs
from common_engine.kernels.memory import host_pool
from common_engine.kernels.pages import LAYOUT_VERSION, PageLayout
from common_engine.kernels.quantization import Quantized


class ReferenceLinear:
    def __init__(self, weight: torch.Tensor | Quantized, bias: torch.Tensor | None, gated: bool) -> None:
        self._weight = weight
        self._bias = bias
        self._gated = gated

    def __call__(
        self, x: torch.Tensor, *, norm: Norm | None = None, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        if norm:
            x = functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)
        weight = self._weight.restore() if isinstance(self._weight, Quantized) else self._weight
        out = functional.linear(x.to(weight.dtype), weight).float()
        if self._bias is not None:
            out += self._bias
        if self._gated:
            gate, up = out.chunk(2, dim=-1)
            out = functional.silu(gate) * up
        return out if add_to is None else add_to.add_(out)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        if isinstance(self._weight, Quantized):
            return self._weight.restore(indices)
        return self._weight.index_select(0, indices).float()


class ReferenceAttention:
    def __init__(self, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor) -> None:
        self._layout = layout
        self._heads = heads
        self._rotary = rotary
        strips, width, pack = layout.block_size // STRIP, layout.width, layout.pack
        pages = pool.view(getattr(torch, layout.dtype)).view(
            -1, layout.kv_heads, layout.layers, 2, strips, STRIP * width
        )
        keys = pages[:, :, :, 0].unflatten(-1, (width // pack, STRIP, pack))
        values = pages[:, :, :, 1].unflatten(-1, (STRIP // pack, width, pack))
        self._keys = keys.permute(2, 0, 3, 5, 1, 4, 6)  # [layer, block, strip, slot, KV head, width / pack, pack]
        self._values = values.permute(2, 0, 3, 4, 6, 1, 5)  # [layer, block, strip, slot / pack, pack, KV head, width]

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, runs: Runs) -> None:
        layout, pack = self._layout, self._layout.pack
        for first_row, rows, first_position, offset in runs.spans.tolist():
            positions = torch.arange(first_position, first_position + rows, device=qkv.device)
            heads = qkv[first_row : first_row + rows].unflatten(1, (-1, layout.head_size))
            turned = heads[:, : -layout.kv_heads]
            (low, high), (cos, sin) = turned.chunk(2, dim=-1), self._rotary[positions, None].chunk(2, dim=-1)
            turned.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1))
            padded = functional.pad(heads[:, self._heads :], (0, layout.width - layout.head_size))
            keys, values = padded.to(self._keys.dtype).chunk(2, dim=1)
            block, strip, slot = self._locate(runs.block_tables[offset:], positions)
            self._keys[layer][block, strip, slot] = keys.unflatten(-1, (-1, pack))
            self._values[layer][block, strip, slot // pack, slot % pack] = values

    def attend(self, qkv: torch.Tensor, layer: int, runs: Runs) -> torch.Tensor:
        size, pack = self._layout.head_size, self._layout.pack
        out = qkv.new_empty(len(qkv), self._heads * size)
        for first_row, rows, first_position, offset in runs.spans.tolist():
            positions = torch.arange(first_position + rows, device=qkv.device)
            block, strip, slot = self._locate(runs.block_tables[offset:], positions)
            queries = qkv[first_row : first_row + rows].unflatten(1, (-1, size))[:, : self._heads]
            keys = self._keys[layer][block, strip, slot].flatten(-2)
            values = self._values[layer][block, strip, slot // pack, slot % pack]
            q, k, v = (x[None, ..., :size].transpose(1, 2).float() for x in (queries, keys, values))
            visible = positions <= positions[first_position:, None]
            attended = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
            out[first_row : first_row + rows] = attended[0].transpose(0, 1).flatten(1)
        return out

    def _locate(self, table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        block_size = self._layout.block_size
        return table[positions // block_size].long(), positions % block_size // STRIP, positions % STRIP


class ReferenceKernels:
    name = "reference"
    page_layout = LAYOUT_VERSION
    device = Device()
    queues_work = False
    short_run = 1
    allocate = staticmethod(host_pool)

    def __init__(self, dtype: str, quantization: str | None = None) -> None:
        self._dtype, self._quantization = getattr(torch, dtype), quantization

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None, *, gated: bool = False) -> ReferenceLinear:
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        own = Quantized.of(weight) if self._quantization else weight.to(self._dtype, copy=True)
        return ReferenceLinear(own, bias, gated)

    def attention(self, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor) -> ReferenceAttention:
        return ReferenceAttention(layout, heads, pool, rotary)

    def replay_sizes(self, most_rows: int, *, with_peers: bool) -> list[int]:
        return []

    def record(self, step: Step) -> Step:
        return step

    def ceilings(self) -> Ceilings:
        return torch_ceilings(self.device.place, self._dtype)

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(dim=-1)

    def sample(self, logits: torch.Tensor, draws: list[DrawSettings]) -> torch.Tensor:
        tokens = [_draw_token(row, draw) for row, draw in zip(logits, draws, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)


def _draw_token(logits: torch.Tensor, draw: DrawSettings) -> int:
    if not logits.max().isfinite():
        return -1
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / draw.temperature).exp()
    weights[weights < draw.min_p] = 0
    if 0 < draw.top_k < len(logits):
        weights[logits < logits.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ordered, order = logits.sort(descending=True)
        mass = weights[order].cumsum(0)
        weights[logits < ordered[(mass < draw.top_p * mass[-1]).sum()]] = 0
    # Each token draws an exponential waiting time, divided by its weight, and the first to arrive wins.
    return int((weights / -torch.log1p(-_uniform_noise(draw.noise_key, len(logits), logits.device))).argmax())


def _uniform_noise(key: int, size: int, device: torch.device) -> torch.Tensor:
    def scramble(x: torch.Tensor) -> torch.Tensor:  # MurmurHash3's finaliser
        x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
        x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
        return x ^ x >> 16

    bits = scramble(scramble(torch.arange(size, device=device) ^ key & 0xFFFFFFFF) + (key >> 32) & 0xFFFFFFFF)
    return ((bits >> 1).float() + 0.5) * float.fromhex("0x1.fffffep-32")
