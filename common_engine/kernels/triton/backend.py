"""The Triton kernels behind the kernel interface."""

from collections.abc import Iterable, Sequence

import torch

from common_engine.config import AttentionBackend
from common_engine.distributed.device import Device, Step
from common_engine.kernels.ceilings import torch_ceilings
from common_engine.kernels.interface import Activation, Ceilings, ExpertWeights, LoRAShape, MoERouting
from common_engine.kernels.quantization import Weight
from common_engine.kernels.sampling_row import (
    PackedSamplingRows,
    PenaltyRows,
)
from common_engine.kernels.triton import elementwise, hyper_connections, sampling
from common_engine.kernels.triton.attention import TritonAttention
from common_engine.kernels.triton.compress import compress
from common_engine.kernels.triton.dense_matmuls import BatchedMatmul
from common_engine.kernels.triton.flash_attention import FlashAttention
from common_engine.kernels.triton.kv_cache import LAYOUT_VERSION
from common_engine.kernels.triton.latent_attention import TritonLatentAttention
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kernels.triton.linear import TritonLinear
from common_engine.kernels.triton.matmul_selection import MatmulSelector
from common_engine.kernels.triton.moe import ExpertProjection, TritonMoE
from common_engine.kernels.triton.penalties import apply_penalties
from common_engine.kernels.triton.recurrent import TritonRecurrent
from common_engine.kernels.triton.staged_buffer import StagedKVCacheBuffer
from common_engine.kernels.triton.tile_table import TileTable
from common_engine.kernels.triton.weights import StackedWeights
from common_engine.kv_cache.page_layout import LatentLayout, PageLayout, StateLayout
from common_engine.kv_cache.shard import KVShard


class TritonKernels:
    """It takes the same code paths in Triton's interpreter as on a GPU, so that tests without a GPU cover them."""

    name = "triton"
    page_layout = LAYOUT_VERSION
    is_async = True
    activate = staticmethod(elementwise.activate)
    normalize = staticmethod(elementwise.normalize)
    rotate = staticmethod(elementwise.rotate)
    compress = staticmethod(compress)
    hyper_connection_weights = staticmethod(hyper_connections.hyper_connection_weights)
    mix_streams = staticmethod(hyper_connections.mix_streams)

    def __init__(
        self,
        dtype: str,
        device: Device,
        *,
        deterministic: bool,
        attention_backend: AttentionBackend = "triton_attn",
        tile_table: TileTable | None = None,
    ) -> None:
        """With `deterministic`, every kernel is batch-invariant. `tile_table` defaults to the one for this GPU."""
        self.device = device
        tile_table = tile_table or TileTable.of_gpu(device.name)
        self._context = LaunchContext(dtype, device, tile_table, deterministic=deterministic)
        self._torch_device = device.torch_device
        self._dtype = getattr(torch, dtype)
        self._matmuls = MatmulSelector(self._context)
        self._attention_backend = attention_backend
        # FlashAttention's grid has room for the longest query in every span, so in a padded batch it would be huge.
        self.captures_prefill = attention_backend != "flash_attn"

    def create_linear(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        *,
        activation: Activation | None = None,
        lora: LoRAShape | None = None,
        narrow_output: bool = False,
    ) -> TritonLinear:
        matmul = self._matmuls.dense(StackedWeights.of(weight, self._context))
        return TritonLinear(matmul, bias, activation, lora, self._context, narrow_output=narrow_output)

    def copy(self, view: torch.Tensor) -> torch.Tensor:
        return self.concat([view])

    def concat(self, views: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(tuple(views), dim=1)

    def create_batched_linear(self, weights: Sequence[torch.Tensor]) -> BatchedMatmul:
        stacks = [StackedWeights.of(weight, self._context) for weight in weights]
        return self._matmuls.batched(StackedWeights.concat(stacks))

    def create_moe(self, weights: Iterable[ExpertWeights], routing: MoERouting, activation: Activation) -> TritonMoE:
        gate_ups = []
        downs = []
        for expert in weights:
            gate_ups.append((StackedWeights.of(expert.gate_up, self._context), expert.gate_up_bias))
            downs.append((StackedWeights.of(expert.down, self._context), expert.down_bias))
        return TritonMoE(self._stack_experts(gate_ups), self._stack_experts(downs), routing, activation, self._dtype)

    def _stack_experts(self, experts: list[tuple[StackedWeights, torch.Tensor | None]]) -> ExpertProjection:
        matmul = self._matmuls.grouped(StackedWeights.concat([weight for weight, _ in experts]))
        biases = [bias for _, bias in experts if bias is not None]
        return ExpertProjection(matmul, torch.stack(biases).to(self._torch_device, torch.float32) if biases else None)

    def allocate_kv_cache(
        self, num_blocks: int, shard: KVShard, page_bytes: int
    ) -> tuple[torch.Tensor, StagedKVCacheBuffer]:
        data = torch.zeros(num_blocks, shard.num_pages * page_bytes, dtype=torch.uint8, device=self._torch_device)
        return data, StagedKVCacheBuffer(self.device, data, shard, page_bytes)

    def create_attention(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> TritonAttention:
        if self._attention_backend == "flash_attn":
            return FlashAttention(layout, num_heads, kv_cache, max_model_len, self._context)
        return TritonAttention(layout, num_heads, kv_cache, self._context)

    def create_latent_attention(
        self, layout: LatentLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int
    ) -> TritonLatentAttention:
        return TritonLatentAttention(layout, num_heads, kv_cache, max_model_len, self._context)

    def create_recurrent(self, layout: StateLayout, kv_cache: torch.Tensor) -> TritonRecurrent:
        return TritonRecurrent(layout, kv_cache)

    def capture_sizes(self, max_num_tokens: int, *, has_collectives: bool) -> list[int]:
        """Padding costs little in a small step, and adds at most a sixteenth to one of 512 tokens or more.

        A CUDA graph can capture NCCL collectives too.
        """
        sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), 256]
        while sizes[-1] < max_num_tokens:
            last_power_of_2 = 1 << sizes[-1].bit_length() - 1
            sizes.append(sizes[-1] + max(last_power_of_2 // 16, 32))
        return [size for size in sizes if size < max_num_tokens] + [max_num_tokens]

    def capture(self, step: Step) -> Step:
        return self.device.capture(step)

    def ceilings(self, *, integer_bits: int) -> Ceilings:
        return torch_ceilings(self._torch_device, self._dtype)

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return sampling.log_softmax(logits)

    def apply_penalties(self, logits: torch.Tensor, token_counts: torch.Tensor, penalties: PenaltyRows) -> None:
        apply_penalties(logits, token_counts, penalties, self.device)

    def sample(self, logits: torch.Tensor, sampling_rows: PackedSamplingRows) -> torch.Tensor:
        return sampling.sample(logits, self.device.upload(sampling_rows))
