"""The Triton kernels behind the kernel interface."""

from collections.abc import Callable

import torch

from common_engine.kernels.ceilings import torch_ceilings
from common_engine.kernels.interface import Ceilings, DrawSettings
from common_engine.kernels.pages import PageLayout
from common_engine.kernels.triton import pages, sampling
from common_engine.kernels.triton.attention import TritonAttention
from common_engine.kernels.triton.linear import TritonLinear
from common_engine.kernels.triton.products import invariant_product, library_product


class TritonKernels:
    name = "triton"
    page_layout = pages.LAYOUT_VERSION

    def __init__(self, dtype: str, device: str, *, deterministic: bool) -> None:
        """With `deterministic`, a row's result does not depend on the batch."""
        self.device = torch.device(device)
        self._dtype, self._deterministic = getattr(torch, dtype), deterministic

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None, *, gated: bool = False) -> TritonLinear:
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        weight = weight.to(self.device, self._dtype, copy=True).contiguous()
        return TritonLinear(weight, bias, gated, invariant_product if self._deterministic else library_product)

    def attention(self, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor) -> TritonAttention:
        return TritonAttention(layout, heads, pool, rotary.to(self.device), deterministic=self._deterministic)

    def record(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        return step

    def ceilings(self) -> Ceilings:
        return torch_ceilings(self.device, self._dtype)

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return sampling.log_softmax(logits)

    def sample(self, logits: torch.Tensor, draws: list[DrawSettings]) -> list[int]:
        return sampling.sample(logits, draws).tolist()
