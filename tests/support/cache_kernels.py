"""Runs the kernels of latent attention and of recurrent layers on one sequence, in chunks of any size."""

import itertools

import torch

from common_engine.kernels.interface import AttentionMetadata, ScanParams
from common_engine.kv_cache.page_layout import LatentLayout, StateLayout
from common_engine.support.math import cdiv

LAYER = 1


def _random(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def _metadata(device, start, end, table):
    spans = torch.tensor([[0, end - start, start, 0]], dtype=torch.int32, device=device)
    return AttentionMetadata(spans, torch.tensor(table, dtype=torch.int32, device=device))


def run_latent_attention(kernels, dtype, num_heads, top_k, boundaries):
    """Returns every token's output. `top_k` is 0 for dense attention. The cache starts out full of NaNs."""
    device = kernels.device.torch_device
    length = boundaries[-1]
    layout = LatentLayout(dtype, 2, latent_dim=48, rope_dim=16, index_dim=32 if top_k else 0, block_size=32)
    num_blocks = cdiv(length, layout.block_size)
    kv_cache = torch.full((num_blocks, layout.block_bytes), 0xFF, dtype=torch.uint8, device=device)
    attention = kernels.create_latent_attention(layout, num_heads, kv_cache, length)
    entries, q_latent, q_rope = (_random(device, length, size) for size in (64, num_heads * 48, num_heads * 16))
    # Small integers give every backend exactly the same scores, and many ties.
    index_keys, index_queries, index_weights = (_random(device, length, size).round() for size in (32, 14 * 32, 14))
    outputs = []
    for start, end in itertools.pairwise(boundaries):
        metadata = _metadata(device, start, end, list(reversed(range(num_blocks))))
        attention.store(entries[start:end], LAYER, metadata)
        positions = None
        if top_k:
            attention.store(index_keys[start:end], LAYER, metadata, first_column=64)
            positions = attention.select_positions(
                index_queries[start:end], index_weights[start:end], LAYER, metadata, top_k
            )
        outputs.append(attention.attend(q_latent[start:end], q_rope[start:end], LAYER, metadata, 0.2, positions))
    return torch.cat(outputs).cpu()


def run_recurrent(kernels, head_dim, is_delta_rule, boundaries):
    """Returns every token's output. Each chunk leaves its state in another block, and all start out full of NaNs."""
    device = kernels.device.torch_device
    length = boundaries[-1]
    layout = StateLayout(4, 2, 48, head_dim, 4, num_slices=2, num_layers=2, page_bytes=160 << 10)
    kv_cache = torch.full((3, layout.block_bytes), 0xFF, dtype=torch.uint8, device=device)
    recurrent = kernels.create_recurrent(layout, kv_cache)
    num_channels = 2 * layout.num_channels
    x, dt, beta = _random(device, length, num_channels + 16).split((num_channels, 8, 8), dim=1)
    weight, bias = _random(device, 4, num_channels) / 2, _random(device, num_channels)
    decay_rates, dt_bias, skips = _random(device, 3, 8)
    params = ScanParams(-decay_rates.abs(), dt_bias - 2, skips, dt_limit=(0.01, 1.0))
    outputs = []
    for index, (start, end) in enumerate(itertools.pairwise(boundaries)):
        metadata = _metadata(device, start, end, [index % 3, *[-1] * (end - start - 1), (index + 1) % 3])
        qkv = recurrent.conv(x[start:end], weight, bias, LAYER, metadata)
        chunk_beta = beta[start:end] if is_delta_rule else None
        outputs.append(recurrent.scan(qkv, dt[start:end], chunk_beta, params, LAYER, metadata))
    return torch.cat(outputs).cpu()
