// Paged causal attention.
//
// The context is divided into segments at fixed absolute positions. Each segment gets its own softmax, and the segments
// are merged in order. So a query's result does not depend on the batch or on how the prompt was chunked, and prefill
// and decode share this one routine. A strip that lies wholly behind the sliding window is never read, because its
// block may now belong to another sequence.
#pragma once

#include "kv_prefetch.h"

namespace baton {
namespace {

// Returns the first position that the last token of a sequence of this length attends to.
long window_start(AttentionOptions options, long seq_len) {
  return options.sliding_window ? max_long(seq_len - options.sliding_window, 0) : 0;
}
long window_start_strip(AttentionOptions options, long seq_len) {
  return window_start(options, seq_len) / kStrip * kStrip;
}

// Holds up to kTileRows queries of one KV head, in order of position. The query heads that share a KV head are rows of
// the same tile, so that they read each page once.
template <class T>
class QueryTile {
 public:
  QueryTile(const Pages<T>& pages, long head_dim, AttentionOptions options)
      : pages_(pages),
        head_dim_(head_dim),
        options_(options),
        scale_(kLog2E * kWidenScale<T> / __builtin_sqrtf(head_dim)) {}

  bool full() const { return rows_ == kTileRows; }

  // Turns on prefetching, for a decode token, whose keys and values are not in the CPU's cache. `next_pages` is what
  // this thread will probably read after this tile.
  void prefetch_next(const Pages<T>& next_pages, long next_seq_len) {
    next_pages_ = &next_pages;
    next_seq_len_ = next_seq_len;
  }

  void add(const float* query, long position, float* out) {
    for (long d = 0; d < pages_.width; d += kLanes) {
      narrow(queries_ + operand_index(rows_, d), load_partial(query + d, head_dim_ - d));
      store(acc_[rows_] + d, Vec{});
    }
    states_[rows_++] = {position + 1, -kInfinity, 0, 0, 0, out};
  }

  // Attends for the queries added so far, and empties the tile.
  void flush() {
    if (rows_ == 0) return;
    const long seq_len = states_[rows_ - 1].seq_len;
    const long first = window_start_strip(options_, states_[0].seq_len);
    for (long start = first / kSegment * kSegment; start < seq_len; start += kSegment) {
      const long length = min_long(kSegment, seq_len - start);
      skipped_ = max_long(first - start, 0);
      locate_strips(start, seq_len);
      if (next_pages_ && start + length < seq_len)
        prefetcher_.start_segment(pages_, start + length, seq_len);
      else if (next_pages_)
        prefetcher_.start_segment(*next_pages_, window_start_strip(options_, next_seq_len_), next_seq_len_);
      with_rows(rows_, [&](auto rows) { compute_scores<decltype(rows)::value>(length); });
      for (long row = 0; row < rows_; row++) softmax_row(row, start, length);
      with_rows(rows_, [&](auto rows) { accumulate_values<decltype(rows)::value>(length); });
      prefetcher_.finish();
    }
    next_pages_ = nullptr;  // Another tile of the same token finds its pages in the CPU's cache.
    for (long row = 0; row < rows_; row++) {
      for (long d = 0; d < head_dim_; d += kLanes)
        store_partial(states_[row].out + d, load(acc_[row] + d) / states_[row].sum * kWidenScale<T>, head_dim_ - d);
    }
    rows_ = 0;
  }

 private:
  struct State {
    long seq_len;
    float max, sum;              // These cover all the segments so far.
    float old_scale, new_scale;  // These factors merge the current segment into the earlier ones.
    float* out;
  };

  // A tile with few rows has registers to spare, so it can be wider.
  static constexpr bool is_decoding(int rows) { return 4 * rows + 10 <= kRegisters; }

  // Returns how many cache lines one slab of a tile reads, which is also how many are prefetched meanwhile.
  static constexpr long lines_in(int vectors) { return cdiv(kSlab * vectors * kLanes * sizeof(T), kCacheLine); }

  // Finds the strips of one segment. Entries outside the attended range repeat the nearest strip, and are masked later.
  void locate_strips(long start, long seq_len) {
    const long first = skipped_ / kStrip;
    for (long strip = first, position = start + skipped_; strip < kSegmentStrips; strip++, position += kStrip)
      strips_[strip] = position < seq_len ? pages_.key_strip(position) : strips_[strip - 1];
    for (long strip = 0; strip < first; strip++) strips_[strip] = strips_[first];
  }

  template <int kRows>
  __attribute__((noinline)) void compute_scores(long length) {
    constexpr int kVecs = is_decoding(kRows) ? 4 : 2;
    const long width = pages_.width;
    for (long first = skipped_ - skipped_ % (kVecs * kLanes); first < length; first += kVecs * kLanes) {
      Tile<kRows, kVecs> tile;
      for (long d = 0; d < width; d += kSlab) {
        const T* keys[kVecs];
        UNROLL for (int v = 0; v < kVecs; v++) {
          const unsigned long position = first + v * kLanes;
          keys[v] = strips_[position / kStrip] + d * kStrip + position % kStrip * kPack<T>;
        }
        prefetcher_.advance(lines_in(kVecs));
        tile.template accumulate<T>(queries_ + d * kTileRows, keys, kStrip, kSlab, [](long) {});
      }
      UNROLL for (int row = 0; row < kRows; row++) {
        UNROLL for (int v = 0; v < kVecs; v++) store(scores_[row] + first + v * kLanes, tile.sums[row][v]);
      }
    }
  }

  // Computes cap * tanh(score / cap) on scores that are not scaled yet.
  void apply_soft_cap(float* scores, long end) const {
    const float cap = options_.soft_cap * kLog2E / scale_;
    for (long i = skipped_; i < end; i += kLanes) {
      const Vec decay = pow2(-maximum(load(scores + i) * (2 * kLog2E / cap), broadcast(-126.f)));
      store(scores + i, (1 - decay) / (1 + decay) * cap);
    }
  }

