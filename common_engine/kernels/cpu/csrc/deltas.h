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

// For both vectors of a panel, each on its own part of `low`.
template <class T>
ALWAYS_INLINE void expand(const Delta& delta, const T* up, long first_part, long second_part, Vec (&out)[2]) {
  const float* const low[] = {delta.low + first_part * delta.rank, delta.low + second_part * delta.rank};
  Vec even[2] = {}, odd[2] = {};
  for (long k = 0; k < delta.rank; k += 2, up += 2 * kPanelWidth) {
    prefetch_to_l2(reinterpret_cast<const char*>(up) + 2 * delta.panel_bytes);
    UNROLL for (int half = 0; half < 2; half++) {
      const T* const own = up + half * kLanes * kPack<T>;
      const Vec first = kPack<T> == 2 ? first_of_pairs(load<Bits>(own)) : widen(own);
      const Vec second = kPack<T> == 2 ? second_of_pairs(load<Bits>(own)) : widen(own + kPanelWidth);
      even[half] = mul_add(splat(low[half][k]), first, even[half]);
      odd[half] = mul_add(splat(low[half][k + 1]), second, odd[half]);
    }
  }
  UNROLL for (int half = 0; half < 2; half++) out[half] = even[half] + odd[half];
}

// `starts` has the weight's row at which each of the panel's two vectors begins.
void add_deltas(Vec (*sums)[2], const Delta* deltas, long rows, const Bank& bank, long panel, const long (&starts)[2]) {
  const auto part_at = [&](long index) { return (index >= bank.part_starts[1]) + (index >= bank.part_starts[2]); };
  const long parts[] = {part_at(starts[0]), part_at(starts[1])};
  // Only in a model of odd sizes does a vector span two parts.
  const bool is_split = part_at(starts[0] + kLanes - 1) > parts[0] || part_at(starts[1] + kLanes - 1) > parts[1];
  const long last_part = is_split ? part_at(starts[1] + kLanes - 1) : 0;
  with_dtype(bank.dtype, [&]<class T>(T) {
    for (long row = 0; row < rows; row++) {
      const Delta& delta = deltas[row];
      if (!delta.low) continue;
      const T* up = reinterpret_cast<const T*>(delta.up + panel * delta.panel_bytes);
      Vec changes[2], later[2];
      expand(delta, up, parts[0], parts[1], changes);
      for (long part = parts[0] + 1; part <= last_part; part++) {
        expand(delta, up, part, part, later);
        UNROLL for (int half = 0; half < 2; half++) changes[half] =
            lane_numbers() < int32_t(bank.part_starts[part] - starts[half]) ? changes[half] : later[half];
      }
      UNROLL for (int half = 0; half < 2; half++) sums[row][half] += changes[half];
    }
  });
}

}  // namespace
}  // namespace baton
