// Causal attention, read straight from the pages.
//
// The context is cut into segments at fixed absolute positions. Each gets a softmax from fresh
// state, and they merge in order. A query's result thus depends on nothing but its own position,
// and prefill and decode share this one routine. No strip that lies wholly behind a window is read,
// as its block may have gone to another sequence.
#pragma once

#include "lookahead.h"

namespace baton {
namespace {

// The first position that a query sees, if `context` ends with its own.
long first_seen(Sight sight, long context) { return sight.window ? greater(context - sight.window, 0) : 0; }
long first_strip_seen(Sight sight, long context) { return first_seen(sight, context) / kStrip * kStrip; }

// Up to kTileRows queries on one KV head, in order of position. The heads of a group share a tile,
// so they read each page once.
template <class T>
class QueryTile {
 public:
  QueryTile(const Pages<T>& pages, long head_size, Sight sight)
      : pages_(pages),
        head_size_(head_size),
        sight_(sight),
        scale_(kLog2E * kWidenedUnit<T> / __builtin_sqrtf(head_size)) {}

  bool full() const { return rows_ == kTileRows; }

  // A lone token finds nothing in the cache. `after` is what its thread is likely to read next.
  void look_ahead(const Pages<T>& after, long after_context) {
    after_ = &after;
    after_context_ = after_context;
  }

  void add(const float* query, long position, float* out) {
    for (long d = 0; d < pages_.width; d += kLanes) {
      narrow(queries_ + operand_index(rows_, d), load_some(query + d, head_size_ - d));
      store(totals_[rows_] + d, Vec{});
    }
    states_[rows_++] = {position + 1, -kInfinity, 0, 0, 0, out};
  }

  // Attends for the queries added so far, and empties the tile.
  void flush() {
    if (rows_ == 0) return;
    const long context = states_[rows_ - 1].context, first = first_strip_seen(sight_, states_[0].context);
    for (long start = first / kSegment * kSegment; start < context; start += kSegment) {
      const long length = lesser(kSegment, context - start);
      skipped_ = greater(first - start, 0);
      locate_strips(start, context);
      if (after_ && start + length < context)
        ahead_.aim(pages_, start + length, context);
      else if (after_)
        ahead_.aim(*after_, first_strip_seen(sight_, after_context_), after_context_);
      with_rows(rows_, [&](auto rows) { score<decltype(rows)::value>(length); });
      for (long row = 0; row < rows_; row++) weigh(row, start, length);
      with_rows(rows_, [&](auto rows) { gather<decltype(rows)::value>(length); });
      ahead_.finish();
    }
    after_ = nullptr;  // a further tile of the same token finds its pages in the cache
    for (long row = 0; row < rows_; row++) {
      for (long d = 0; d < head_size_; d += kLanes)
        store_some(states_[row].out + d, load(totals_[row] + d) / states_[row].sum * kWidenedUnit<T>, head_size_ - d);
    }
    rows_ = 0;
  }

 private:
  struct State {
    long context;
    float max, sum;            // of all the segments so far
    float keep_old, take_new;  // the factors that merge the current segment
    float* out;
  };

  // A few rows leave registers for a wider tile.
  static constexpr bool is_decoding(int rows) { return 4 * rows + 10 <= kRegisters; }

  // The cache lines that one slab of a tile reads. As many are asked for ahead.
  static constexpr long lines_in(int vectors) { return ceil_div(kSlab * vectors * kLanes * sizeof(T), kCacheLine); }

  // Beyond either end the nearest strip repeats, to be masked.
  void locate_strips(long start, long context) {
    const long first = skipped_ / kStrip;
    for (long strip = first, position = start + skipped_; strip < kSegmentStrips; strip++, position += kStrip)
      strips_[strip] = position < context ? pages_.key_strip(position) : strips_[strip - 1];
    for (long strip = 0; strip < first; strip++) strips_[strip] = strips_[first];
  }

  template <int kRows>
  __attribute__((noinline)) void score(long length) {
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
        ahead_.advance(lines_in(kVecs));
        tile.template accumulate<T>(queries_ + d * kTileRows, keys, kStrip, kSlab, [](long) {});
      }
      UNROLL for (int row = 0; row < kRows; row++) {
        UNROLL for (int v = 0; v < kVecs; v++) store(scores_[row] + first + v * kLanes, tile.sums[row][v]);
      }
    }
  }

  // cap * tanh(score / cap), in the scores' own unit.
  void soften(float* scores, long end) const {
    const float cap = sight_.softcap * kLog2E / scale_;
    for (long i = skipped_; i < end; i += kLanes) {
      const Vec falling = pow2(-maximum(load(scores + i) * (2 * kLog2E / cap), splat(-126.f)));
      store(scores + i, (1 - falling) / (1 + falling) * cap);
    }
  }

