// The indexer of sparse attention, which scores every earlier position for a token and keeps the best.
#pragma once

#include "elementwise.h"
#include "grouped_matmul.h"
#include "pages.h"

namespace baton {
namespace {

constexpr int kStripVectors = kStrip / kLanes;

// Adds weight * relu(query . key) of a tile of heads to the scores of one strip of positions, head by head.
template <class T, int kRows>
void add_head_scores(const Operand<T>* queries, const float* weights, const T* strip, long dim, Vec* scores) {
  Tile<kRows, kStripVectors> tile;
  for (long d = 0; d < dim; d += kSlab) {
    const T* keys[kStripVectors];
    for (int v = 0; v < kStripVectors; v++) keys[v] = strip + d * kStrip + v * kLanes * kPack<T>;
    tile.template accumulate<T>(queries + d * kTileRows, keys, kStrip, kSlab, [](long) {});
  }
  for (int row = 0; row < kRows; row++)
    for (int v = 0; v < kStripVectors; v++)
      scores[v] = mul_add(maximum(tile.sums[row][v], Vec{}), broadcast(weights[row]), scores[v]);
}

// Writes each position's score as an integer that sorts as the score does.
template <class T>
void score_positions(const LatentCache& cache, const LatentRows<T>& rows, const Operand<T>* queries,
                     const float* weights, long num_heads, long seq_len, int32_t* ranks) {
  const long dim = cache.index_dim;
  alignas(kCacheLine) T strip[kStrip * kMaxHeadDim];
  for (long start = 0; start < seq_len; start += kStrip) {
    for (long slot = 0; slot < kStrip; slot++)
      put_key(strip, slot, rows.row(min_long(start + slot, seq_len - 1)) + cache.latent_dim + cache.rope_dim, dim);
    Vec scores[kStripVectors] = {};
    for (long head = 0; head < num_heads; head += kTileRows) {
      with_rows(min_long(num_heads - head, kTileRows), [&](auto num_rows) {
        add_head_scores<T, decltype(num_rows)::value>(queries + head * dim, weights + head, strip, dim, scores);
      });
    }
    for (int v = 0; v < kStripVectors; v++) {
      const Ints bits = Ints(scores[v]);
      store(ranks + start + v * kLanes, bits ^ (bits >> 31 & 0x7fffffff));
    }
  }
}

// Writes the positions of the `top_k` highest ranks in rising order. A tie goes to the earlier position.
void take_highest(const int32_t* ranks, long count, long top_k, int32_t* positions) {
  const auto count_above = [&](int32_t threshold) {
    int32_t total = 0;
    for (long i = 0; i < count; i++) total += ranks[i] > threshold;
    return total;
  };
  // This bisection finds the lowest rank that is taken.
  long low = INT32_MIN;
  for (long high = INT32_MAX; low < high;) {
    const long middle = (low + high) >> 1;
    if (count_above(middle) < top_k)
      high = middle;
    else
      low = middle + 1;
  }
  long num_ties = top_k - count_above(low);
  for (long i = 0; i < count; i++)
    if (ranks[i] > low || (ranks[i] == low && num_ties-- > 0)) *positions++ = i;
}

void select_positions(ThreadPool& threads, const LatentCache& cache, View queries, View weights, const Batch& batch,
                      Selection selection) {
  const long dim = cache.index_dim;
  const long num_heads = weights.columns;
  const long queries_size = round_up(num_heads, kTileRows) * dim;
  long ranks_size = 0;
  for (const Span* span = batch.spans; span < batch.spans + batch.num_spans; span++)
    ranks_size = max_long(ranks_size, round_up(count_positions(cache, *span, span->rows - 1), kStrip));
  with_dtype_or_float8(cache.dtype, [&]<class T>(T) {
    Operand<T>* all_queries;
    int32_t* all_ranks;
    partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
      take(all_queries, threads.threads() * queries_size);
      take(all_ranks, threads.threads() * ranks_size);
    });
    for_each_work_item(threads, batch, 1, 1, [&](const WorkItem& item, int thread) {
      const long row = item.span->first_row + item.first;
      const long seq_len = count_positions(cache, *item.span, item.first);
      int32_t* const positions = selection.positions + row * selection.top_k;
      if (seq_len <= selection.top_k) {
        for (long i = 0; i < seq_len; i++) positions[i] = i;
        return;
      }
      Operand<T>* const tiles = all_queries + thread * queries_size;
      for (long head = 0; head < num_heads; head++) {
        Operand<T>* const tile = tiles + head / kTileRows * kTileRows * dim;
        for (long d = 0; d < dim; d += kLanes)
          narrow(tile + operand_index(head % kTileRows, d), load(row_of(queries, row) + head * dim + d));
      }
      int32_t* const ranks = all_ranks + thread * ranks_size;
      const LatentRows<T> rows(cache, batch, *item.span);
      score_positions(cache, rows, tiles, row_of(weights, row), num_heads, seq_len, ranks);
      take_highest(ranks, seq_len, selection.top_k, positions);
    });
  });
}

}  // namespace
}  // namespace baton
