// A register tile of dot products of bytes, on the best instruction that the CPU has for them. The sums are exact, so
// every instruction gives the same result.
#pragma once

#include "integer_tile.h"

namespace baton {
namespace {

// x86 multiplies unsigned bytes by signed ones, and without VNNI it adds them in 16 bits. So there the weights must be
// from 0 to 15, and a tile can take 32 terms: 16 * 15 * 127 < 2^15. With Arm's dot product they may be any int8.
ALWAYS_INLINE Ints add_byte_products(Ints sums, Bits weights, Bits inputs) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
#elif defined(__AVX512F__)
  return Ints(Shorts(sums) + Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs))));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
#elif defined(__AVX2__)
  return Ints(Shorts(sums) + Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, int8x16_t(weights), int8x16_t(inputs));
#else
  const Shorts even_products = (Shorts(weights) & 15) * (Shorts(inputs) << 8 >> 8);
  return Ints(Shorts(sums) + even_products + (Shorts(weights) >> 8) * (Shorts(inputs) >> 8));
#endif
}

// Turns what `add_byte_products` has gathered into one int32 for each lane.
ALWAYS_INLINE Ints total_of_byte_products(Ints sums) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
  return sums;
#else
  return add_pair_products(Ints{}, Shorts(sums), Shorts{} + 1);
#endif
}

template <int kRows, int kVecs>
class ByteTile {
 public:
  // Adds eight terms. The rows are kSlab apart in `left`. `weights(v, half)` has four terms in each lane.
  template <class Weights>
  ALWAYS_INLINE void add_terms(const int8_t* left, const Weights& weights) {
    add_to_row_pairs(left, weights);
    UNROLL for (int half = 0; half < 2; half++) {
      Bits columns[kVecs];
      UNROLL for (int v = 0; v < kVecs && kRows > 1; v++) columns[v] = weights(v, half);
      UNROLL for (int row = kPairedRows; row < kRows; row++) {
        const Bits inputs = Bits{} + load<uint32_t>(left + row * kSlab + 4 * half);
        UNROLL for (int v = 0; v < kVecs; v++) sums_[row][v] =
            in_a_register(add_byte_products(sums_[row][v], kRows > 1 ? columns[v] : weights(v, half), inputs));
        forget_loads<kRows * kVecs>();
      }
    }
  }

  ALWAYS_INLINE void shift_left(int bits) {
    UNROLL for (int row = 0; row < kRows; row++) UNROLL for (int v = 0; v < kVecs; v++) sums_[row][v] <<= bits;
  }

  ALWAYS_INLINE Ints sum(int row, int v) const {
#if defined(__ARM_FEATURE_MATMUL_INT8)
    if (row < kPairedRows) {
      const int64x2_t first_columns = int64x2_t(sums_[row / 2 * 2][v]);
      const int64x2_t last_columns = int64x2_t(sums_[row / 2 * 2 + 1][v]);
      return Ints(row % 2 ? vzip2q_s64(first_columns, last_columns) : vzip1q_s64(first_columns, last_columns));
    }
#endif
    return total_of_byte_products(sums_[row][v]);
  }

 private:
#if defined(__ARM_FEATURE_MATMUL_INT8)
  static constexpr int kPairedRows = kRows / 2 * 2;

  // The instruction multiplies two rows by two columns. So of a pair's two registers, one has both rows' first two
  // columns, and the other their last two.
  template <class Weights>
  ALWAYS_INLINE void add_to_row_pairs(const int8_t* left, const Weights& weights) {
    int8x16_t column_pairs[kVecs][2];
    UNROLL for (int v = 0; v < kVecs; v++) {
      column_pairs[v][0] = int8x16_t(vzip1q_u32(weights(v, 0), weights(v, 1)));
      column_pairs[v][1] = int8x16_t(vzip2q_u32(weights(v, 0), weights(v, 1)));
    }
    UNROLL for (int row = 0; row < kPairedRows; row += 2) {
      const int8x16_t rows = vcombine_s8(vld1_s8(left + row * kSlab), vld1_s8(left + (row + 1) * kSlab));
      UNROLL for (int v = 0; v < kVecs; v++) {
        UNROLL for (int i = 0; i < 2; i++) sums_[row + i][v] = vmmlaq_s32(sums_[row + i][v], rows, column_pairs[v][i]);
      }
    }
  }
#else
  static constexpr int kPairedRows = 0;

  template <class Weights>
  ALWAYS_INLINE void add_to_row_pairs(const int8_t*, const Weights&) {}
#endif

  Ints sums_[kRows][kVecs] = {};
};

}  // namespace
}  // namespace baton
