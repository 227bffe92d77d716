"""Runs the kernels of latent and compressed attention, and of recurrent layers, on one sequence in any chunks."""

import itertools

import torch

from common_engine.kernels.interface import AttentionMetadata, PartialAttention, ScanParams
from common_engine.kv_cache.page_layout import LatentLayout, StateLayout
from common_engine.support.math import cdiv

LAYER = 1


def _random(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def _metadata(device, start, end, table):
    spans = torch.tensor([[0, end - start, start, 0]], dtype=torch.int32, device=device)
    return AttentionMetadata(spans, torch.tensor(table, dtype=torch.int32, device=device), end - start)


def _state_metadata(device, chunk_index, start, end):
    return _metadata(device, start, end, [chunk_index % 3, *[-1] * (end - start - 1), (chunk_index + 1) % 3])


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
    layout = StateLayout(4, 2, 48, head_dim, 4 * (48 + head_dim), 4, num_slices=2, num_layers=2, page_bytes=160 << 10)
    kv_cache = torch.full((3, layout.block_bytes), 0xFF, dtype=torch.uint8, device=device)
    recurrent = kernels.create_recurrent(layout, kv_cache)
    num_channels = 2 * layout.num_channels
    x, dt, beta = _random(device, length, num_channels + 16).split((num_channels, 8, 8), dim=1)
    weight, bias = _random(device, 4, num_channels) / 2, _random(device, num_channels)
    decay_rates, dt_bias, skips = _random(device, 3, 8)
    params = ScanParams(-decay_rates.abs(), dt_bias - 2, skips, dt_limit=(0.01, 1.0))
    outputs = []
    for index, (start, end) in enumerate(itertools.pairwise(boundaries)):
        metadata = _state_metadata(device, index, start, end)
        qkv = recurrent.conv(x[start:end], weight, bias, LAYER, metadata)
        chunk_beta = beta[start:end] if is_delta_rule else None
        outputs.append(recurrent.scan(qkv, dt[start:end], chunk_beta, params, LAYER, metadata))
    return torch.cat(outputs).cpu()


def run_selective_scan(kernels, boundaries):
    device = kernels.device.torch_device
    layout = StateLayout(3, 1, 12, 16, 48, 4, num_slices=2, num_layers=2, page_bytes=4 << 10)
    kv_cache = torch.full((3, layout.block_bytes), 0xFF, dtype=torch.uint8, device=device)
    recurrent = kernels.create_recurrent(layout, kv_cache)
    x, dt, bc = _random(device, boundaries[-1], 2 * 96 + 24).split((96, 96, 24), dim=1)
    dt *= 8  # This reaches both ends of the softplus.
    decay_rates, skips = -_random(device, 6, 12, 16).abs(), _random(device, 96)
    outputs = []
    for index, (start, end) in enumerate(itertools.pairwise(boundaries)):
        inputs = (each[start:end] for each in (x, dt, bc))
        metadata = _state_metadata(device, index, start, end)
        outputs.append(recurrent.selective_scan(*inputs, decay_rates, skips, LAYER, metadata))
    return torch.cat(outputs).cpu()


def run_compressed_attention(kernels, dtype, num_heads, top_k, boundaries):
    """Attends to sinks, a window of 11 tokens and entries of 2 tokens, which overlap if there is a `top_k`."""
    device = kernels.device.torch_device
    length = boundaries[-1]
    window_layout = LatentLayout(dtype, 1, latent_dim=48, rope_dim=0, index_dim=0, block_size=32)
    entries_layout = LatentLayout(dtype, 1, latent_dim=48, rope_dim=0, index_dim=32, block_size=32, compress_ratio=2)
    width = 96 if top_k else 48
    sizes = (window_layout.block_bytes, entries_layout.block_bytes, 3 * width * 4)
    num_blocks = max(cdiv(length, 32), 3)
    kv_cache = torch.full((num_blocks, sum(sizes)), 0xFF, dtype=torch.uint8, device=device)
    window_cache, entries_cache, states = kv_cache.split(sizes, dim=1)
    window = kernels.create_latent_attention(window_layout, num_heads, window_cache, length)
    entries = kernels.create_latent_attention(entries_layout, num_heads, entries_cache, length)
    q, kv, kv_gate = (_random(device, length, size) for size in (num_heads * 48, 48, 2 * width))
    index_keys, index_queries, index_weights = (_random(device, length, size).round() for size in (32, 14 * 32, 14))
    sinks, position_bias = _random(device, 1, num_heads), _random(device, 2, width)
    outputs = []
    for index, (start, end) in enumerate(itertools.pairwise(boundaries)):
        rows = slice(start, end)
        metadata = _metadata(device, start, end, list(reversed(range(num_blocks))))
        state_metadata = _state_metadata(device, index, start, end)
        pooled = kernels.compress(kv_gate[rows], position_bias, 48, states.view(torch.float32), state_metadata)
        # Two backends' entries could round differently, so the cache gets values that are the same on all.
        entries.store(-kv[rows], 0, metadata)
        window.store(kv[rows], 0, metadata)
        selected = None
        if top_k:
            entries.store(index_keys[rows], 0, metadata, first_column=48)
            selected = entries.select_positions(index_queries[rows], index_weights[rows], 0, metadata, top_k)
        result = PartialAttention(None, sinks.expand(end - start, -1))
        result = window.attend_and_merge(q[rows], 0, metadata, 0.2, result, sliding_window=11)
        result = entries.attend_and_merge(q[rows], 0, metadata, 0.2, result, positions=selected)
        outputs.append(torch.cat((pooled, *result), dim=1))
    return torch.cat(outputs).cpu()
