// Attention over latent vectors, each of which is both a key and a value.
//
// The cache holds a vector once, as a plain row, but the matmuls need keys and values in two different layouts. So a
// thread copies each segment into both, and runs several tiles of queries over the copy. Under sparse attention, the
// context is simply the selected positions.
#pragma once

#include "elementwise.h"
#include "grouped_matmul.h"
#include "query_tile.h"

namespace baton {
namespace {

// This many queries share one copy of a segment. With more, the tiles would not stay in the L2 cache beside it.
constexpr long kLatentRows = 48;
constexpr long kLatentTiles = kLatentRows / kTileRows;
constexpr long kLatentPrefetchRows = 4;

// `selected` is null for a context of all positions.
template <class T>
void copy_segment(const LatentCache& cache, const LatentRows<T>& rows, const int32_t* selected, T* strips,
                  Segment<T>& segment) {
  const long key_dim = cache.latent_dim + cache.rope_dim;
  const long strip_size = kStrip * (key_dim + cache.latent_dim);
  const auto row_at = [&](long i) { return rows.row(selected ? selected[segment.start + i] : segment.start + i); };
  segment.skipped = 0;
  segment.value_offset = kStrip * key_dim;
  for (long strip = 0; strip < kSegmentStrips; strip++) segment.strips[strip] = strips + strip * strip_size;
  for (long i = 0; i < segment.length; i++) {
    const T* const ahead = row_at(min_long(i + kLatentPrefetchRows, segment.length - 1));
    for (long d = 0; d < key_dim; d += kCacheLine / sizeof(T)) prefetch_to_l2(ahead + d);
    T* const strip = strips + i / kStrip * strip_size;
    put_key(strip, i % kStrip, row_at(i), key_dim);
    put_value(strip + segment.value_offset, i % kStrip, row_at(i), cache.latent_dim);
  }
}

// Returns how many parts the heads are divided into. A small batch needs more of them to keep every thread busy.
long count_head_parts(const LatentCache& cache, long num_tokens, long num_threads) {
  const long parts_for_threads = min_long(cdiv(num_threads, max_long(num_tokens, 1)), cdiv(cache.num_heads, kTileRows));
  return max_long(cdiv(cache.num_heads, kLatentRows), parts_for_threads);
}

void attend_latent(ThreadPool& threads, const LatentCache& cache, View q_latent, View q_rope, const Batch& batch,
                   float scale, Selection selection, float* out) {
  const long latent_dim = cache.latent_dim;
  const long key_dim = latent_dim + cache.rope_dim;
  const long num_parts = count_head_parts(cache, q_latent.rows, threads.threads());
  // Tokens can share a copy only if they attend to the same positions.
  const long item_tokens = selection.positions ? 1 : kLatentRows / cdiv(cache.num_heads, num_parts);
  with_dtype_or_float8(cache.dtype, [&]<class T>(T) {
    const long segment_size = kSegment * (key_dim + latent_dim);
    QueryTile<T>* all_tiles;
    T* all_strips;
    partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
      take(all_tiles, threads.threads() * kLatentTiles);
      take(all_strips, threads.threads() * segment_size);
    });
    for_each_work_item(threads, batch, num_parts, item_tokens, [&](const WorkItem& item, const WorkItem&, int thread) {
      QueryTile<T>* const tiles = all_tiles + thread * kLatentTiles;
      const long first_head = cache.num_heads * item.kv_head / num_parts;
      const long num_heads = cache.num_heads * (item.kv_head + 1) / num_parts - first_head;
      const long num_queries = item.count * num_heads;
      const long num_tiles = cdiv(num_queries, kTileRows);
      for (long i = 0; i < num_tiles; i++) tiles[i].reset(key_dim, latent_dim, scale * kLog2E * kWidenScale<T>, {});
      for (long i = 0; i < num_queries; i++) {
        const long token = item.first + i / num_heads;
        const long head = first_head + i % num_heads;
        const long row = item.span->first_row + token;
        const long seq_len = item.span->first_position + token + 1;
        float query[kMaxHeadDim];
        __builtin_memcpy(query, row_of(q_latent, row) + head * latent_dim, latent_dim * sizeof(float));
        __builtin_memcpy(query + latent_dim, row_of(q_rope, row) + head * cache.rope_dim,
                         cache.rope_dim * sizeof(float));
        const long context_len = selection.positions ? min_long(seq_len, selection.top_k) : seq_len;
        float* const result = out + (row * cache.num_heads + head) * latent_dim;
        tiles[i * num_tiles / num_queries].add(query, context_len, nullptr, result);
      }
      const LatentRows<T> rows(cache, batch, *item.span);
      const long first_row = item.span->first_row + item.first;
      const int32_t* const selected = selection.positions ? selection.positions + first_row * selection.top_k : nullptr;
      const long context_len = tiles[num_tiles - 1].longest_seq_len();
      Segment<T> segment;
      for (segment.start = 0; segment.start < context_len; segment.start += kSegment) {
        segment.length = min_long(kSegment, context_len - segment.start);
        copy_segment(cache, rows, selected, all_strips + thread * segment_size, segment);
        for (long i = 0; i < num_tiles; i++) tiles[i].attend(segment);
      }
      for (long i = 0; i < num_tiles; i++) tiles[i].finish();
    });
  });
}

}  // namespace
}  // namespace baton
