// The inner loop for int8, int4 and FP4 weights. Activations are quantised to int16 with one scale for each row, which
// leaves enough precision beside outliers. Integer sums are exact, so their order does not matter.
#pragma once

#include "tile.h"

namespace baton {
namespace {

// A sum of this many terms cannot overflow: 128 * 128 * 32767 < 2^31.
constexpr int kMaxIntegerTerms = 128;
#if defined(BATON_AMX) || defined(__ARM_FEATURE_DOTPROD)
// These split an activation into two signed bytes, which cannot make a larger number.
constexpr float kMaxInt16 = 127 * 256 + 127;
#else
constexpr float kMaxInt16 = 32767;
#endif

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// This holds two weights, each from 0 to 15.
struct Int4 {
  uint8_t nibbles;
};

// This holds two E2M1 weights. Twice such a weight is an integer, so they take the same path as integers do.
struct Float4 {
  uint8_t nibbles;
};

// This holds two weights of the format in w4a8.h.
struct W4A8 {
  uint8_t nibbles;
};

template <>
constexpr int kPack<W4A8> = 8;
template <>
constexpr int kPack<Float4> = 8;
template <>
constexpr int kPack<int8_t> = 4;
template <>
constexpr int kPack<Int4> = 8;

template <class T>
constexpr bool kIsInteger = kPack<T> >= 4;
template <class T>
constexpr bool kHasNibbles = kPack<T> == 8;
template <class T>
constexpr bool kIsFloat4 = kIsSame<T, Float4>;
template <class T>
constexpr bool kIsInt4 = kIsSame<T, Int4>;

// Returns how many elements of T hold this many weights.
template <class T>
constexpr long units(long weights) {
  return kHasNibbles<T> ? weights / 2 : weights;
}

template <>
struct OperandOf<Int4> {
  using Type = int16_t;
};

template <>
struct OperandOf<Float4> {
  using Type = int16_t;
};

template <>
struct OperandOf<int8_t> {
  using Type = int16_t;
};

// Adds to each lane the products of its two 16-bit halves.
ALWAYS_INLINE Ints add_pair_products(Ints sums, Shorts a, Shorts b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVX512F__)
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(__AVX2__)
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return sums + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  return sums + (Ints(a) << 16 >> 16) * (Ints(b) << 16 >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

// Replaces each byte by twice the E2M1 number in its low four bits, as an int8.
ALWAYS_INLINE Shorts decode_float4(UnsignedShorts bytes) {
  using Codes = int8_t __attribute__((vector_size(4 * kLanes)));
  constexpr int8_t doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  Codes table;
  _Pragma("GCC unroll 64") for (int i = 0; i < 4 * kLanes; i++) table[i] = doubled[i % 16];
  Codes codes = Codes(bytes & 0x0f0f);
#if defined(__AVX512F__)
  return Shorts(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
#elif defined(__AVX2__)
  return Shorts(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
#elif defined(__aarch64__)
  return Shorts(vqtbl1q_s8(int8x16_t(table), uint8x16_t(codes)));
#else
  for (int i = 0; i < 4 * kLanes; i++) codes[i] = table[codes[i]];
  return Shorts(codes);
#endif
}

ALWAYS_INLINE Vec widen(const int8_t* from) {
  Vec value;
  for (int lane = 0; lane < kLanes; lane++) value[lane] = from[lane];
  return value;
}

// Rounds values that are in range to the nearest int16.
ALWAYS_INLINE void narrow(int16_t* to, Vec value) { store(to, __builtin_convertvector(round_to_ints(value), Halves)); }

template <int kRows, int kVecs>
struct IntegerTile {
  Ints sums[kRows][kVecs] = {};

  // This works like Tile::accumulate. A lane holds terms 0, 2, 1 and 3, so one shift extracts two consecutive terms.
  template <class, class Prefetch>
  ALWAYS_INLINE void accumulate(const int16_t* left, const int8_t* const (&right)[kVecs], long stride, long depth,
                                const Prefetch& prefetch) {
    _Pragma("GCC unroll 4") for (long k = 0; k < depth; k += kPack<int8_t>) {
      prefetch(k);
      add_pair(left + k, [&](int v) { return load<Shorts>(right[v] + k * stride) << 8 >> 8; });
      add_pair(left + k + 2, [&](int v) { return load<Shorts>(right[v] + k * stride) >> 8; });
    }
  }

  // A lane holds terms 0, 2, 4, 6, 1, 3, 5 and 7.
  template <class, class Prefetch>
  ALWAYS_INLINE void accumulate(const int16_t* left, const Int4* const (&right)[kVecs], long stride, long depth,
                                const Prefetch& prefetch) {
    _Pragma("GCC unroll 2") for (long k = 0; k < depth; k += kPack<Int4>) {
      prefetch(k);
      UNROLL for (int pair = 0; pair < 4; pair++) add_pair(left + k + 2 * pair, [&](int v) {
        return Shorts(load<UnsignedShorts>(right[v] + k / 2 * stride) >> 4 * pair & 15);
      });
    }
  }

  // The terms lie as those of int4 do, so one lookup decodes pairs 0 and 2, and another pairs 1 and 3.
  template <class, class Prefetch>
  ALWAYS_INLINE void accumulate(const int16_t* left, const Float4* const (&right)[kVecs], long stride, long depth,
                                const Prefetch& prefetch) {
    _Pragma("GCC unroll 2") for (long k = 0; k < depth; k += kPack<Float4>) {
      prefetch(k);
      UNROLL for (int pair = 0; pair < 2; pair++) {
        Shorts decoded[kVecs];
        UNROLL for (int v = 0; v < kVecs; v++) decoded[v] =
            decode_float4(load<UnsignedShorts>(right[v] + k / 2 * stride) >> 4 * pair);
        add_pair(left + k + 2 * pair, [&](int v) { return decoded[v] << 8 >> 8; });
        add_pair(left + k + 2 * pair + 4, [&](int v) { return decoded[v] >> 8; });
      }
    }
  }

 private:
  template <class Column>
  ALWAYS_INLINE void add_pair(const int16_t* left, const Column& column) {
    Shorts columns[kVecs];
    UNROLL for (int v = 0; v < kVecs && kRows > 1; v++) columns[v] = column(v);
    UNROLL for (int row = 0; row < kRows; row++) {
      const Shorts factors = Shorts(Bits{} + load<uint32_t>(left + row * kSlab));
      UNROLL for (int v = 0; v < kVecs; v++) {
        sums[row][v] = in_a_register(add_pair_products(sums[row][v], factors, kRows > 1 ? columns[v] : column(v)));
      }
      forget_loads<kRows * kVecs>();
    }
  }
};

}  // namespace
}  // namespace baton
