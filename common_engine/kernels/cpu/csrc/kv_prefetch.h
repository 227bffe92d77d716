// Prefetches a segment's keys and values while the previous segment is being computed.
//
// Pages are too short for the hardware prefetcher to detect a stream, and reading them one by one stalls on memory half
// of the time. So this requests one cache line of each strip at a time, round-robin.
#pragma once

#include "pages.h"

namespace baton {
namespace {

template <class T>
class KVPrefetcher {
 public:
  void start_segment(const Pages<T>& pages, long start, long seq_len) {
    num_strips_ = cdiv(min_long(kSegment - start % kSegment, seq_len - start), kStrip);
    for (long strip = 0; strip < num_strips_; strip++)
      strips_[strip] = reinterpret_cast<const char*>(pages.key_strip(start + strip * kStrip));
    keys_end_ = kStrip * pages.width * sizeof(T);
    values_start_ = pages.page_size * sizeof(T);
    end_ = values_start_ + keys_end_;
    offset_ = next_ = 0;
  }

  ALWAYS_INLINE void advance(long lines) {
    long offset = offset_;
    long next = next_;
    for (; lines > 0 && offset < end_; lines--) {
      prefetch_to_l2(strips_[next] + offset);
      if (++next < num_strips_) continue;
      next = 0;
      offset = offset + kCacheLine == keys_end_ ? values_start_ : offset + kCacheLine;
    }
    offset_ = offset;
    next_ = next;
  }

  void finish() { advance(num_strips_ * end_); }

 private:
  const char* strips_[kSegmentStrips];
  long num_strips_ = 0;
  long keys_end_ = 0;
  long values_start_ = 0;
  long end_ = 0;
  long offset_ = 0;
  long next_ = 0;
};

}  // namespace
}  // namespace baton
