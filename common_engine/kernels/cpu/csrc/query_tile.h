// The arithmetic of attention, for a tile of queries that share their keys and values.
//
// The context is divided into segments at fixed absolute positions. Each segment gets its own softmax, and the segments
// are merged in order. So a query's result does not depend on the batch, on how the prompt was chunked or on which
// thread took a segment, and prefill and decode share this one routine.
#pragma once

#include "segment.h"

namespace baton {
namespace {

// Returns the first position that the last token of a sequence of this length attends to.
long window_start(AttentionOptions options, long seq_len) {
  if (options.is_chunked) return (seq_len - 1) / options.sliding_window * options.sliding_window;
  return options.sliding_window ? max_long(seq_len - options.sliding_window, 0) : 0;
}

// What one segment contributes to each query of a tile, before it is merged with the other segments.
class SegmentOutput {
 public:
  SegmentOutput(float* data, long value_width) : data_(data), value_width_(value_width) {}

  static constexpr long floats_per_row(long value_width) { return value_width + kSlab; }

  // The values, weighted by the unnormalised probabilities.
  float* values(long row) const { return data_ + row * floats_per_row(value_width_); }
  float& max_score(long row) const { return values(row)[value_width_]; }
  float& sum_of_probs(long row) const { return values(row)[value_width_ + 1]; }

 private:
  float* data_;
  long value_width_;
};

// Holds up to kTileRows queries, in order of position. It has no constructor, so that it can lie in a workspace.
// `Query` is the type that queries and probabilities are rounded to, which is `Operand` of the cache's type.
template <class Query>
class QueryTile {
 public:
  // `scale` multiplies the scores, and includes log2(e) because the softmax uses powers of two. `widen_scale` is
  // kWidenScale of the cache's type.
  void reset(long key_dim, long value_dim, float scale, float widen_scale, AttentionOptions options) {
    widen_scale_ = widen_scale;
    key_dim_ = key_dim;
    value_dim_ = value_dim;
    key_width_ = round_up(key_dim, kSlab);
    value_width_ = round_up(value_dim, kSlab);
    scale_ = scale;
    options_ = options;
    rows_ = 0;
  }

  long shortest_seq_len() const { return states_[0].seq_len; }
  long longest_context_len() const { return states_[rows_ - 1].context_len; }

  // A sink is the score of one more position, whose value is zero. It may be null.
  void add(const float* query, long seq_len, const float* sink, float* out) {
    for (long d = 0; d < key_width_; d += kLanes)
      narrow(queries_ + operand_index(rows_, d), load_partial(query + d, key_dim_ - d));
    for (long d = 0; d < value_width_; d += kLanes) store(acc(rows_) + d, Vec{});
    states_[rows_++] = {seq_len, seq_len, sink ? *sink * kLog2E : -kInfinity, sink ? 1.f : 0.f, out, nullptr, nullptr};
  }

  // Lets the query just added attend to this many positions, which are otherwise those up to its own.
  void set_context_len(long context_len) { states_[rows_ - 1].context_len = context_len; }

  // Gives the query just added its head's row of `AttentionOptions::relative_bias`.
  void set_relative_bias(const float* bias) { states_[rows_ - 1].relative_bias = bias; }

  // Says that the sink of the query just added is the log-sum-exp of an earlier part of its context, with this output,
  // which may be null for zeros. `finish` then writes the log-sum-exp of the whole to `lse`.
  void merge_with(const float* earlier_output, float* lse) {
    for (long d = 0; d < value_dim_ && earlier_output; d += kLanes)
      store(acc(rows_ - 1) + d, load_partial(earlier_output + d, value_dim_ - d) / widen_scale_);
    states_[rows_ - 1].lse = lse;
  }

  template <class T>
  void attend(const Segment<T>& segment, SegmentPrefetchers prefetchers = {}) {
    alignas(kCacheLine) float data[kTileRows * SegmentOutput::floats_per_row(kMaxHeadDim)];
    const SegmentOutput output(data, value_width_);
    compute(segment, output, prefetchers);
    merge(output);
  }

