"""The kernels in plain torch, on the CPU. The other backends are tested against these.

They are not batch-invariant, because torch's reduction order depends on the batch and the thread count.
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
from common_engine.kernels.memory import allocate_host_kv_cache
from common_engine.kernels.quantization import QuantizedWeight, Weight
from common_engine.kernels.sampling_row import SamplingRow
from common_engine.kv_cache.page_layout import LAYOUT_VERSION, PageLayout

_FLOAT8_MAX = 448


class ReferenceLinear:
    def __init__(self, weight: Weight, bias: torch.Tensor | None, gated: bool, lora: LoRAShape | None) -> None:
        self._weight = weight
        self._bias = bias
        self._gated = gated
        self._output_sizes = lora.output_sizes if lora else ()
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
                rows = lora_indices == slot
                shrunk = functional.linear(x[rows], adapter.lora_a.float()).chunk(len(self._output_sizes), dim=1)
                lora_bs = adapter.lora_b.float().split(self._output_sizes)
                deltas = [functional.linear(part, lora_b) for part, lora_b in zip(shrunk, lora_bs, strict=True)]
                out[rows] += torch.cat(deltas, dim=1)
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


class ReferenceMoE:
    def __init__(self, experts: list[tuple[ReferenceLinear, ReferenceLinear]], routing: MoERouting) -> None:
        self._experts = experts
        self._routing = routing

    def __call__(
        self, x: torch.Tensor, router_logits: torch.Tensor, *, norm: RMSNormParams | None, residual: torch.Tensor
    ) -> torch.Tensor:
        topk_weights, topk_ids = router_logits.softmax(dim=-1).topk(self._routing.top_k)
        if self._routing.renormalize:
            topk_weights /= topk_weights.sum(dim=-1, keepdim=True)
        out = torch.zeros_like(x)
        for expert_id, (gate_up, down) in zip(self._routing.local_experts, self._experts, strict=True):
            rows, ranks = (topk_ids == expert_id).nonzero(as_tuple=True)
            if len(rows):
                out[rows] += down(gate_up(x[rows], norm=norm)) * topk_weights[rows, ranks, None]
        return residual.add_(out)


class ReferenceAttention:
    """It reads and writes the page layout of the C++ kernels, so the two backends can exchange blocks."""

    def __init__(self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor) -> None:
        self._layout = layout
        self._num_heads = num_heads
        num_strips = layout.block_size // STRIP
        dim = layout.padded_head_dim
        pack = layout.pack
        dtype = torch.float8_e4m3fn if layout.dtype == "float8" else getattr(torch, layout.dtype)
        pages = kv_cache.view(dtype).view(-1, layout.num_kv_heads, layout.num_layers, 2, num_strips, STRIP * dim)
        keys = pages[:, :, :, 0].unflatten(-1, (dim // pack, STRIP, pack))
        values = pages[:, :, :, 1].unflatten(-1, (STRIP // pack, dim, pack))
        self._keys = keys.permute(2, 0, 3, 5, 1, 4, 6)  # [layer, block, strip, slot, KV head, dim / pack, pack]
        self._values = values.permute(2, 0, 3, 4, 6, 1, 5)  # [layer, block, strip, slot / pack, pack, KV head, dim]

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        cos_sin_cache: torch.Tensor,
        qk_norm: RMSNormParams | None = None,
    ) -> None:
        layout = self._layout
        pack = layout.pack
        for first_row, query_len, first_position, table_offset in metadata.spans.tolist():
            positions = torch.arange(first_position, first_position + query_len, device=qkv.device)
            heads = qkv[first_row : first_row + query_len].unflatten(1, (-1, layout.head_dim))
            qk = heads[:, : -layout.num_kv_heads]
            if qk_norm:
                queries_and_keys = qk.split((self._num_heads, layout.num_kv_heads), dim=1)
                for x, weight in zip(queries_and_keys, qk_norm.weight, strict=True):
                    x.copy_(functional.rms_norm(x, weight.shape, weight, qk_norm.eps))
            x1, x2 = qk.chunk(2, dim=-1)
            cos, sin = cos_sin_cache[positions, None].chunk(2, dim=-1)
            qk.copy_(torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin), dim=-1))
            padded = functional.pad(heads[:, self._num_heads :], (0, layout.padded_head_dim - layout.head_dim))
            if layout.dtype == "float8":
                padded = padded.clamp(-_FLOAT8_MAX, _FLOAT8_MAX)
            keys, values = padded.to(self._keys.dtype).chunk(2, dim=1)
            block, strip, slot = self._locate(metadata.block_tables[table_offset:], positions)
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
        head_dim = self._layout.head_dim
        pack = self._layout.pack
        out = qkv.new_empty(len(qkv), self._num_heads * head_dim)
        for first_row, query_len, first_position, table_offset in metadata.spans.tolist():
            rows = slice(first_row, first_row + query_len)
            seq_len = first_position + query_len
            window = sliding_window or seq_len
            positions = torch.arange(max(first_position + 1 - window, 0), seq_len, device=qkv.device)
            block, strip, slot = self._locate(metadata.block_tables[table_offset:], positions)
            queries = qkv[rows].unflatten(1, (-1, head_dim))[:, : self._num_heads]
            keys = self._keys[layer][block, strip, slot].flatten(-2)
            values = self._values[layer][block, strip, slot // pack, slot % pack]
            q, k, v = (x[..., :head_dim].transpose(0, 1).float() for x in (queries, keys, values))
            # The scores are [num_kv_heads, queries_per_kv, query_len, num_positions].
            scores = q.unflatten(0, (len(k), -1)) @ k[:, None].mT / head_dim**0.5
            if logits_soft_cap:
                scores = logits_soft_cap * (scores / logits_soft_cap).tanh()
            distances = positions[len(positions) - query_len :, None] - positions
            scores.masked_fill_((distances < 0) | (distances >= window), -torch.inf)
            output = scores.softmax(dim=-1) @ v[:, None]
            out[rows] = output.permute(2, 0, 1, 3).flatten(1)
        return out

    def _locate(self, block_table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns each position's block id, its strip within the block, and its slot within the strip."""
        block_size = self._layout.block_size
        return block_table[positions // block_size].long(), positions % block_size // STRIP, positions % STRIP


class ReferenceKernels:
    name = "reference"
    page_layout = LAYOUT_VERSION
    device = Device()
    is_async = False
    max_decode_query_len = 1
    allocate_kv_cache = staticmethod(allocate_host_kv_cache)

    def __init__(self, dtype: str) -> None:
        self._dtype = getattr(torch, dtype)

    def create_linear(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, lora: LoRAShape | None = None
    ) -> ReferenceLinear:
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        weight = weight if isinstance(weight, QuantizedWeight) else weight.to(self._dtype, copy=True)
        return ReferenceLinear(weight, bias, gated, lora)

    def create_moe(self, weights: Iterable[tuple[Weight, Weight]], routing: MoERouting) -> ReferenceMoE:
        experts = [
            (self.create_linear(gate_up, None, gated=True), self.create_linear(down, None)) for gate_up, down in weights
        ]
        return ReferenceMoE(experts, routing)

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
        tokens = [_sample_token(row, params) for row, params in zip(logits, sampling_rows, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)


def _sample_token(logits: torch.Tensor, params: SamplingRow) -> int:
    if not logits.max().isfinite():
        return -1
    if params.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / params.temperature).exp()
    weights[weights < params.min_p] = 0
    if 0 < params.top_k < len(logits):
        weights[logits < logits.topk(params.top_k).values[-1]] = 0
    if params.top_p < 1:
        sorted_logits, order = logits.sort(descending=True)
        cumulative = weights[order].cumsum(0)
        last_kept = (cumulative < params.top_p * cumulative[-1]).sum()
        weights[logits < sorted_logits[last_kept]] = 0
    # This is the Gumbel-max trick: argmax(weight / exponential noise) samples in proportion to the weights.
    noise = -torch.log1p(-_uniform_noise(params.noise_key, len(logits), logits.device))
    return int((weights / noise).argmax())


def _uniform_noise(key: int, size: int, device: torch.device) -> torch.Tensor:
    """Returns noise in (0, 1) that depends only on the key and the token id."""

    def murmur3_mix(x: torch.Tensor) -> torch.Tensor:
        x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
        x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
        return x ^ x >> 16

    bits = murmur3_mix(torch.arange(size, device=device) ^ (key & 0xFFFFFFFF))
    bits = murmur3_mix((bits + (key >> 32)) & 0xFFFFFFFF)
    return ((bits >> 1).float() + 0.5) * float.fromhex("0x1.fffffep-32")
