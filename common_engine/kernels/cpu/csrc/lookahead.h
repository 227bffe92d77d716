// Brings a segment's keys and values into the cache while the one before it is being computed.
//
// Pages are too short for the hardware to see a stream in them, and reading them one by one waits
// on memory for half of the time. So it asks for one line of each in turn.
#pragma once

#include "pages.h"

namespace baton {
namespace {

template <class T>
class Lookahead {
 public:
  void aim(const Pages<T>& pages, long start, long context) {
    count_ = ceil_div(lesser(kSegment - start % kSegment, context - start), kStrip);
    for (long strip = 0; strip < count_; strip++)
      strips_[strip] = reinterpret_cast<const char*>(pages.key_strip(start + strip * kStrip));
    keys_end_ = kStrip * pages.width * sizeof(T);
    values_start_ = pages.page_size * sizeof(T);
    end_ = values_start_ + keys_end_;
    offset_ = next_ = 0;
  }

  ALWAYS_INLINE void advance(long lines) {
    long offset = offset_, next = next_;
    for (; lines > 0 && offset < end_; lines--) {
      prefetch_to_l2(strips_[next] + offset);
      if (++next < count_) continue;
      next = 0;
      offset = offset + kCacheLine == keys_end_ ? values_start_ : offset + kCacheLine;
    }
    offset_ = offset;
    next_ = next;
  }

  void finish() { advance(count_ * end_); }

 private:
  const char* strips_[kSegmentStrips];
  long count_ = 0, keys_end_ = 0, values_start_ = 0, end_ = 0, offset_ = 0, next_ = 0;
};

}  // namespace
}  // namespace baton
