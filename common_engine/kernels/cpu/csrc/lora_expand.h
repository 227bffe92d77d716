// The LoRA expand step, which multiplies by B. It is added to a linear layer's accumulators before the SiLU gate.
#pragma once

#include "packing.h"

namespace baton {
namespace {

// The inputs of the expand step for one row.
struct LoRAExpandArgs {
  const float* shrunk;  // [num_projections * rank], which is A @ x; null if the row has no adapter for this layer
  const char* lora_b;
  long rank, panel_bytes;
};

// Computes both vectors of a panel, each from the part of `shrunk` that belongs to its projection.
template <class T>
ALWAYS_INLINE void expand(const LoRAExpandArgs& args, const T* lora_b, long first_part, long second_part,
                          Vec (&out)[2]) {
  const float* const shrunk[] = {args.shrunk + first_part * args.rank, args.shrunk + second_part * args.rank};
  Vec even[2] = {};
  Vec odd[2] = {};
  for (long k = 0; k < args.rank; k += 2, lora_b += 2 * kPanelWidth) {
    prefetch_to_l2(reinterpret_cast<const char*>(lora_b) + 2 * args.panel_bytes);
    UNROLL for (int half = 0; half < 2; half++) {
      const T* const half_b = lora_b + half * kLanes * kPack<T>;
      const Vec first = kPack<T> == 2 ? first_of_pairs(load<Bits>(half_b)) : widen(half_b);
      const Vec second = kPack<T> == 2 ? second_of_pairs(load<Bits>(half_b)) : widen(half_b + kPanelWidth);
      even[half] = mul_add(broadcast(shrunk[half][k]), first, even[half]);
      odd[half] = mul_add(broadcast(shrunk[half][k + 1]), second, odd[half]);
    }
  }
  UNROLL for (int half = 0; half < 2; half++) out[half] = even[half] + odd[half];
}

// `starts` has the weight's row at which each of the panel's two vectors begins.
void add_lora(Vec (*sums)[2], const LoRAExpandArgs* lora_rows, long rows, const LoRASlots& lora, long panel,
              const long (&starts)[2]) {
  const auto part_at = [&](long index) { return (index >= lora.output_starts[1]) + (index >= lora.output_starts[2]); };
  const long parts[] = {part_at(starts[0]), part_at(starts[1])};
  // A vector straddles two projections only if their sizes are not multiples of the vector width.
  const bool straddles_parts = part_at(starts[0] + kLanes - 1) > parts[0] || part_at(starts[1] + kLanes - 1) > parts[1];
  const long last_part = straddles_parts ? part_at(starts[1] + kLanes - 1) : 0;
  with_dtype(lora.dtype, [&]<class T>(T) {
    for (long row = 0; row < rows; row++) {
      const LoRAExpandArgs& args = lora_rows[row];
      if (!args.shrunk) continue;
      const T* lora_b = reinterpret_cast<const T*>(args.lora_b + panel * args.panel_bytes);
      Vec deltas[2], part_deltas[2];
      expand(args, lora_b, parts[0], parts[1], deltas);
      for (long part = parts[0] + 1; part <= last_part; part++) {
        expand(args, lora_b, part, part, part_deltas);
        UNROLL for (int half = 0; half < 2; half++) deltas[half] =
            lane_numbers() < int32_t(lora.output_starts[part] - starts[half]) ? deltas[half] : part_deltas[half];
      }
      UNROLL for (int half = 0; half < 2; half++) sums[row][half] += deltas[half];
    }
  });
}

}  // namespace
}  // namespace baton
