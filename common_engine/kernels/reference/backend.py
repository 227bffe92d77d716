"""The kernels in plain torch, on the CPU. The other backends are tested against these.

They are not batch-invariant, because torch's reduction order depends on the batch and the thread count.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from common_engine.distributed.device import Device, Step
from common_engine.kernels.ceilings import torch_ceilings
from common_engine.kernels.interface import Activation, Ceilings, ExpertWeights, LoRAShape, MoERouting
from common_engine.kernels.memory import allocate_host_kv_cache
from common_engine.kernels.quantization import QuantizedWeight, Weight, copy_weight
from common_engine.kernels.reference import elementwise, hyper_connections
from common_engine.kernels.reference.attention import ReferenceAttention, ReferenceLatentAttention
from common_engine.kernels.reference.linear import ReferenceBatchedLinear, ReferenceLinear
from common_engine.kernels.reference.moe import UnfusedMoE, route
from common_engine.kernels.reference.penalties import apply_penalties
from common_engine.kernels.reference.recurrent import ReferenceRecurrent, compress
from common_engine.kernels.sampling_row import PackedSamplingRows, SamplingRow, unpack_sampling_rows
from common_engine.kv_cache.page_layout import LAYOUT_VERSION, LatentLayout, PageLayout, StateLayout


class ReferenceKernels:
    name = "reference"
    page_layout = LAYOUT_VERSION
    device = Device()
    is_async = False
    captures_prefill = False
    apply_penalties = staticmethod(apply_penalties)
    allocate_kv_cache = staticmethod(allocate_host_kv_cache)
    activate = staticmethod(elementwise.activate)
    normalize = staticmethod(elementwise.normalize)
    rotate = staticmethod(elementwise.rotate)
    compress = staticmethod(compress)
    hyper_connection_weights = staticmethod(hyper_connections.hyper_connection_weights)
    mix_streams = staticmethod(hyper_connections.mix_streams)

    def __init__(self, dtype: str) -> None:
        self._dtype = getattr(torch, dtype)

    def create_linear(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        *,
        activation: Activation | None = None,
        lora: LoRAShape | None = None,
        narrow_output: bool = False,
    ) -> ReferenceLinear:
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        weight = weight if isinstance(weight, QuantizedWeight) else copy_weight(weight, self._dtype)
        return ReferenceLinear(weight, bias, activation, lora)

    def copy(self, view: torch.Tensor) -> torch.Tensor:
        return self.concat([view])

    def concat(self, views: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(tuple(views), dim=1)

    def create_batched_linear(self, weights: Sequence[torch.Tensor]) -> ReferenceBatchedLinear:
        return ReferenceBatchedLinear(torch.stack(list(weights)).to(self._dtype))

    def create_moe(self, weights: Iterable[ExpertWeights], routing: MoERouting, activation: Activation) -> UnfusedMoE:
        return UnfusedMoE(
            self,
            weights,
            routing.local_experts,
            partial(route, routing),
            activation,
            weights_input=routing.weights_input,
        )

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> ReferenceAttention:
        return ReferenceAttention(layout, num_heads, kv_cache)

    def create_latent_attention(
        self, layout: LatentLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> ReferenceLatentAttention:
        return ReferenceLatentAttention(layout, num_heads, kv_cache)

    def create_recurrent(self, layout: StateLayout, kv_cache: torch.Tensor) -> ReferenceRecurrent:
        return ReferenceRecurrent(layout, kv_cache)

    def capture_sizes(self, max_num_tokens: int, *, has_collectives: bool) -> list[int]:
        return []

    def capture(self, step: Step) -> Step:
        return step

    def ceilings(self, *, integer_bits: int) -> Ceilings:
        return torch_ceilings(self.device.torch_device, self._dtype)

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(dim=-1)

    def sample(self, logits: torch.Tensor, sampling_rows: PackedSamplingRows) -> torch.Tensor:
        tokens = [
            _sample_token(row, params) for row, params in zip(logits, unpack_sampling_rows(sampling_rows), strict=True)
        ]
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
