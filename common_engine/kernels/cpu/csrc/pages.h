// Finds a sequence's keys and values in the paged KV cache, and divides attention into work for the threads.
#pragma once

#include "packing.h"

namespace baton {
namespace {

// A page is divided into strips of this many positions, each laid out as the right operand of a matmul: keys as
// [width / kPack][kStrip][kPack], and values as [kStrip / kPack][width][kPack]. The width is the padded head_dim.
constexpr int kStrip = kSlab;
// Attention takes the context in segments of this many positions.
constexpr int kSegment = 256;
constexpr int kSegmentStrips = kSegment / kStrip;
constexpr int kMaxHeadDim = 256;

long qkv_width(const KVCache& kv_cache) { return (kv_cache.num_heads + 2 * kv_cache.num_kv_heads) * kv_cache.head_dim; }

// The pages of one KV head of one layer of one sequence.
template <class T>
struct Pages {
  const long width, block_size, page_size, block_stride;
  T* const base;
  const int32_t* const block_table;

  Pages(const KVCache& kv_cache, const AttentionArgs& args, const Span& span, long kv_head)
      : width(round_up(kv_cache.head_dim, kSlab)),
        block_size(kv_cache.block_size),
        page_size(block_size * width),
        block_stride(kv_cache.num_kv_heads * kv_cache.num_layers * 2 * page_size),
        base(static_cast<T*>(kv_cache.data) + (kv_head * kv_cache.num_layers + args.layer) * 2 * page_size),
        block_table(args.block_tables + span.table_offset) {}

  T* key_strip(uint32_t position) const {
    const uint32_t block = position / uint32_t(block_size);
    const uint32_t slot = position % uint32_t(block_size);
    return base + block_table[block] * block_stride + slot / kStrip * kStrip * width;
  }

  T* value_strip(uint32_t position) const { return key_strip(position) + page_size; }
};

// The unit of work for a thread: a few consecutive tokens of a span, on one KV head.
struct WorkItem {
  const Span* span;
  long kv_head, first, count;  // `first` counts from the start of the span.
};

// Splits the spans at multiples of `item_tokens` positions, and calls function(item, next) for each item in parallel.
// `next` is the item that the same thread will probably take next. The items of a KV head are adjacent, so that a
// thread finds its pages in the CPU's cache.
template <class Function>
void for_each_work_item(ThreadPool& threads, const KVCache& kv_cache, const AttentionArgs& args, long item_tokens,
                        const Function& function) {
  long max_items = 0;
  for (long i = 0; i < args.num_spans; i++) max_items += kv_cache.num_kv_heads * (args.spans[i].rows / item_tokens + 2);
  WorkItem* const items = reinterpret_cast<WorkItem*>(threads.workspace(max_items * sizeof(WorkItem)));
  long num_items = 0;
  for (long kv_head = 0; kv_head < kv_cache.num_kv_heads; kv_head++) {
    for (const Span* span = args.spans; span < args.spans + args.num_spans; span++) {
      for (long first = 0, count; first < span->rows; first += count) {
        count = min_long(span->rows - first, item_tokens - (span->first_position + first) % item_tokens);
        items[num_items++] = {span, kv_head, first, count};
      }
    }
  }
  parallel_for(threads, num_items,
               [&](long index, int) { function(items[index], items[min_long(index + 1, num_items - 1)]); });
}

}  // namespace
}  // namespace baton
