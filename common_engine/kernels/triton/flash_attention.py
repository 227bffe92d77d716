"""Attention by torch's paged FlashAttention, for `--attention-backend flash_attn`. Triton still writes the KV cache.

The call follows torch/nn/attention/varlen.py of torch 2.13.0, and `mha_varlen_fwd` in flash_api.cpp at torch's commit
02ab03ff, from which the limits here come.
"""

import inspect

import torch
import triton
import triton.language as tl
from torch.nn.attention import varlen

from common_engine.config import FLASH_ATTENTION_BLOCK_SIZE
from common_engine.kernels.interface import AttentionMetadata, AttentionOptions, PagedAttention
from common_engine.kernels.triton.attention import TritonAttention
from common_engine.kernels.triton.common import load_span
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv

_MAX_HEAD_DIM = 256
_TABLE_TILE = 128


class FlashAttention(TritonAttention):
    # Only Triton's decode kernel can write the KV itself, so here that is always a launch of its own.
    store_and_attend = PagedAttention.store_and_attend

    def __init__(
        self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int, context: LaunchContext
    ) -> None:
        _check_layout(layout)
        super().__init__(layout, num_heads, kv_cache, context)
        self._max_model_len = max_model_len
        slices = self._kv_cache.unflatten(1, (-1, layout.slice_stride))
        shape = torch.Size((layout.num_layers, layout.heads_per_slice, 2, layout.block_size, layout.padded_head_dim))
        pages = slices[:, :, : shape.numel()].unflatten(2, shape)[..., : layout.head_dim]
        # This is [layer, keys or values, block, position, KV head, dim]. `view` raises if it would have to copy.
        pages = pages.permute(2, 4, 0, 5, 1, 3, 6)
        self._pages = pages.view(*pages.shape[:4], layout.num_kv_heads, layout.head_dim)

    def attend(
        self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, options: AttentionOptions
    ) -> torch.Tensor:
        if options.context_lens is not None or options.relative_bias is not None:
            # FlashAttention has only a causal mask and no bias, so Triton's kernel reads the same pages instead.
            return super().attend(qkv, layer, metadata, options)
        _check_options(options)
        if len(qkv) == 0:
            return self._new_output(qkv)
        head_dim = self._layout.head_dim
        queries = qkv[:, : self._num_heads * head_dim].to(self._context.dtype).unflatten(1, (-1, head_dim))
        keys, values = self._pages[layer]
        query_starts, seq_lens, block_table = self._describe_spans(metadata)
        output = varlen.varlen_attn(
            queries,
            keys,
            values,
            query_starts,
            query_starts,  # torch insists on the keys' starts too, but with `seqused_k` it does not use them.
            metadata.max_query_len,
            self._max_model_len,
            # torch's window does not count the query's own position, and -1 means none.
            window_size=(options.sliding_window - 1, 0),
            enable_gqa=True,
            seqused_k=seq_lens,
            block_table=block_table,
        )
        assert isinstance(output, torch.Tensor)
        return output.flatten(1)

    def _describe_spans(self, metadata: AttentionMetadata) -> tuple[torch.Tensor, ...]:
        """Returns the spans as FlashAttention takes them. They are converted once for all the layers."""
        num_spans = len(metadata.spans)
        table_size = cdiv(self._max_model_len, self._layout.block_size)
        is_converted = FlashAttention in metadata.plans
        if not is_converted:
            metadata.plans[FlashAttention] = metadata.spans.new_empty(num_spans * (table_size + 2) + 1)
        sizes = (num_spans * table_size, num_spans, num_spans + 1)
        block_table, seq_lens, query_starts = metadata.plans[FlashAttention].split(sizes)
        if not is_converted:
            _convert_spans[num_spans, cdiv(table_size, _TABLE_TILE)](
                metadata.spans,
                metadata.block_tables,
                query_starts,
                seq_lens,
                block_table,
                TABLE_SIZE=table_size,
                BLOCK_SIZE=self._layout.block_size,
                TILE=_TABLE_TILE,
            )
        return query_starts, seq_lens, block_table.view(num_spans, table_size)


def _refusal(cause: str) -> StartupError:
    return StartupError(f"--attention-backend flash_attn {cause}. Drop the flag.")


def _check_layout(layout: PageLayout) -> None:
    if "block_table" not in inspect.signature(varlen.varlen_attn).parameters:
        raise _refusal(f"needs torch 2.13, and this is {torch.__version__}")
    if layout.dtype not in ("bfloat16", "float16"):
        raise _refusal(f"needs a KV cache in 16 bits, and this one is in {layout.dtype}")
    if layout.head_dim > _MAX_HEAD_DIM or layout.head_dim % 8:
        raise _refusal(f"needs heads of a multiple of 8 up to {_MAX_HEAD_DIM}, and this model's have {layout.head_dim}")
    if layout.block_size % FLASH_ATTENTION_BLOCK_SIZE:
        raise _refusal(
            f"needs blocks of a multiple of {FLASH_ATTENTION_BLOCK_SIZE} tokens, "
            f"and this model's have {layout.block_size}"
        )
    if 1 < layout.heads_per_slice < layout.num_kv_heads:
        raise _refusal("needs evenly spaced KV heads, which a model with layers of several shapes does not have")


def _check_options(options: AttentionOptions) -> None:
    if options.is_chunked:
        raise _refusal("cannot do this model's chunked attention")
    if options.logits_soft_cap:
        raise _refusal("cannot cap this model's attention scores")
    if options.sinks is not None:
        raise _refusal("cannot do this model's attention sinks")


@triton.jit(do_not_specialize=["spans", "block_tables", "query_starts", "seq_lens"])
def _convert_spans(
    spans: tl.tensor,
    block_tables: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    padded_tables: tl.tensor,
    TABLE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program copies a tile of one span's block table. The spans' rows follow each other without a gap."""
    span_index = tl.program_id(0)
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    seq_len = first_position + query_len
    tl.store(query_starts + span_index, first_row)
    tl.store(query_starts + span_index + 1, first_row + query_len)
    tl.store(seq_lens + span_index, seq_len)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    block_ids = tl.load(block_tables + table_offset + columns, columns * BLOCK_SIZE < seq_len, other=0)
    tl.store(padded_tables + span_index * TABLE_SIZE + columns, block_ids, columns < TABLE_SIZE)
