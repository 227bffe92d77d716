// The AVX-512 intrinsics that the kernels use, in plain C++, so that any x86 CPU can test those variants.
// Each follows its pseudocode in Intel's Intrinsics Guide.
#pragma once

#include <cstdint>

using __m512 = float __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m512i = int16_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

static inline float from_bfloat16(uint16_t bits) {
  return __builtin_bit_cast(float, uint32_t(bits & 0x7f80 ? bits : bits & 0x8000) << 16);
}

static inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

static inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; i--) sum[i / 2] = __builtin_fmaf(from_bfloat16(a[i]), from_bfloat16(b[i]), sum[i / 2]);
  return sum;
}

static inline __m256i _mm512_cvtneps_pbh(__m512 value) {
  __m256i out{};
  for (int i = 0; i < 16; i++) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, float(value[i]));
    if (value[i] != value[i])
      out[i] = bits >> 16 | 0x40;
    else
      out[i] = bits & 0x7f800000 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 & 0x8000;
  }
  return out;
}

static inline __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 out{};
  for (int i = 0; i < 16; i++) out[i] = __builtin_bit_cast(_Float16, uint16_t(halves[i]));
  return out;
}

static inline __m256i _mm512_cvtps_ph(__m512 value, int) {
  __m256i out{};
  for (int i = 0; i < 16; i++) out[i] = __builtin_bit_cast(uint16_t, _Float16(value[i]));
  return out;
}

static inline __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  using Lanes = int32_t __attribute__((vector_size(64)));
  Lanes out = Lanes(sums);
  for (int i = 0; i < 32; i++) out[i / 2] += a[i] * b[i];
  return __m512i(out);
}

static inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) { return _mm512_dpwssd_epi32(__m512i{}, a, b); }
