"""The kernels in plain torch, on the CPU. The others are tested against these.

torch's sums change order with the batch and the thread count, so the last bits here do too.
"""

from collections.abc import Iterable

import torch
from torch.nn import functional

from common_engine.config import STRIP
from common_engine.distributed.device import Device, Step
from common_engine.kernels.ceilings import torch_ceilings
from common_engine.kernels.interface import (
    AttentionMetadata,
    Ceilings,
    LoRAShape,
    LoRAWeights,
    MoERouting,
    RMSNormParams,
)
from common_engine.kernels.memory import host_pool
from common_engine.kernels.quantization import QuantizedWeight, Weight
from common_engine.kernels.sampling_row import SamplingRow
from common_engine.kv_cache.page_layout import LAYOUT_VERSION, PageLayout


class ReferenceLinear:
    def __init__(self, weight: Weight, bias: torch.Tensor | None, gated: bool, lora: LoRAShape | None) -> None:
        self._weight, self._bias, self._gated = weight, bias, gated
        self._parts = lora.output_sizes if lora else ()
        self._adapters: list[LoRAWeights | None] = [None] * (lora.num_slots + 1 if lora else 0)

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if norm:
            x = functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        weight = self._weight.dequantize() if isinstance(self._weight, QuantizedWeight) else self._weight
        out = functional.linear(x.to(weight.dtype), weight).float()
        for slot, adapter in enumerate(self._adapters):
            if adapter and lora_indices is not None:
                lows = functional.linear(x[lora_indices == slot], adapter.lora_a.float()).chunk(len(self._parts), dim=1)
                ups = adapter.lora_b.float().split(self._parts)
                out[lora_indices == slot] += torch.cat(list(map(functional.linear, lows, ups)), dim=1)
        if self._bias is not None:
            out += self._bias
        if self._gated:
            gate, up = out.chunk(2, dim=-1)
            out = functional.silu(gate) * up
        return out if residual is None else residual.add_(out)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        self._adapters[slot] = adapter

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        if isinstance(self._weight, QuantizedWeight):
            return self._weight.dequantize(indices)
        return self._weight.index_select(0, indices).float()


class ReferenceExperts:
    def __init__(self, experts: list[tuple[ReferenceLinear, ReferenceLinear]], routing: MoERouting) -> None:
        self._experts, self._routing = experts, routing

    def __call__(
        self, x: torch.Tensor, router_logits: torch.Tensor, *, norm: RMSNormParams | None, residual: torch.Tensor
    ) -> torch.Tensor:
        weights, choices = router_logits.softmax(dim=-1).topk(self._routing.top_k)
        if self._routing.renormalize:
            weights /= weights.sum(dim=-1, keepdim=True)
        out = torch.zeros_like(x)
        for number, (gate_up, down) in zip(self._routing.local_experts, self._experts, strict=True):
            rows, ranks = (choices == number).nonzero(as_tuple=True)
            if len(rows):
                out[rows] += down(gate_up(x[rows], norm=norm)) * weights[rows, ranks, None]
        return residual.add_(out)