  // This leaves the tile as it is, so several threads may each compute a segment.
  template <class T>
  void compute(const Segment<T>& segment, SegmentOutput output, SegmentPrefetchers prefetchers) const {
    alignas(kCacheLine) Scores scores;
    alignas(kCacheLine) Query probs[kSegment * kTileRows];
    with_rows(rows_, [&](auto rows) { compute_scores<decltype(rows)::value>(segment, scores, prefetchers.values); });
    // Each pass takes all the rows, so that the CPU works on the next while it waits for one row's reduction.
    for (long row = 0; row < rows_; row++) mask_row(row, segment, scores[row]);
    for (long row = 0; row < rows_; row++) output.max_score(row) = max_of_row(segment, scores[row]) * scale_;
    for (long row = 0; row < rows_; row++)
      output.sum_of_probs(row) =
          exponentiate_row(segment, scores[row], output.max_score(row), probs + operand_index(row, 0));
    with_rows(rows_, [&](auto rows) {
      accumulate_values<decltype(rows)::value>(segment, probs, output, prefetchers.next_keys);
    });
    if (segment.length % kStrip) accumulate_partial_strip(segment, probs, output);
    prefetchers.next_keys.finish();
  }

  void merge(SegmentOutput output) {
    for (long row = 0; row < rows_; row++) {
      State& state = states_[row];
      const float new_max = maximum(output.max_score(row), state.max);
      const Vec factors = pow2(Vec{state.max, output.max_score(row)} - new_max);
      const float old_scale = factors[0];
      const float new_scale = factors[1];
      state.sum = state.sum * old_scale + output.sum_of_probs(row) * new_scale;
      state.max = new_max;
      float* const merged = acc(row);
      const float* const values = output.values(row);
      for (long d = 0, width = value_width_; d < width; d += kLanes)
        store(merged + d, mul_add(load(values + d), broadcast(new_scale), load(merged + d) * old_scale));
    }
  }

  // Writes the results.
  void finish() {
    for (long row = 0; row < rows_; row++) {
      const State& state = states_[row];
      for (long d = 0; d < value_dim_; d += kLanes)
        store_partial(state.out + d, load(acc(row) + d) / state.sum * widen_scale_, value_dim_ - d);
      // The logarithm is computed in double precision, so that every maths library rounds it to the same float.
      if (state.lse) *state.lse = (state.max + __builtin_log2(state.sum)) / kLog2E;
    }
  }

 private:
  using Scores = float[kTileRows][kSegment];

  struct State {
    long seq_len, context_len;
    float max, sum;  // These cover all the segments so far.
    float *out, *lse;
    const float* relative_bias;
  };

  // The softmax takes this many vectors at a time, because one alone would wait for each step of its exponential.
  static constexpr int kSoftmaxVecs = 4;
  static constexpr long kSoftmaxStep = kSoftmaxVecs * kLanes;

  // A tile with few rows has registers to spare, so it can be wider.
  static constexpr int max_vecs(int rows) { return 4 * rows + 8 <= kRegisters ? 4 : 2; }

  // Returns the `prefetch` argument of `Tile::accumulate`. A tile with many rows is bound by arithmetic, and has no
  // time to spare for it.
  template <int kRows, int kVecs, class T>
  static ALWAYS_INLINE auto paced(StripPrefetcher& prefetcher) {
    return [&](long k) INLINED {
      if constexpr (kRows < kTileRows) prefetcher.advance<kPack<T> * kVecs * kLanes * sizeof(T)>(k / kPack<T>);
    };
  }

  float* acc(long row) { return acc_ + row * value_width_; }

