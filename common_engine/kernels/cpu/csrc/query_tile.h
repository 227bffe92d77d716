// The arithmetic of attention, for a tile of queries that share their keys and values.
//
// The context is divided into segments at fixed absolute positions. Each segment gets its own softmax, and the segments
// are merged in order. So a query's result does not depend on the batch or on how the prompt was chunked, and prefill
// and decode share this one routine.
#pragma once

#include "kv_prefetch.h"

namespace baton {
namespace {

// Returns the first position that the last token of a sequence of this length attends to.
long window_start(AttentionOptions options, long seq_len) {
  if (options.is_chunked) return (seq_len - 1) / options.sliding_window * options.sliding_window;
  return options.sliding_window ? max_long(seq_len - options.sliding_window, 0) : 0;
}

template <class T>
struct Segment {
  long start, length;
  long skipped;                     // No row attends to this many positions at its start.
  const T* strips[kSegmentStrips];  // Entries outside the attended range must be readable, and are masked.
  long value_offset;                // from a strip of keys to its strip of values
};

// Holds up to kTileRows queries, in order of position. It has no constructor, so that it can lie in a workspace.
template <class T>
class QueryTile {
 public:
  // `scale` multiplies the scores, and includes log2(e) because the softmax uses powers of two.
  void reset(long key_dim, long value_dim, float scale, AttentionOptions options) {
    key_dim_ = key_dim;
    value_dim_ = value_dim;
    key_width_ = round_up(key_dim, kSlab);
    value_width_ = round_up(value_dim, kSlab);
    scale_ = scale;
    options_ = options;
    rows_ = 0;
    prefetcher = {};
  }

  bool empty() const { return rows_ == 0; }
  bool full() const { return rows_ == kTileRows; }
  long shortest_seq_len() const { return states_[0].seq_len; }
  long longest_seq_len() const { return states_[rows_ - 1].seq_len; }

  // A sink is the score of one more position, whose value is zero. It may be null.
  void add(const float* query, long seq_len, const float* sink, float* out) {
    for (long d = 0; d < key_width_; d += kLanes)
      narrow(queries_ + operand_index(rows_, d), load_partial(query + d, key_dim_ - d));
    for (long d = 0; d < value_width_; d += kLanes) store(acc_[rows_] + d, Vec{});
    states_[rows_++] = {seq_len, sink ? *sink * kLog2E : -kInfinity, sink ? 1.f : 0.f, 0, 0, out, nullptr};
  }

  // Says that the sink of the query just added is the log-sum-exp of an earlier part of its context, with this output,
  // which may be null for zeros. `finish` then writes the log-sum-exp of the whole to `lse`.
  void merge_with(const float* earlier_output, float* lse) {
    for (long d = 0; d < value_dim_ && earlier_output; d += kLanes)
      store(acc_[rows_ - 1] + d, load_partial(earlier_output + d, value_dim_ - d) / kWidenScale<T>);
    states_[rows_ - 1].lse = lse;
  }

  void attend(const Segment<T>& segment) {
    skipped_ = segment.skipped;
    with_rows(rows_, [&](auto rows) { compute_scores<decltype(rows)::value>(segment); });
    for (long row = 0; row < rows_; row++) softmax_row(row, segment.start, segment.length);
    with_rows(rows_, [&](auto rows) { accumulate_values<decltype(rows)::value>(segment); });
    prefetcher.finish();
  }

  // Writes the results, and empties the tile.
  void finish() {
    for (long row = 0; row < rows_; row++) {
      const State& state = states_[row];
      for (long d = 0; d < value_dim_; d += kLanes)
        store_partial(state.out + d, load(acc_[row] + d) / state.sum * kWidenScale<T>, value_dim_ - d);
      // The logarithm is computed in double precision, so that every maths library rounds it to the same float.
      if (state.lse) *state.lse = (state.max + __builtin_log2(state.sum)) / kLog2E;
    }
    rows_ = 0;
  }

  KVPrefetcher<T> prefetcher;  // Whatever it has been given is fetched during the next call of `attend`.

 private:
  struct State {
    long seq_len;
    float max, sum;              // These cover all the segments so far.
    float old_scale, new_scale;  // These factors merge the current segment into the earlier ones.
    float *out, *lse;
  };

  // A tile with few rows has registers to spare, so it can be wider.
  static constexpr bool is_decoding(int rows) { return 4 * rows + 10 <= kRegisters; }

  // Returns how many cache lines one slab of a tile reads, which is also how many are prefetched meanwhile.
  static constexpr long lines_in(int vectors) { return cdiv(kSlab * vectors * kLanes * sizeof(T), kCacheLine); }

  template <int kRows>
  __attribute__((noinline)) void compute_scores(const Segment<T>& segment) {
    constexpr int kVecs = is_decoding(kRows) ? 4 : 2;
    const long width = key_width_;
    for (long first = skipped_ - skipped_ % (kVecs * kLanes); first < segment.length; first += kVecs * kLanes) {
      Tile<kRows, kVecs> tile;
      for (long d = 0; d < width; d += kSlab) {
        const T* keys[kVecs];
        UNROLL for (int v = 0; v < kVecs; v++) {
          const unsigned long position = first + v * kLanes;
          keys[v] = segment.strips[position / kStrip] + d * kStrip + position % kStrip * kPack<T>;
        }
        prefetcher.advance(lines_in(kVecs));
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
  __attribute__((noinline)) void accumulate_values(const Segment<T>& segment) {
    long d = 0;
    if constexpr (is_decoding(kRows))
      for (; d + 4 * kLanes <= value_width_; d += 4 * kLanes) accumulate_columns<kRows, 4>(d, segment);
    for (; d + 2 * kLanes <= value_width_; d += 2 * kLanes) accumulate_columns<kRows, 2>(d, segment);
    if constexpr (2 * kLanes > kSlab)
      if (d < value_width_) accumulate_columns<kRows, 1>(d, segment);
  }

  template <int kRows, int kVecs>
  ALWAYS_INLINE void accumulate_columns(long d, const Segment<T>& segment) {
    const long width = value_width_;
    const long length = segment.length;
    Tile<kRows, kVecs> tile;
    for (long strip = skipped_ / kStrip; strip * kStrip < length; strip++) {
      const T* values[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) values[v] =
          segment.strips[strip] + segment.value_offset + (d + v * kLanes) * kPack<T>;
      const long depth = min_long(kStrip, length - strip * kStrip);
      prefetcher.advance(lines_in(kVecs));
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

  long key_dim_, value_dim_, key_width_, value_width_;
  AttentionOptions options_;
  float scale_;
  long rows_;
  long skipped_;
  State states_[kTileRows];
  alignas(kCacheLine) Operand<T> queries_[kMaxHeadDim * kTileRows];
  alignas(kCacheLine) Operand<T> probs_[kSegment * kTileRows];
  alignas(kCacheLine) float scores_[kTileRows][kSegment];
  alignas(kCacheLine) float acc_[kTileRows][kMaxHeadDim];
};

}  // namespace
}  // namespace baton
