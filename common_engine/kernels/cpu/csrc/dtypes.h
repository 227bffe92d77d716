// The floating-point storage types, and conversion between them and fp32 (to nearest, ties to even).
#pragma once

#include "simd.h"

namespace baton {
namespace {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8 {
  uint8_t bits;
};

using Bytes = int8_t __attribute__((vector_size(kLanes)));

// This many consecutive elements of the reduction axis are stored side by side. A bf16 pair fills one lane, which suits
// the dot-product instruction. Without that instruction, it unpacks with one shift and one mask.
template <class T>
constexpr int kPack = 1;
template <>
constexpr int kPack<BFloat16> = 2;

template <class Function>
ALWAYS_INLINE auto with_dtype(Dtype dtype, const Function& function) {
  if (dtype == Dtype::bfloat16) return function(BFloat16{});
  if (dtype == Dtype::float16) return function(Float16{});
  return function(float{});
}

template <class Function>
ALWAYS_INLINE auto with_dtype_or_float8(Dtype dtype, const Function& function) {
  return dtype == Dtype::float8 ? function(Float8{}) : with_dtype(dtype, function);
}

// The result of `widen` must be multiplied by this. Callers fold it into a factor that they apply anyway.
template <class T>
constexpr float kWidenScale = 1;
template <>
constexpr float kWidenScale<Float8> = 256;

ALWAYS_INLINE Vec widen(const float* from) { return load(from); }

ALWAYS_INLINE Vec widen(const BFloat16* from) { return Vec(__builtin_convertvector(load<Halves>(from), Bits) << 16); }

ALWAYS_INLINE Vec widen(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const Bits half = __builtin_convertvector(load<Halves>(from), Bits);
  const Bits size = half & 0x7fff;
  const Bits normal = (size << 13) + ((127 - 15) << 23);
  const Bits subnormal = Bits(__builtin_convertvector(Ints(size), Vec) * 0x1p-24f);
  const Bits magnitude = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return Vec(magnitude | (half & 0x8000) << 16);
#endif
}

// The bits are moved into a float16, and kWidenScale makes up for its larger exponent bias.
ALWAYS_INLINE Vec widen(const Float8* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const Halves extended = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  const Halves extended = __builtin_convertvector(load<Bytes>(from), Halves);
#endif
  const Halves half = extended << 7 & 0xbf80;
  return widen(reinterpret_cast<const Float16*>(&half));
}

// Loads a vector's worth of unsigned bytes.
ALWAYS_INLINE Bits zero_extend(const void* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return __builtin_convertvector(load<Bytes>(from), Bits) & 0xff;
#endif
}

// Loads a vector's worth of unsigned 16-bit integers.
ALWAYS_INLINE Bits zero_extend_halves(const void* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(load<__m256i>(from)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Halves>(from), Bits);
#endif
}

// E4M3 has no infinity, so large values saturate at 448.
ALWAYS_INLINE void narrow(Float8* to, Vec value) {
  const Vec unsigned_value = absolute(value);
  const Vec size = unsigned_value < 448.f ? unsigned_value : broadcast(448.f);
  const Bits normal = (Bits(size) - ((127 - 7) << 23) + 0x7ffff + (Bits(size) >> 20 & 1)) >> 20;
  const Bits subnormal = Bits(size + 0x1p14f) - Bits(broadcast(0x1p14f));  // The addition rounds.
  store(to, __builtin_convertvector((size < 0x1p-6f ? subnormal : normal) | (Bits(value) >> 24 & 0x80), Bytes));
}

ALWAYS_INLINE void narrow(float* to, Vec value) { store(to, value); }

ALWAYS_INLINE void narrow(BFloat16* to, Vec value) {
#if defined(__AVX512BF16__)
  store(to, _mm512_cvtneps_pbh(value));
#else
  const Bits bits = Bits(value);
  const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(to, __builtin_convertvector(value == value ? rounded : Bits{} + 0x7fc0, Halves));
#endif
}

ALWAYS_INLINE void narrow(Float16* to, Vec value) {
#if defined(__AVX512F__)
  store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  store(to, vcvt_f16_f32(value));
#else
  const Bits size = Bits(value) & 0x7fffffff;
  const Bits normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(Vec(size) + 0.5f) - Bits(broadcast(0.5f));  // The addition rounds.
  const Bits beyond = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits magnitude = Vec(size) < 0x1p-14f ? subnormal : Vec(size) < 65536.f ? normal : beyond;
  store(to, __builtin_convertvector(magnitude | (Bits(value) >> 16 & 0x8000), Halves));
#endif
}

}  // namespace
}  // namespace baton
