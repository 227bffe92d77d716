// SIMD vectors of the width that this variant is compiled for.
//
// The build turns floating-point contraction off, so a multiply and an add fuse only in `mul_add`. If the compiler
// chose, two instantiations of one loop could round differently.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "variant.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
// A lambda that only prefetches needs this. GCC would otherwise take it to have no effect, and drop its calls.
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace baton {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504088896341f;
constexpr long kCacheLine = 64;

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

constexpr long min_long(long a, long b) { return a < b ? a : b; }
constexpr long max_long(long a, long b) { return a > b ? a : b; }
constexpr long cdiv(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return cdiv(a, b) * b; }

template <class V = Vec>
ALWAYS_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
ALWAYS_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps the sign of -0, so it compiles to a bare broadcast.
ALWAYS_INLINE Vec broadcast(float value) { return value - Vec{}; }

ALWAYS_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Loads the first `count` values, with `fill` in the other lanes. `count` may be negative or exceed kLanes.
ALWAYS_INLINE Vec load_partial(const float* from, long count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Vec value = broadcast(fill);
  for (long lane = 0; lane < count; lane++) value[lane] = from[lane];
  return value;
}

ALWAYS_INLINE void store_partial(float* to, Vec value, long count) {
  if (count >= kLanes) return store(to, value);
  for (long lane = 0; lane < count; lane++) to[lane] = value[lane];
}

ALWAYS_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Returns `b` in the lanes where `a` is NaN.
template <class V>
ALWAYS_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

ALWAYS_INLINE Vec absolute(Vec value) { return Vec(Bits(value) & 0x7fffffff); }

// Rounds values below 2^22 to the nearest integer. Adding 1.5 * 2^23 leaves that in the low bits.
ALWAYS_INLINE Ints round_to_ints(Vec value) {
  const Vec rounder = broadcast(12582912.f);
  return Ints(value + rounder) - Ints(rounder);
}

// Combines the lanes pairwise, in a fixed order.
template <class V, class Combine>
ALWAYS_INLINE auto reduce(V value, Combine combine) {
#if defined(__AVX512F__)
  value = combine(value, __builtin_shufflevector(value, value, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
  value = combine(value, __builtin_shufflevector(value, value, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3));
  value = combine(value, __builtin_shufflevector(value, value, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1));
#elif defined(__AVX2__)
  value = combine(value, V(_mm256_permute2f128_ps(Vec(value), Vec(value), 1)));
  value = combine(value, V(_mm256_permute_ps(Vec(value), 0b01001110)));
#else
  value = combine(value, V{value[2], value[3], value[0], value[1]});
#endif
  return combine(value[0], value[1]);
}

ALWAYS_INLINE float sum_of(Vec value) {
  return reduce(value, [](auto a, auto b) { return a + b; });
}

ALWAYS_INLINE float max_of(Vec value) {
  return reduce(value, [](auto a, auto b) { return maximum(a, b); });
}

ALWAYS_INLINE bool any_of(Ints mask) {
  return reduce(mask, [](auto a, auto b) { return a | b; });
}

// Computes 2^x for x <= 127, with a relative error of 3e-7. Below 2^-100 it returns 0, which keeps slow subnormal
// numbers out of later multiplications. NaN gives 0 as well.
template <int kCount>
ALWAYS_INLINE void pow2_in_place(Vec (&x)[kCount]) {
  const Vec rounder = broadcast(12582912.f);  // Adding 1.5 * 2^23 leaves round(x) in the low bits.
  constexpr float kCoefficients[] = {9.6715126e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.f};
  Vec fraction[kCount], series[kCount];
  UNROLL for (int i = 0; i < kCount; i++) {
    fraction[i] = x[i] - (x[i] + rounder - rounder);
    series[i] = broadcast(1.3264727e-3f);
  }
  UNROLL for (const float coefficient : kCoefficients) {
    UNROLL for (int i = 0; i < kCount; i++) series[i] = mul_add(series[i], fraction[i], broadcast(coefficient));
  }
  UNROLL for (int i = 0; i < kCount; i++) x[i] =
      x[i] > broadcast(-100.f) ? Vec(Bits(series[i]) + (Bits(x[i] + rounder) << 23)) : Vec{};
}

ALWAYS_INLINE Vec pow2(Vec x) {
  Vec values[] = {x};
  pow2_in_place(values);
  return values[0];
}

// Work is cut into at least this many tasks for each thread where it can be, so that they finish at about one time.
constexpr long kTasksPerThread = 4;

template <class Function>
void parallel_for(ThreadPool& pool, long count, const Function& function) {
  const auto task = [](const void* context, long index, int thread) {
    (*static_cast<const Function*>(context))(index, thread);
  };
  pool.run(count, task, &function);
}

}  // namespace
}  // namespace baton