  template <int kRows, class T>
  __attribute__((noinline)) void compute_scores(const Segment<T>& segment, Scores& scores,
                                                StripPrefetcher& prefetcher) const {
    constexpr int kVecs = max_vecs(kRows);
    constexpr long kPositions = kVecs * kLanes;
    const long width = key_width_;
    for (long first = segment.skipped / kPositions * kPositions; first < segment.length; first += kPositions) {
      const T* keys[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) {
        const unsigned long position = first + v * kLanes;
        keys[v] = segment.keys[position / kStrip] + position % kStrip * kPack<T>;
      }
      Tile<kRows, kVecs> tile;
      for (long d = 0; d < width; d += kSlab) {
        tile.template accumulate<T>(queries_ + d * kTileRows, keys, kStrip, kSlab, paced<kRows, kVecs, T>(prefetcher));
        UNROLL for (int v = 0; v < kVecs; v++) keys[v] += kSlab * kStrip;
      }
      UNROLL for (int row = 0; row < kRows; row++) {
        UNROLL for (int v = 0; v < kVecs; v++) store(scores[row] + first + v * kLanes, tile.sums[row][v]);
      }
    }
  }

  // Computes cap * tanh(score / cap) on scores that are not scaled yet.
  void apply_soft_cap(float* scores, long first, long end) const {
    const float cap = options_.soft_cap * kLog2E / scale_;
    for (long i = first; i < end; i += kLanes) {
      const Vec decay = pow2(-maximum(load(scores + i) * (2 * kLog2E / cap), broadcast(-126.f)));
      store(scores + i, (1 - decay) / (1 + decay) * cap);
    }
  }

  // Adds each position's bias to scores that are not scaled yet.
  void add_relative_bias(const State& state, long segment_start, float* scores, long first, long end) const {
    const long max_distance = options_.max_distance;
    const float factor = kLog2E / scale_;
    for (long i = first; i < end; i++) {
      const long distance = segment_start + i - (state.seq_len - 1);
      scores[i] +=
          factor * state.relative_bias[max_distance + max_long(min_long(distance, max_distance), -max_distance)];
    }
  }

  template <class T>
  static long softmax_start(const Segment<T>& segment) {
    return segment.skipped / kSoftmaxStep * kSoftmaxStep;
  }

  template <class T>
  static long softmax_end(const Segment<T>& segment) {
    return round_up(segment.length, kSoftmaxStep);
  }

  // Applies the soft cap and the bias, and masks the positions that the row does not attend to with minus infinity.
  template <class T>
  ALWAYS_INLINE void mask_row(long row, const Segment<T>& segment, float* scores) const {
    const State& state = states_[row];
    const long end = softmax_end(segment);
    const long num_in_context = max_long(0, min_long(segment.length, state.context_len - segment.start));
    const long num_before_window = min_long(window_start(options_, state.seq_len) - segment.start, end);
    if (options_.soft_cap) apply_soft_cap(scores, segment.skipped, round_up(segment.length, kStrip));
    if (state.relative_bias) add_relative_bias(state, segment.start, scores, segment.skipped, num_in_context);
    for (long i = softmax_start(segment); i < num_before_window; i += kLanes)
      store(scores + i, lane_numbers() < int32_t(num_before_window - i) ? broadcast(-kInfinity) : load(scores + i));
    for (long i = num_in_context / kLanes * kLanes; i < end; i += kLanes)
      store(scores + i, lane_numbers() < int32_t(num_in_context - i) ? load(scores + i) : broadcast(-kInfinity));
  }

  template <class T>
  static ALWAYS_INLINE float max_of_row(const Segment<T>& segment, const float* scores) {
    Vec maxima[kSoftmaxVecs];
    UNROLL for (Vec& each : maxima) each = broadcast(-kInfinity);
    for (long i = softmax_start(segment), end = softmax_end(segment); i < end; i += kSoftmaxStep)
      UNROLL for (int v = 0; v < kSoftmaxVecs; v++) maxima[v] = maximum(load(scores + i + v * kLanes), maxima[v]);
    static_assert(kSoftmaxVecs == 4);
    return max_of(maximum(maximum(maxima[0], maxima[1]), maximum(maxima[2], maxima[3])));
  }