  // Turns one row's scores into weights, which are exactly 0 for the positions that it does not see.
  void weigh(long row, long start, long length) {
    State& state = states_[row];
    float* const scores = scores_[row];
    const long visible = greater(0, lesser(length, state.context - start)), padded = round_up(length, kStrip);
    const long behind = lesser(first_seen(sight_, state.context) - start, padded);
    if (sight_.softcap) soften(scores, padded);
    for (long i = skipped_; i < behind; i += kLanes)
      store(scores + i, lane_numbers() < int32_t(behind - i) ? splat(-kInfinity) : load(scores + i));
    for (long i = visible / kLanes * kLanes; i < padded; i += kLanes)
      store(scores + i, lane_numbers() < int32_t(visible - i) ? load(scores + i) : splat(-kInfinity));

    Vec maxima = splat(-kInfinity), sums{};
    for (long i = skipped_; i < padded; i += kLanes) maxima = maximum(load(scores + i), maxima);
    const float max = max_of(maxima) * scale_;
    for (unsigned long i = skipped_; i < padded; i += kLanes) {
      const Vec weights = pow2(mul_add(load(scores + i), splat(scale_), splat(-max)));
      narrow(weights_ + operand_index(row, i), weights);
      sums += weights;
    }

    const float joint_max = maximum(max, state.max);
    const Vec factors = pow2(Vec{state.max, max} - joint_max);
    state.keep_old = factors[0];
    state.take_new = factors[1];
    state.sum = state.sum * state.keep_old + sum_of(sums) * state.take_new;
    state.max = joint_max;
  }

  template <int kRows>
  __attribute__((noinline)) void gather(long length) {
    long d = 0;
    if constexpr (is_decoding(kRows))
      for (; d + 4 * kLanes <= pages_.width; d += 4 * kLanes) gather_columns<kRows, 4>(d, length);
    for (; d + 2 * kLanes <= pages_.width; d += 2 * kLanes) gather_columns<kRows, 2>(d, length);
    if constexpr (2 * kLanes > kSlab)
      if (d < pages_.width) gather_columns<kRows, 1>(d, length);
  }

  template <int kRows, int kVecs>
  ALWAYS_INLINE void gather_columns(long d, long length) {
    const long width = pages_.width;
    Tile<kRows, kVecs> tile;
    for (long strip = skipped_ / kStrip; strip * kStrip < length; strip++) {
      const T* values[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) values[v] =
          strips_[strip] + pages_.page_size + (d + v * kLanes) * kPack<T>;
      const long depth = lesser(kStrip, length - strip * kStrip);
      ahead_.advance(lines_in(kVecs));
      tile.template accumulate<T>(weights_ + strip * kSlabSize, values, width, depth, [](long) {});
    }
    UNROLL for (int row = 0; row < kRows; row++) {
      const Vec keep_old = splat(states_[row].keep_old), take_new = splat(states_[row].take_new);
      UNROLL for (int v = 0; v < kVecs; v++) {
        float* const total = totals_[row] + d + v * kLanes;
        store(total, mul_add(tile.sums[row][v], take_new, load(total) * keep_old));
      }
    }
  }

  const Pages<T> pages_;
  const long head_size_;
  const Sight sight_;
  const float scale_;  // includes log2(e), since weights are powers of two
  Lookahead<T> ahead_;
  const Pages<T>* after_ = nullptr;
  long after_context_ = 0;
  long rows_ = 0;
  long skipped_ = 0;  // positions at the start of this segment that no row sees
  State states_[kTileRows];
  const T* strips_[kSegmentStrips];
  alignas(kCacheLine) Operand<T> queries_[kMaxHeadSize * kTileRows];
  alignas(kCacheLine) Operand<T> weights_[kSegment * kTileRows];
  alignas(kCacheLine) float scores_[kTileRows][kSegment];
  alignas(kCacheLine) float totals_[kTileRows][kMaxHeadSize];
};

void attend(ThreadPool& threads, const Pool& pool, const AttentionArgs& args, Sight sight, float* out) {
  const long size = pool.head_size, group = pool.heads / pool.kv_heads;
  with_dtype_or_float8(pool.dtype, [&]<class T>(T) {
    // kTileRows tokens fill whole tiles, whatever the group's size.
    for_each_piece(threads, pool, args, kTileRows, [&](const Piece& piece, const Piece& next) {
      QueryTile<T> tile(Pages<T>(pool, args, *piece.run, piece.kv_head), size, sight);
      const Pages<T> after(pool, args, *next.run, next.kv_head);
      if (piece.run->rows == 1) tile.look_ahead(after, next.run->first_position + next.first + 1);
      for (long token = piece.first; token < piece.first + piece.count; token++) {
        const long row = piece.run->first_row + token, position = piece.run->first_position + token;
        for (long head = piece.kv_head * group; head < (piece.kv_head + 1) * group; head++) {
          tile.add(args.qkv + row * qkv_width(pool) + head * size, position, out + (row * pool.heads + head) * size);
          if (tile.full()) tile.flush();
        }
      }
      tile.flush();
    });
  });
}

}  // namespace
}  // namespace baton
