// A segment of attention's context, with the prefetching and widening of its keys and values.
#pragma once

#include "pages.h"

namespace baton {
namespace {

template <class T>
struct Segment {
  long start, length;
  long skipped;  // No row attends to this many positions at its start. It is whole strips.
  // These are its strips. Entries outside the attended range must be readable, and are masked.
  const T *keys[kSegmentStrips], *values[kSegmentStrips];
  // In a strip of values, these lead to the next position, and to the next kSlab columns.
  long position_stride, slab_stride;

  // Says that the values lie as in a page, each strip at this offset from its keys.
  void set_values(long offset, long width) {
    for (long strip = 0; strip < kSegmentStrips; strip++) values[strip] = keys[strip] + offset;
    position_stride = width;
    slab_stride = kSlab * kPack<T>;
  }
};

// A decode token's keys and values come from memory, so a segment's values are prefetched while its keys are read, and
// the next segment's keys while its values are. Strips are too short for the hardware prefetcher, and one at a time
// cannot keep memory busy. So this goes through several side by side.
class StripPrefetcher {
 public:
  static constexpr int kStreams = 4;

  // This one fetches nothing.
  StripPrefetcher() = default;

  // The entries after the first `count` should repeat an earlier one.
  template <class T>
  StripPrefetcher(const T* const (&strips)[kSegmentStrips], long count, long width)
      : next_(reinterpret_cast<const char* const*>(strips)),
        end_(next_ + round_up(count, kStreams)),
        strip_bytes_(kStrip * width * sizeof(T)) {}

  // Keeps pace with a loop that reads kBytes in each step. Longer bursts of prefetches are slower.
  template <long kBytes>
  ALWAYS_INLINE void advance(long step) {
    constexpr long kBurstBytes = kStreams * kCacheLine;
    if (step % cdiv(kBurstBytes, kBytes) == 0) fetch_next_lines();
  }

  void finish() {
    while (next_ != end_) fetch_next_lines();
  }

 private:
  ALWAYS_INLINE void fetch_next_lines() {
    if (next_ == end_) return;
    UNROLL for (int i = 0; i < kStreams; i++) prefetch_to_l2(next_[i] + offset_);
    offset_ += kCacheLine;
    if (offset_ < strip_bytes_) return;
    offset_ = 0;
    next_ += kStreams;
  }

  const char* const* next_ = nullptr;
  const char* const* end_ = nullptr;
  long offset_ = 0, strip_bytes_ = 0;
};

struct SegmentPrefetchers {
  StripPrefetcher values, next_keys;
};

// Converts `depth` terms of kSlab columns of a matmul's right operand to floats, as [depth][kSlab].
template <class T>
ALWAYS_INLINE void widen_columns(const T* from, long stride, long depth, float* to) {
  for (long k = 0; k < depth; k += kPack<T>) {
    UNROLL for (long column = 0; column < kSlab; column += kLanes) {
      const T* const values = from + k * stride + column * kPack<T>;
      if constexpr (kPack<T> == 1) {
        store(to + k * kSlab + column, widen(values));
      } else {
        store(to + k * kSlab + column, first_of_pairs(load<Bits>(values)));
        store(to + (k + 1) * kSlab + column, second_of_pairs(load<Bits>(values)));
      }
    }
  }
}

// A prompt's many tiles share one copy of a segment, which their inner loops read in order and need not convert. The
// copy takes 2 * kSegment * width floats.
template <class T>
Segment<float> widen_segment(const Segment<T>& stored, long width, float* copy) {
  Segment<float> segment{stored.start, stored.length, stored.skipped, {}, {}, kSlab, kSegment * kSlab};
  for (long strip = 0; strip < kSegmentStrips; strip++) {
    float* const keys = copy + strip * kStrip * width;
    float* const values = copy + kSegment * width + strip * kStrip * kSlab;
    segment.keys[strip] = keys;
    segment.values[strip] = values;
    if (strip * kStrip < stored.skipped || strip * kStrip >= stored.length) continue;
    widen_columns(stored.keys[strip], kStrip, width, keys);
    for (long slab = 0; slab < width / kSlab; slab++)
      widen_columns(stored.values[strip] + slab * stored.slab_stride, width, kStrip,
                    values + slab * segment.slab_stride);
  }
  return segment;
}

}  // namespace
}  // namespace baton
