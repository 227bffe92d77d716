"""A stand-in on the CPU for the CUDA kernel behind torch's `varlen_attn`, whose own Python code still runs.

It asserts what `_flash_attention_forward` and `mha_varlen_fwd` check in torch's C++ source, and computes what the
docstring of `varlen_attn` specifies. It shows nothing about the real kernel.
"""

import contextlib
import itertools

import torch


def _flash_attention_forward(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, *,
    scale=None, window_size_left=None, window_size_right=None, seqused_k=None, block_table=None, **_,
):  # fmt: skip
    _, block_size, num_kv_heads, head_dim = key.shape
    num_seqs = len(cu_seq_q) - 1
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in (torch.float16, torch.bfloat16)
    assert {tensor.dtype for tensor in (cu_seq_q, cu_seq_k, seqused_k, block_table)} == {torch.int32}
    assert {tensor.stride(-1) for tensor in (query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table)} == {1}
    assert len(cu_seq_k) - 1 == len(seqused_k) == len(block_table) == num_seqs
    assert (block_size % 256, head_dim % 8, head_dim <= 256, window_size_right) == (0, 0, True, 0)
    # With one query for each sequence, the kernel reshapes the queries by the number of sequences.
    assert max_q > 1 or len(query) == num_seqs
    out = torch.full(query.shape, torch.nan, dtype=query.dtype)
    for (start, end), seq_len, table in zip(itertools.pairwise(cu_seq_q), seqused_k, block_table, strict=True):
        assert 0 <= end - start <= max_q
        assert seq_len <= max_k
        query_positions = torch.arange(seq_len - (end - start), seq_len)[:, None]
        window = max_k if window_size_left < 0 else window_size_left
        positions = torch.arange(max(seq_len - (end - start) - window, 0), seq_len)
        keys, values = (pages[table[positions // block_size], positions % block_size] for pages in (key, value))
        is_visible = (positions <= query_positions) & (positions >= query_positions - window)
        heads_first = (tensor.transpose(0, 1).float() for tensor in (query[start:end], keys, values))
        output = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_visible, scale=scale, enable_gqa=query.shape[1] > num_kv_heads
        )
        out[start:end] = output.transpose(0, 1)
    return out, *(torch.empty(0) for _ in range(4))


@contextlib.contextmanager
def installed():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _flash_attention_forward, "CPU")
        yield
