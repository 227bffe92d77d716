// The second half of an adapter's product, which is added to a layer's sums before its gate.
#pragma once

#include "packing.h"

namespace baton {
namespace {

// Of one row.
struct Delta {
  const float* low;  // [parts * rank], from `down`; null if the row has no adapter here
  const char* up;
  long rank, panel_bytes;
};

template <class T>
ALWAYS_INLINE Vec expand(const T* up, const float* low, long rank) {
  Vec even{}, odd{};
  for (long k = 0; k < rank; k += 2, up += 2 * kPanelWidth) {
    even = mul_add(splat(low[k]), kPack<T> == 2 ? first_of_pairs(load<Bits>(up)) : widen(up), even);
    odd = mul_add(splat(low[k + 1]), kPack<T> == 2 ? second_of_pairs(load<Bits>(up)) : widen(up + kPanelWidth), odd);
  }
  return even + odd;
}

// `starts` has the weight's row at which each of the panel's two vectors begins.
void add_deltas(Vec (*sums)[2], const Delta* deltas, long rows, const Bank& bank, long panel, const long (&starts)[2]) {
  with_dtype(bank.dtype, [&]<class T>(T) {
    for (int half = 0; half < 2; half++) {
      // Only in a model of odd sizes does a vector span two parts.
      const auto part_at = [&](long index) { return (index >= bank.part_starts[1]) + (index >= bank.part_starts[2]); };
      const long first = part_at(starts[half]), last = part_at(starts[half] + kLanes - 1);
      for (long row = 0; row < rows; row++) {
        const Delta& delta = deltas[row];
        if (!delta.low) continue;
        const T* up = reinterpret_cast<const T*>(delta.up + panel * delta.panel_bytes) + half * kLanes * kPack<T>;
        Vec change = expand(up, delta.low + first * delta.rank, delta.rank);
        for (long part = first + 1; part <= last; part++) {
          const Vec later = expand(up, delta.low + part * delta.rank, delta.rank);
          change = lane_numbers() < int32_t(bank.part_starts[part] - starts[half]) ? change : later;
        }
        sums[row][half] += change;
      }
    }
  });
}

}  // namespace
}  // namespace baton
