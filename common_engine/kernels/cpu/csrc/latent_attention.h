// Attention over latent vectors, each of which is both a key and a value.
//
// The cache holds a vector once, as a plain row, but the matmuls need keys and values in two different layouts. So a
// thread copies each segment into both, and runs several tiles of queries over the copy. Under sparse attention, the
// context is simply the selected positions, and with a sliding window it is those of the window.
#pragma once

#include "elementwise.h"
#include "query_tile.h"
#include "workspace.h"

namespace baton {
namespace {

// This many queries share one copy of a segment. With more, the tiles would not stay in the L2 cache beside it.
constexpr long kLatentRows = 48;
constexpr long kLatentTiles = kLatentRows / kTileRows;
constexpr long kLatentPrefetchRows = 4;

// The positions that a token attends to: those in `selected`, or else consecutive ones from `first` on.
struct Context {
  const int32_t* selected;
  long first, length;

  long position(long index) const { return selected ? selected[index] : first + index; }
};

Context context_of(const LatentCache& cache, const Span& span, long token, Selection selection, long sliding_window) {
  const long count = count_positions(cache, span, token);
  if (selection.positions)
    return {selection.positions + (span.first_row + token) * selection.top_k, 0, min_long(count, selection.top_k)};
  const long length = sliding_window ? min_long(count, sliding_window) : count;
  return {nullptr, count - length, length};
}

template <class T>
void copy_segment(const LatentCache& cache, const LatentRows<T>& rows, Context context, T* strips,
                  Segment<T>& segment) {
  const long key_dim = cache.latent_dim + cache.rope_dim;
  const long strip_size = kStrip * (key_dim + cache.latent_dim);
  const auto row_at = [&](long i) { return rows.row(context.position(segment.start + i)); };
  segment.skipped = 0;
  for (long strip = 0; strip < kSegmentStrips; strip++) segment.keys[strip] = strips + strip * strip_size;
  segment.set_values(kStrip * key_dim, cache.latent_dim);
  for (long i = 0; i < segment.length; i++) {
    const T* const ahead = row_at(min_long(i + kLatentPrefetchRows, segment.length - 1));
    for (long d = 0; d < key_dim; d += kCacheLine / sizeof(T)) prefetch_to_l2(ahead + d);
    T* const strip = strips + i / kStrip * strip_size;
    put_key(strip, i % kStrip, row_at(i), key_dim);
    put_value(strip + kStrip * key_dim, i % kStrip, row_at(i), cache.latent_dim);
  }
}

// Returns how many parts the heads are divided into. A small batch needs more of them to keep every thread busy.
long count_head_parts(const LatentCache& cache, long num_tokens, long num_threads) {
  const long parts_for_threads = min_long(cdiv(num_threads, max_long(num_tokens, 1)), cdiv(cache.num_heads, kTileRows));
  return max_long(cdiv(cache.num_heads, kLatentRows), parts_for_threads);
}

void attend_latent(ThreadPool& threads, const LatentCache& cache, View q_latent, View q_rope, const Batch& batch,
                   float scale, Selection selection, MergeOptions merge, float* out) {
  const long latent_dim = cache.latent_dim;
  const long key_dim = latent_dim + cache.rope_dim;
  const long num_parts = count_head_parts(cache, q_latent.rows, threads.active_threads());
  // Tokens can share a copy only if they attend to the same positions.
  const long item_tokens =
      selection.positions || merge.sliding_window ? 1 : kLatentRows / cdiv(cache.num_heads, num_parts);
  with_dtype_or_float8(cache.dtype, [&]<class T>(T) {
    const long segment_size = kSegment * (key_dim + latent_dim);
    QueryTile<Operand<T>>* all_tiles;
    T* all_strips;
    partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
      take(all_tiles, threads.threads() * kLatentTiles);
      take(all_strips, threads.threads() * segment_size);
    });
    for_each_work_item(threads, batch, num_parts, item_tokens, [&](const WorkItem& item, int thread) {
      auto* const tiles = all_tiles + thread * kLatentTiles;
      const long first_head = cache.num_heads * item.kv_head / num_parts;
      const long num_heads = cache.num_heads * (item.kv_head + 1) / num_parts - first_head;
      const long num_queries = item.count * num_heads;
      const long num_tiles = cdiv(num_queries, kTileRows);
      for (long i = 0; i < num_tiles; i++)
        tiles[i].reset(key_dim, latent_dim, scale * kLog2E * kWidenScale<T>, kWidenScale<T>, {});
      for (long i = 0; i < num_queries; i++) {
        const long token = item.first + i / num_heads;
        const long head = first_head + i % num_heads;
        const long row = item.span->first_row + token;
        float query[kMaxHeadDim];
        __builtin_memcpy(query, row_of(q_latent, row) + head * latent_dim, latent_dim * sizeof(float));
        for (long d = 0; d < cache.rope_dim; d += kLanes)
          store(query + latent_dim + d, load(row_of(q_rope, row) + head * cache.rope_dim + d));
        const long context_len = context_of(cache, *item.span, token, selection, merge.sliding_window).length;
        const long index = row * cache.num_heads + head;
        auto& tile = tiles[i * num_tiles / num_queries];
        tile.add(query, context_len, merge.lse ? row_of(merge.earlier_lse, row) + head : nullptr,
                 out + index * latent_dim);
        const float* const earlier_output = merge.earlier_output.data;
        if (merge.lse)
          tile.merge_with(earlier_output ? earlier_output + index * latent_dim : nullptr, merge.lse + index);
      }
      const LatentRows<T> rows(cache, batch, *item.span);
      const long last_token = item.first + item.count - 1;
      const Context context = context_of(cache, *item.span, last_token, selection, merge.sliding_window);
      Segment<T> segment;
      for (segment.start = 0; segment.start < context.length; segment.start += kSegment) {
        segment.length = min_long(kSegment, context.length - segment.start);
        copy_segment(cache, rows, context, all_strips + thread * segment_size, segment);
        for (long i = 0; i < num_tiles; i++) tiles[i].attend(segment);
      }
      for (long i = 0; i < num_tiles; i++) tiles[i].finish();
    });
  });
}

}  // namespace
}  // namespace baton
