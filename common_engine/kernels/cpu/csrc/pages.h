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
// This is the size of latent attention's keys. Other heads have at most 512 values.
constexpr int kMaxHeadDim = 576;

template <class T>
void put_key(T* strip, long slot, const T* key, long width) {
  T* const first = strip + slot * kPack<T>;
  for (long d = 0; d < width; d += kPack<T>) __builtin_memcpy(first + d * kStrip, key + d, sizeof(T) * kPack<T>);
}

template <class T>
void put_value(T* strip, long slot, const T* value, long width) {
  T* const row = strip + slot / kPack<T> * kPack<T> * width;
  if constexpr (kPack<T> == 1) {
    __builtin_memcpy(row, value, width * sizeof(T));
  } else {
    // Values are read in pairs, so the first of a pair clears the second: 0 times a stale NaN is NaN.
    for (long d = 0; d < width; d += kLanes) {
      const Bits bits = __builtin_convertvector(load<Halves>(value + d), Bits);
      store(row + 2 * d, slot % 2 ? (load<Bits>(row + 2 * d) & 0xffff) | bits << 16 : bits);
    }
  }
}

// The rows of one layer of one sequence in the cache of latent attention.
template <class T>
struct LatentRows {
  const uint32_t positions_per_block;
  const long width, block_stride;
  T* const base;
  const int32_t* const block_table;

  LatentRows(const LatentCache& cache, const Batch& batch, const Span& span)
      : positions_per_block(cache.positions_per_block),
        width(cache.latent_dim + cache.rope_dim + cache.index_dim),
        block_stride(cache.block_stride),
        base(static_cast<T*>(cache.data) + batch.layer * positions_per_block * width),
        block_table(batch.block_tables + span.table_offset) {}

  T* row(uint32_t position) const {
    return base + block_table[position / positions_per_block] * block_stride + position % positions_per_block * width;
  }
};

// Returns how many of a latent cache's positions there are up to this token of a span.
long count_positions(const LatentCache& cache, const Span& span, long token) {
  return (span.first_position + token + 1) / cache.compress_ratio;
}

// The pages of one KV head of one layer of one sequence.
template <class T>
struct Pages {
  const long width, block_size, page_size, block_stride;
  T* const base;
  const int32_t* const block_table;

  Pages(const KVCache& kv_cache, const Batch& batch, const Span& span, long kv_head)
      : width(round_up(kv_cache.head_dim, kSlab)),
        block_size(kv_cache.block_size),
        page_size(block_size * width),
        block_stride(kv_cache.num_kv_heads / kv_cache.heads_per_slice * kv_cache.slice_stride),
        base(static_cast<T*>(kv_cache.data) + kv_head / kv_cache.heads_per_slice * kv_cache.slice_stride +
             (batch.layer * kv_cache.heads_per_slice + kv_head % kv_cache.heads_per_slice) * 2 * page_size),
        block_table(batch.block_tables + span.table_offset) {}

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

struct WorkItems {
  const WorkItem* items;
  long count;
};

// Splits the spans at multiples of `item_tokens` positions. The items are in the order of their rows, as a matmul's
// tasks are, so that a thread mostly finds its rows in its own core's cache. They lie in the inner workspace.
WorkItems list_work_items(ThreadPool& threads, const Batch& batch, long num_kv_heads, long item_tokens) {
  long max_items = 0;
  for (long i = 0; i < batch.num_spans; i++) max_items += num_kv_heads * (batch.spans[i].rows / item_tokens + 2);
  WorkItem* const items = reinterpret_cast<WorkItem*>(threads.workspace(max_items * sizeof(WorkItem)));
  long num_items = 0;
  for (const Span* span = batch.spans; span < batch.spans + batch.num_spans; span++) {
    for (long first = 0, count; first < span->rows; first += count) {
      count = min_long(span->rows - first, item_tokens - (span->first_position + first) % item_tokens);
      for (long kv_head = 0; kv_head < num_kv_heads; kv_head++) items[num_items++] = {span, kv_head, first, count};
    }
  }
  return {items, num_items};
}

// Calls function(item, thread) for each of those items in parallel.
template <class Function>
void for_each_work_item(ThreadPool& threads, const Batch& batch, long num_kv_heads, long item_tokens,
                        const Function& function) {
  const WorkItems work = list_work_items(threads, batch, num_kv_heads, item_tokens);
  parallel_for(threads, work.count, [&](long index, int thread) { function(work.items[index], thread); });
}

}  // namespace
}  // namespace baton
