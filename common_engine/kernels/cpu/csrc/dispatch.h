// Detects which of the compiled instruction-set variants this CPU can run.
#pragma once

#include <vector>

#if defined(BATON_X86)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "variant.h"

namespace baton {

namespace variants {
extern const Variant amx, avx512_bf16, avx512_vnni, avx512, avx2_vnni, avx2, neon_bf16, neon_dotprod, portable;
}

#if defined(BATON_X86)

struct CpuFeatures {
  bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx;
};

// Linux lets a process use the tile registers only once it has asked.
inline bool request_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

inline CpuFeatures detect_features() {
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(BATON_EMULATE_X86)
  return {false, avx2, avx2, avx2, avx2, avx2};  // The real build tests plain AVX2.
#else
  // Older compilers cannot ask for AVX-VNNI or AMX, so those are read from CPUID.
  struct {
    unsigned eax, ebx, ecx, edx;
  } leaves[2] = {};
  for (int i = 0; i < 2; i++) __get_cpuid_count(7, i, &leaves[i].eax, &leaves[i].ebx, &leaves[i].ecx, &leaves[i].edx);
  constexpr unsigned kAvxVnni = 1 << 4, kAmxBFloat16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool avx512_bf16 = avx512_vnni && __builtin_cpu_supports("avx512bf16");
  const bool amx = avx512_bf16 && (leaves[0].edx & kAmxBFloat16TileAndInt8) == kAmxBFloat16TileAndInt8 && request_amx();
  return {avx2, avx2 && leaves[1].eax & kAvxVnni, avx512, avx512_vnni, avx512_bf16, amx};
#endif
}

#elif defined(BATON_ARM)

struct CpuFeatures {
  bool dotprod, bf16_and_i8mm;
};

inline CpuFeatures detect_features() {
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_BF16") && has("hw.optional.arm.FEAT_I8MM")};
#else
  constexpr unsigned long kDotProduct = 1 << 20, kI8mmAndBFloat16 = 1 << 13 | 1 << 14;
  return {(getauxval(AT_HWCAP) & kDotProduct) != 0, (getauxval(AT_HWCAP2) & kI8mmAndBFloat16) == kI8mmAndBFloat16};
#endif
}

#endif

// The fastest comes first.
inline std::vector<const Variant*> runnable_variants() {
  std::vector<const Variant*> found;
#if defined(BATON_X86)
  const CpuFeatures cpu = detect_features();
  if (cpu.amx) found.push_back(&variants::amx);
  if (cpu.avx512_bf16) found.push_back(&variants::avx512_bf16);
  if (cpu.avx512_vnni) found.push_back(&variants::avx512_vnni);
  if (cpu.avx512) found.push_back(&variants::avx512);
  if (cpu.avx_vnni) found.push_back(&variants::avx2_vnni);
  if (cpu.avx2) found.push_back(&variants::avx2);
#elif defined(BATON_ARM)
  const CpuFeatures cpu = detect_features();
  if (cpu.dotprod && cpu.bf16_and_i8mm) found.push_back(&variants::neon_bf16);
  if (cpu.dotprod) found.push_back(&variants::neon_dotprod);
#endif
  found.push_back(&variants::portable);
  return found;
}

}  // namespace baton
