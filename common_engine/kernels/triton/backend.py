"""The Triton kernels behind the kernel interface."""

from collections.abc import Iterable

import torch

from common_engine.config import MAX_DECODE_QUERY_LEN
from common_engine.distributed.device import Device, Step
from common_engine.kernels.ceilings import torch_ceilings
from common_engine.kernels.interface import Ceilings, LoRAShape, MoERouting
from common_engine.kernels.quantization import Weight
from common_engine.kernels.sampling_row import SamplingRow, pack_draws
from common_engine.kernels.triton import pages, sampling
from common_engine.kernels.triton.attention import TritonAttention
from common_engine.kernels.triton.experts import TritonExperts
from common_engine.kernels.triton.linear import TritonLinear
from common_engine.kernels.triton.matrices import Matrices
from common_engine.kernels.triton.products import Products
from common_engine.kernels.triton.staged_pool import StagedKVCacheBuffer
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.kv_cache.shard import KVShard

# A larger step takes longer than its launches, which are then hidden.
_MOST_RECORDED_ROWS = 512


class TritonKernels:
    """In the interpreter it does all as on a GPU, so that tests without one go the same way."""

    name = "triton"
    page_layout = pages.LAYOUT_VERSION
    is_async = True

    def __init__(self, dtype: str, device: Device, *, deterministic: bool) -> None:
        """With `deterministic`, a row's result does not depend on the batch."""
        self.device, self._place = device, device.torch_device
        self._dtype_name, self._dtype, self._deterministic = dtype, getattr(torch, dtype), deterministic
        self._products = Products(self._dtype, deterministic)
        # Or a handed-over prompt's tail would have a few programs go through its whole context.
        self.max_decode_query_len = 1 if deterministic else MAX_DECODE_QUERY_LEN

    def create_linear(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, lora: LoRAShape | None = None
    ) -> TritonLinear:
        bias = None if bias is None else bias.to(self._place, torch.float32, copy=True)
        return TritonLinear(
            Matrices.of(weight, self._place, self._dtype), bias, gated, lora, self._products, self.device
        )

    def create_moe(self, weights: Iterable[tuple[Weight, Weight]], routing: MoERouting) -> TritonExperts:
        pairs = ([Matrices.of(weight, self._place, self._dtype) for weight in pair] for pair in weights)
        gate_ups, downs = map(Matrices.stack, zip(*pairs, strict=True))
        return TritonExperts(gate_ups, downs, routing, self._products)

    def allocate_kv_cache(
        self, num_blocks: int, shard: KVShard, page_bytes: int
    ) -> tuple[torch.Tensor, StagedKVCacheBuffer]:
        data = torch.zeros(num_blocks, shard.num_pages * page_bytes, dtype=torch.uint8, device=self._place)
        return data, StagedKVCacheBuffer(self.device, data, shard, page_bytes)

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> TritonAttention:
        room = self.device.shared_memory
        return TritonAttention(
            layout, num_heads, kv_cache, max_model_len, self._dtype_name, room, deterministic=self._deterministic
        )

    def capture_sizes(self, max_num_tokens: int, *, has_collectives: bool) -> list[int]:
        """Padding costs little while a step is bound by reading the weights. A graph holds NCCL's calls too."""
        most = min(max_num_tokens, _MOST_RECORDED_ROWS)
        return [*(size for size in (1, 2, 4, *range(8, 128, 8), *range(128, most, 32)) if size < most), most]

    def capture(self, step: Step) -> Step:
        return self.device.capture(step)

    def ceilings(self, *, on_integers: bool) -> Ceilings:
        return torch_ceilings(self._place, self._dtype)

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return sampling.log_softmax(logits)

    def sample(self, logits: torch.Tensor, sampling_rows: list[SamplingRow]) -> torch.Tensor:
        return sampling.sample(logits, self.device.upload(pack_draws(sampling_rows)))
