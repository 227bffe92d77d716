// Detects which of the compiled instruction-set variants this CPU can run.
#pragma once

#include <vector>

#include "variant.h"

namespace baton {

namespace variants {
extern const Variant avx512_bf16, avx512, avx2, portable;
}

// The fastest comes first.
inline std::vector<const Variant*> runnable_variants() {
  std::vector<const Variant*> found;
#if defined(BATON_X86)
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(BATON_EMULATE_AVX512)
  const bool avx512 = avx2;
  const bool bf16 = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool bf16 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
#endif
  if (avx512 && bf16) found.push_back(&variants::avx512_bf16);
  if (avx512) found.push_back(&variants::avx512);
  if (avx2) found.push_back(&variants::avx2);
#endif
  found.push_back(&variants::portable);
  return found;
}

}  // namespace baton