  // Turns a row's scores into unnormalised probabilities, which are exactly 0 at masked positions. Returns their sum.
  template <class T>
  ALWAYS_INLINE float exponentiate_row(const Segment<T>& segment, const float* scores, float max, Query* probs) const {
    const Vec scale = broadcast(scale_);
    Vec sums{};
    for (long i = softmax_start(segment), end = softmax_end(segment); i < end; i += kSoftmaxStep) {
      Vec powers[kSoftmaxVecs];
      UNROLL for (int v = 0; v < kSoftmaxVecs; v++) powers[v] =
          mul_add(load(scores + i + v * kLanes), scale, broadcast(-max));
      pow2_in_place(powers);
      UNROLL for (int v = 0; v < kSoftmaxVecs; v++) {
        narrow(probs + i * kTileRows + operand_index(0, v * kLanes), powers[v]);
        sums += powers[v];
      }
    }
    return sum_of(sums);
  }

  template <int kRows, class T>
  __attribute__((noinline)) void accumulate_values(const Segment<T>& segment, const Query* probs, SegmentOutput output,
                                                   StripPrefetcher& prefetcher) const {
    constexpr int kVecs = max_vecs(kRows);
    constexpr int kSlabVecs = kSlab / kLanes < kVecs ? kSlab / kLanes : kVecs;
    long d = 0;
    for (; d + kVecs * kLanes <= value_width_; d += kVecs * kLanes)
      accumulate_columns<kRows, kVecs>(d, segment, probs, output, prefetcher);
    if constexpr (kSlabVecs < kVecs)
      for (; d < value_width_; d += kSlab) accumulate_columns<kRows, kSlabVecs>(d, segment, probs, output, prefetcher);
  }

  template <int kRows, int kVecs, class T>
  ALWAYS_INLINE void accumulate_columns(long d, const Segment<T>& segment, const Query* probs, SegmentOutput output,
                                        StripPrefetcher& prefetcher) const {
    const long position_stride = segment.position_stride;
    const long slab_stride = segment.slab_stride;
    const long num_full_strips = segment.length / kStrip;
    Tile<kRows, kVecs> tile;
    const long offset = d / kSlab * slab_stride + d % kSlab * kPack<T>;
    for (long strip = segment.skipped / kStrip; strip < num_full_strips; strip++) {
      const T* values[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) values[v] =
          segment.values[strip] + offset + v * kLanes / kSlab * slab_stride + v * kLanes % kSlab * kPack<T>;
      tile.template accumulate<T>(probs + strip * kSlabSize, values, position_stride, kStrip,
                                  paced<kRows, kVecs, T>(prefetcher));
    }
    UNROLL for (int row = 0; row < kRows; row++) {
      UNROLL for (int v = 0; v < kVecs; v++) store(output.values(row) + d + v * kLanes, tile.sums[row][v]);
    }
  }

  // Adds the last strip's terms to the sums of P @ V. In the main loop, a depth that varies would make the compiler
  // spill the sums.
  template <class T>
  void accumulate_partial_strip(const Segment<T>& segment, const Query* probs, SegmentOutput output) const {
    constexpr int kVecs = kSlab / kLanes;
    const long strip = segment.length / kStrip;
    for (long slab = 0; slab < value_width_ / kSlab; slab++) {
      const T* values[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) values[v] =
          segment.values[strip] + slab * segment.slab_stride + v * kLanes * kPack<T>;
      for (long row = 0; row < rows_; row++) {
        float* const sums = output.values(row) + slab * kSlab;
        Tile<1, kVecs> tile;
        UNROLL for (int v = 0; v < kVecs; v++) tile.sums[0][v] = load(sums + v * kLanes);
        tile.template accumulate<T>(probs + operand_index(row, strip * kStrip), values, segment.position_stride,
                                    segment.length % kStrip, [](long) {});
        UNROLL for (int v = 0; v < kVecs; v++) store(sums + v * kLanes, tile.sums[0][v]);
      }
    }
  }

  long key_dim_, value_dim_, key_width_, value_width_;
  AttentionOptions options_;
  float scale_, widen_scale_;
  long rows_;
  State states_[kTileRows];
  alignas(kCacheLine) Query queries_[kMaxHeadDim * kTileRows];
  alignas(kCacheLine) float acc_[kTileRows * kMaxHeadDim];
};

}  // namespace
}  // namespace baton