class ReferenceAttention:
    def __init__(self, layout: PageLayout, heads: int, pool: torch.Tensor) -> None:
        self._layout = layout
        self._heads = heads
        strips, width, pack = layout.block_size // STRIP, layout.padded_head_dim, layout.pack
        dtype = torch.float8_e4m3fn if layout.dtype == "float8" else getattr(torch, layout.dtype)
        pages = pool.view(dtype).view(-1, layout.num_kv_heads, layout.num_layers, 2, strips, STRIP * width)
        keys = pages[:, :, :, 0].unflatten(-1, (width // pack, STRIP, pack))
        values = pages[:, :, :, 1].unflatten(-1, (STRIP // pack, width, pack))
        self._keys = keys.permute(2, 0, 3, 5, 1, 4, 6)  # [layer, block, strip, slot, KV head, width / pack, pack]
        self._values = values.permute(2, 0, 3, 4, 6, 1, 5)  # [layer, block, strip, slot / pack, pack, KV head, width]

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        cos_sin_cache: torch.Tensor,
        qk_norm: RMSNormParams | None = None,
    ) -> None:
        layout, pack = self._layout, self._layout.pack
        for first_row, rows, first_position, offset in metadata.spans.tolist():
            positions = torch.arange(first_position, first_position + rows, device=qkv.device)
            heads = qkv[first_row : first_row + rows].unflatten(1, (-1, layout.head_dim))
            turned = heads[:, : -layout.num_kv_heads]
            if qk_norm:
                for own, weight in zip(
                    turned.split((self._heads, layout.num_kv_heads), 1), qk_norm.weight, strict=True
                ):
                    own.copy_(functional.rms_norm(own, weight.shape, weight, qk_norm.eps))
            (low, high), (cos, sin) = turned.chunk(2, dim=-1), cos_sin_cache[positions, None].chunk(2, dim=-1)
            turned.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1))
            padded = functional.pad(heads[:, self._heads :], (0, layout.padded_head_dim - layout.head_dim))
            padded = padded.clamp(-448, 448) if layout.dtype == "float8" else padded
            keys, values = padded.to(self._keys.dtype).chunk(2, dim=1)
            block, strip, slot = self._locate(metadata.block_tables[offset:], positions)
            self._keys[layer][block, strip, slot] = keys.unflatten(-1, (-1, pack))
            self._values[layer][block, strip, slot // pack, slot % pack] = values

    def attend(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sliding_window: int = 0,
        logits_soft_cap: float = 0,
    ) -> torch.Tensor:
        size, pack = self._layout.head_dim, self._layout.pack
        out = qkv.new_empty(len(qkv), self._heads * size)
        for first_row, rows, first_position, offset in metadata.spans.tolist():
            window = sliding_window or first_position + rows
            positions = torch.arange(max(first_position + 1 - window, 0), first_position + rows, device=qkv.device)
            block, strip, slot = self._locate(metadata.block_tables[offset:], positions)
            queries = qkv[first_row : first_row + rows].unflatten(1, (-1, size))[:, : self._heads]
            keys = self._keys[layer][block, strip, slot].flatten(-2)
            values = self._values[layer][block, strip, slot // pack, slot % pack]
            q, k, v = (x[..., :size].transpose(0, 1).float() for x in (queries, keys, values))
            scores = q.unflatten(0, (len(k), -1)) @ k[:, None].mT / size**0.5  # [KV head, group, rows, positions]
            if logits_soft_cap:
                scores = logits_soft_cap * (scores / logits_soft_cap).tanh()
            ages = positions[len(positions) - rows :, None] - positions
            attended = scores.masked_fill_((ages < 0) | (ages >= window), -torch.inf).softmax(dim=-1) @ v[:, None]
            out[first_row : first_row + rows] = attended.permute(2, 0, 1, 3).flatten(1)
        return out

    def _locate(self, table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        block_size = self._layout.block_size
        return table[positions // block_size].long(), positions % block_size // STRIP, positions % STRIP


class ReferenceKernels:
    name = "reference"
    page_layout = LAYOUT_VERSION
    device = Device()
    is_async = False
    max_decode_query_len = 1
    allocate_kv_cache = staticmethod(host_pool)

    def __init__(self, dtype: str) -> None:
        self._dtype = getattr(torch, dtype)

    def create_linear(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, lora: LoRAShape | None = None
    ) -> ReferenceLinear:
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        own = weight if isinstance(weight, QuantizedWeight) else weight.to(self._dtype, copy=True)
        return ReferenceLinear(own, bias, gated, lora)

    def create_moe(self, weights: Iterable[tuple[Weight, Weight]], routing: MoERouting) -> ReferenceExperts:
        pairs = [
            (self.create_linear(gate_up, None, gated=True), self.create_linear(down, None)) for gate_up, down in weights
        ]
        return ReferenceExperts(pairs, routing)

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> ReferenceAttention:
        return ReferenceAttention(layout, num_heads, kv_cache)

    def capture_sizes(self, max_num_tokens: int, *, has_collectives: bool) -> list[int]:
        return []

    def capture(self, step: Step) -> Step:
        return step

    def ceilings(self, *, on_integers: bool) -> Ceilings:
        return torch_ceilings(self.device.torch_device, self._dtype)

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(dim=-1)

    def sample(self, logits: torch.Tensor, sampling_rows: list[SamplingRow]) -> torch.Tensor:
        tokens = [_draw_token(row, draw) for row, draw in zip(logits, sampling_rows, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)


def _draw_token(logits: torch.Tensor, draw: SamplingRow) -> int:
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
