// Paged causal attention. The query heads that share a KV head are rows of one tile, so that they read each page once.
//
// A strip that lies wholly behind the sliding window is never read, because its block may now belong to another
// sequence.
#pragma once

#include "elementwise.h"
#include "query_tile.h"

namespace baton {
namespace {

long window_start_strip(AttentionOptions options, long seq_len) {
  return window_start(options, seq_len) / kStrip * kStrip;
}

// Finds the strips of one segment. Entries outside the attended range repeat the nearest strip.
template <class T>
void locate_strips(const Pages<T>& pages, Segment<T>& segment) {
  const long first = segment.skipped / kStrip;
  for (long strip = first; strip < kSegmentStrips; strip++) {
    const bool is_attended = strip * kStrip < segment.length;
    segment.strips[strip] = is_attended ? pages.key_strip(segment.start + strip * kStrip) : segment.strips[strip - 1];
  }
  for (long strip = 0; strip < first; strip++) segment.strips[strip] = segment.strips[first];
}

// Attends for a tile's queries, and empties it. `next_pages` turns on prefetching, for a decode token, whose keys and
// values are not in the CPU's cache. It is what this thread will probably read after this tile.
template <class T>
void attend_tile(QueryTile<T>& tile, const Pages<T>& pages, AttentionOptions options, const Pages<T>* next_pages,
                 long next_seq_len) {
  const long seq_len = tile.longest_seq_len();
  const long first = window_start_strip(options, tile.shortest_seq_len());
  Segment<T> segment;
  segment.value_offset = pages.page_size;
  for (segment.start = first / kSegment * kSegment; segment.start < seq_len; segment.start += kSegment) {
    segment.length = min_long(kSegment, seq_len - segment.start);
    segment.skipped = max_long(first - segment.start, 0);
    locate_strips(pages, segment);
    const long end = segment.start + segment.length;
    if (next_pages && end < seq_len)
      tile.prefetcher.start_segment(pages, end, seq_len);
    else if (next_pages)
      tile.prefetcher.start_segment(*next_pages, window_start_strip(options, next_seq_len), next_seq_len);
    tile.attend(segment);
  }
  tile.finish();
}

void attend(ThreadPool& threads, const KVCache& kv_cache, View qkv, const Batch& batch, AttentionOptions options,
            float* out) {
  const long head_dim = kv_cache.head_dim;
  const long queries_per_kv = kv_cache.num_heads / kv_cache.num_kv_heads;
  with_dtype_or_float8(kv_cache.dtype, [&]<class T>(T) {
    const auto attend_item = [&](const WorkItem& item, const WorkItem& next, int) {
      const Pages<T> pages(kv_cache, batch, *item.span, item.kv_head);
      const Pages<T> next_pages(kv_cache, batch, *next.span, next.kv_head);
      bool should_prefetch = item.span->rows == 1;
      QueryTile<T> tile;
      tile.reset(head_dim, head_dim, kLog2E * kWidenScale<T> / __builtin_sqrtf(head_dim), options);
      const auto flush = [&] {
        const long next_seq_len = next.span->first_position + next.first + 1;
        attend_tile(tile, pages, options, should_prefetch ? &next_pages : nullptr, next_seq_len);
        should_prefetch = false;  // Another tile of the same token finds its pages in the CPU's cache.
      };
      for (long token = item.first; token < item.first + item.count; token++) {
        const long row = item.span->first_row + token;
        const long seq_len = item.span->first_position + token + 1;
        for (long head = item.kv_head * queries_per_kv; head < (item.kv_head + 1) * queries_per_kv; head++) {
          const float* const sink = options.sinks ? options.sinks + head : nullptr;
          tile.add(row_of(qkv, row) + head * head_dim, seq_len, sink,
                   out + (row * kv_cache.num_heads + head) * head_dim);
          if (tile.full()) flush();
        }
      }
      if (!tile.empty()) flush();
    };
    // kTileRows tokens fill whole tiles, however many query heads share a KV head.
    for_each_work_item(threads, batch, kv_cache.num_kv_heads, kTileRows, attend_item);
  });
}

}  // namespace
}  // namespace baton
