"""Launches the kernels that use a cache, at published models' shapes, for `dataless_gpu.py` to compile."""

import torch

from common_engine.kernels.interface import (
    AttentionMetadata,
    AttentionOptions,
    PartialAttention,
    RMSNormParams,
    RopeParams,
    ScanParams,
)
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.kv_cache.page_layout import LatentLayout, PageLayout, StateLayout
from tests.support.dataless_matmuls import blank


def launch_cache_kernels(dtype, device):
    kernels = TritonKernels(dtype, device, deterministic=False)
    launch_published_attention(dtype, kernels)
    launch_latent_attention(dtype, kernels)
    launch_recurrent(dtype, kernels)
    launch_selective_scan(dtype, kernels)
    launch_compressed_attention(dtype, kernels)
    in_float32 = TritonKernels("float32", device, deterministic=False)
    launch_attention(
        in_float32, PageLayout("float32", 8, 8, 128, 16), 32, RopeParams(blank(99, 128)), AttentionOptions()
    )
    flash = TritonKernels(dtype, device, deterministic=False, attention_backend="flash_attn")
    layout = PageLayout(dtype, 8, 8, 128, 256)
    attention = flash.create_attention(layout, 32, blank(9, layout.block_bytes, dtype=torch.uint8), 131072)
    assert attention.attend(blank(100, 48 * 128), 3, five_spans(), AttentionOptions()).shape == (100, 32 * 128)


def five_spans(max_query_len=96):
    return AttentionMetadata(blank(5, 4, dtype=torch.int32), blank(20, dtype=torch.int32), max_query_len)


def launch_attention(kernels, layout, num_heads, rope, options):
    """Launches a mixed step and a decode step."""
    attention = kernels.create_attention(layout, num_heads, blank(9, layout.block_bytes, dtype=torch.uint8), 65536)
    qkv = blank(100, (num_heads + 2 * layout.num_kv_heads) * layout.head_dim, dtype=kernels._context.dtype)
    attention.store_and_attend(qkv, 3, five_spans(), rope, options)
    attention.store_and_attend(qkv[:5], 3, five_spans(max_query_len=1), rope, options)


def launch_published_attention(dtype, kernels):
    """These are the shapes of Llama 3 with fp8 KV, gpt-oss, Llama 4, Gemma 2 and Gemma 4's full-attention layers."""
    for kv_dtype, num_heads, num_kv_heads, head_dim, rotary_dim, options in (
        ("float8", 32, 8, 128, 128, AttentionOptions()),
        (dtype, 64, 8, 64, 64, AttentionOptions(sliding_window=128, sinks=blank(64))),
        (dtype, 40, 8, 128, 0, AttentionOptions(sliding_window=8192, is_chunked=True)),
        (dtype, 16, 8, 256, 256, AttentionOptions(logits_soft_cap=50.0)),
        (dtype, 16, 2, 512, 512, AttentionOptions()),
    ):
        rope = RopeParams(blank(99, rotary_dim), RMSNormParams(blank(2, head_dim), 1e-6), position_scales=blank(99))
        launch_attention(kernels, PageLayout(kv_dtype, 8, num_kv_heads, head_dim, 16), num_heads, rope, options)


def launch_latent_attention(dtype, kernels):
    """These are the shapes of DeepSeek-V3.2."""
    layout = LatentLayout(dtype, 61, latent_dim=512, rope_dim=64, index_dim=128, block_size=16)
    attention = kernels.create_latent_attention(layout, 128, blank(9, layout.block_bytes, dtype=torch.uint8), 163840)
    _, q_rope = blank(100, 128 * 192).split((128 * 128, 128 * 64), dim=1)
    kernels.rotate(q_rope, 64, five_spans(), blank(99, 64))
    attention.store(blank(100, 576), 3, five_spans())
    q_latent = blank(100, 128 * 512)
    positions = attention.select_positions(blank(100, 64 * 128), blank(100, 64), 3, five_spans(), top_k=2048)
    for selected in (None, positions):
        attention.attend(q_latent, q_rope, 3, five_spans(), 0.1, selected)


def launch_recurrent(dtype, kernels):
    """These are the shapes of Qwen3.5-27B and of Nemotron 3 Nano."""
    for layout, is_delta_rule in (
        (StateLayout(12, 4, 128, 128, 2560, 4, num_slices=4, num_layers=16, page_bytes=800 * 1024), True),
        (StateLayout(32, 4, 128, 64, 3072, 4, num_slices=2, num_layers=6, page_bytes=2128 * 512), False),
    ):
        recurrent = kernels.create_recurrent(layout, blank(9, layout.block_bytes, dtype=torch.uint8))
        num_channels = layout.num_slices * layout.num_channels
        num_heads = layout.num_slices * layout.num_heads
        qkv = recurrent.conv(blank(100, num_channels), blank(4, num_channels), blank(num_channels), 3, five_spans())
        dt = blank(100, num_heads)
        recurrent.scan(qkv, dt, dt if is_delta_rule else None, ScanParams(*[blank(num_heads)] * 3), 3, five_spans())


def launch_selective_scan(dtype, kernels):
    """These are the shapes of Jamba."""
    layout = StateLayout(64, 1, 16, 16, 1024, 4, num_slices=8, num_layers=4, page_bytes=80 << 10)
    recurrent = kernels.create_recurrent(layout, blank(9, layout.block_bytes, dtype=torch.uint8))
    x = blank(100, 8192)
    recurrent.selective_scan(x, x, blank(100, 288)[:, 256:], blank(512, 16, 16), blank(8192), 3, five_spans())


def launch_compressed_attention(dtype, kernels):
    """These are the shapes of DeepSeek-V4-Flash, with its hyper-connections and its routing."""
    kv_cache = blank(9, 860 << 10, dtype=torch.uint8)
    q = blank(100, 64 * 512)
    result = PartialAttention(None, blank(1, 64).expand(100, -1))
    for ratio, index_dim, sliding_window in ((1, 0, 128), (4, 128, 0), (128, 0, 0)):
        layout = LatentLayout(dtype, 1, 512, 0, index_dim, block_size=128, compress_ratio=ratio)
        attention = kernels.create_latent_attention(layout, 64, kv_cache[:, : layout.block_bytes], 1 << 20)
        attention.store(blank(100, 512), 0, five_spans())
        positions = None
        if index_dim:
            positions = attention.select_positions(blank(100, 64 * 128), blank(100, 64), 0, five_spans(), top_k=512)
        options = {"positions": positions, "sliding_window": sliding_window}
        result = attention.attend_and_merge(q, 0, five_spans(), 0.1, result, **options)
        kernels.rotate(q, 512, five_spans(), blank(99, 64), position_step=ratio, inverse=ratio == 1)
    for ratio, head_dim, width in ((4, 512, 1024), (4, 128, 256), (128, 512, 512)):
        states = kv_cache.view(torch.float32)[:, : 3 * width]
        kernels.compress(blank(100, 2 * width), blank(ratio, width), head_dim, states, five_spans())
    weights = kernels.hyper_connection_weights(blank(100, 24), 4, 20, 1e-6)
    streams = kernels.mix_streams(blank(100, 4 * 4096), weights[:, 8:], 4096)
    x = kernels.mix_streams(streams, weights[:, :4], 4096)
    kernels.mix_streams(x, weights[:, 4:8], 4096, residual=streams)