  // Turns one row's scores into unnormalised probabilities, which are exactly 0 at masked positions.
  void softmax_row(long row, long start, long length) {
    State& state = states_[row];
    float* const scores = scores_[row];
    const long num_causal = max_long(0, min_long(length, state.seq_len - start));
    const long padded = round_up(length, kStrip);
    const long num_before_window = min_long(window_start(options_, state.seq_len) - start, padded);
    if (options_.soft_cap) apply_soft_cap(scores, padded);
    for (long i = skipped_; i < num_before_window; i += kLanes)
      store(scores + i, lane_numbers() < int32_t(num_before_window - i) ? broadcast(-kInfinity) : load(scores + i));
    for (long i = num_causal / kLanes * kLanes; i < padded; i += kLanes)
      store(scores + i, lane_numbers() < int32_t(num_causal - i) ? load(scores + i) : broadcast(-kInfinity));

    Vec maxima = broadcast(-kInfinity);
    Vec sums{};
    for (long i = skipped_; i < padded; i += kLanes) maxima = maximum(load(scores + i), maxima);
    const float max = max_of(maxima) * scale_;
    for (unsigned long i = skipped_; i < padded; i += kLanes) {
      const Vec probs = pow2(mul_add(load(scores + i), broadcast(scale_), broadcast(-max)));
      narrow(probs_ + operand_index(row, i), probs);
      sums += probs;
    }

    const float new_max = maximum(max, state.max);
    const Vec factors = pow2(Vec{state.max, max} - new_max);
    state.old_scale = factors[0];
    state.new_scale = factors[1];
    state.sum = state.sum * state.old_scale + sum_of(sums) * state.new_scale;
    state.max = new_max;
  }

  template <int kRows>
  __attribute__((noinline)) void accumulate_values(long length) {
    long d = 0;
    if constexpr (is_decoding(kRows))
      for (; d + 4 * kLanes <= pages_.width; d += 4 * kLanes) accumulate_columns<kRows, 4>(d, length);
    for (; d + 2 * kLanes <= pages_.width; d += 2 * kLanes) accumulate_columns<kRows, 2>(d, length);
    if constexpr (2 * kLanes > kSlab)
      if (d < pages_.width) accumulate_columns<kRows, 1>(d, length);
  }

  template <int kRows, int kVecs>
  ALWAYS_INLINE void accumulate_columns(long d, long length) {
    const long width = pages_.width;
    Tile<kRows, kVecs> tile;
    for (long strip = skipped_ / kStrip; strip * kStrip < length; strip++) {
      const T* values[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) values[v] =
          strips_[strip] + pages_.page_size + (d + v * kLanes) * kPack<T>;
      const long depth = min_long(kStrip, length - strip * kStrip);
      prefetcher_.advance(lines_in(kVecs));
      tile.template accumulate<T>(probs_ + strip * kSlabSize, values, width, depth, [](long) {});
    }
    UNROLL for (int row = 0; row < kRows; row++) {
      const Vec old_scale = broadcast(states_[row].old_scale);
      const Vec new_scale = broadcast(states_[row].new_scale);
      UNROLL for (int v = 0; v < kVecs; v++) {
        float* const acc = acc_[row] + d + v * kLanes;
        store(acc, mul_add(tile.sums[row][v], new_scale, load(acc) * old_scale));
      }
    }
  }

  const Pages<T> pages_;
  const long head_dim_;
  const AttentionOptions options_;
  const float scale_;  // This includes log2(e), because the softmax uses powers of two.
  KVPrefetcher<T> prefetcher_;
  const Pages<T>* next_pages_ = nullptr;
  long next_seq_len_ = 0;
  long rows_ = 0;
  long skipped_ = 0;  // No row attends to this many positions at the start of the segment.
  State states_[kTileRows];
  const T* strips_[kSegmentStrips];
  alignas(kCacheLine) Operand<T> queries_[kMaxHeadDim * kTileRows];
  alignas(kCacheLine) Operand<T> probs_[kSegment * kTileRows];
  alignas(kCacheLine) float scores_[kTileRows][kSegment];
  alignas(kCacheLine) float acc_[kTileRows][kMaxHeadDim];
};

void attend(ThreadPool& threads, const KVCache& kv_cache, const AttentionArgs& args, AttentionOptions options,
            float* out) {
  const long head_dim = kv_cache.head_dim;
  const long queries_per_kv = kv_cache.num_heads / kv_cache.num_kv_heads;
  with_dtype_or_float8(kv_cache.dtype, [&]<class T>(T) {
    // kTileRows tokens fill whole tiles, however many query heads share a KV head.
    for_each_work_item(threads, kv_cache, args, kTileRows, [&](const WorkItem& item, const WorkItem& next) {
      QueryTile<T> tile(Pages<T>(kv_cache, args, *item.span, item.kv_head), head_dim, options);
      const Pages<T> next_pages(kv_cache, args, *next.span, next.kv_head);
      if (item.span->rows == 1) tile.prefetch_next(next_pages, next.span->first_position + next.first + 1);
      for (long token = item.first; token < item.first + item.count; token++) {
        const long row = item.span->first_row + token;
        const long position = item.span->first_position + token;
        for (long head = item.kv_head * queries_per_kv; head < (item.kv_head + 1) * queries_per_kv; head++) {
          tile.add(args.qkv + row * qkv_width(kv_cache) + head * head_dim, position,
                   out + (row * kv_cache.num_heads + head) * head_dim);
          if (tile.full()) tile.flush();
        }
      }
      tile.flush();
    });
  });
}

}  // namespace
}  // namespace baton
