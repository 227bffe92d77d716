"""The Triton kernels behind the kernel interface."""

from collections.abc import Iterable

import torch

from common_engine.config import SHORT_RUN
from common_engine.distributed.device import Device, Step
from common_engine.kernels.ceilings import torch_ceilings
from common_engine.kernels.interface import Bank, Ceilings, Routing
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
    queues_work = True

    def __init__(self, dtype: str, device: Device, *, deterministic: bool) -> None:
        """With `deterministic`, a row's result does not depend on the batch."""
        self.device, self._place = device, device.place
        self._dtype_name, self._dtype, self._deterministic = dtype, getattr(torch, dtype), deterministic
        self._products = Products(self._dtype, deterministic)
        # Or a handed-over prompt's tail would have a few programs go through its whole context.
        self.short_run = 1 if deterministic else SHORT_RUN

    def pack(
        self, weight: Weight, bias: torch.Tensor | None, *, gated: bool = False, bank: Bank | None = None
    ) -> TritonLinear:
        bias = None if bias is None else bias.to(self._place, torch.float32, copy=True)
        return TritonLinear(
            Matrices.of(weight, self._place, self._dtype), bias, gated, bank, self._products, self.device
        )

    def experts(self, weights: Iterable[tuple[Weight, Weight]], routing: Routing) -> TritonExperts:
        pairs = ([Matrices.of(weight, self._place, self._dtype) for weight in pair] for pair in weights)
        gate_ups, downs = map(Matrices.stack, zip(*pairs, strict=True))
        return TritonExperts(gate_ups, downs, routing, self._products)

    def allocate(self, num_blocks: int, shard: KVShard, page_bytes: int) -> tuple[torch.Tensor, StagedKVCacheBuffer]:
        data = torch.zeros(num_blocks, shard.pages * page_bytes, dtype=torch.uint8, device=self._place)
        return data, StagedKVCacheBuffer(self.device, data, shard, page_bytes)

    def attention(self, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor) -> TritonAttention:
        table, room = rotary.to(self._place), self.device.shared_memory
        return TritonAttention(layout, heads, pool, table, self._dtype_name, room, deterministic=self._deterministic)

    def replay_sizes(self, most_rows: int, *, with_peers: bool) -> list[int]:
        """Padding costs little while a step is bound by reading the weights. A graph holds NCCL's calls too."""
        most = min(most_rows, _MOST_RECORDED_ROWS)
        return [*(size for size in (1, 2, 4, *range(8, 128, 8), *range(128, most, 32)) if size < most), most]

    def record(self, step: Step) -> Step:
        return self.device.record(step)

    def ceilings(self, *, on_integers: bool) -> Ceilings:
        return torch_ceilings(self._place, self._dtype)

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return sampling.log_softmax(logits)

    def sample(self, logits: torch.Tensor, draws: list[SamplingRow]) -> torch.Tensor:
        return sampling.sample(logits, self.device.upload(pack_draws(draws)))
