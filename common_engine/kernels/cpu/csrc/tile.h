// The register-tiled microkernel behind the floating-point matmuls: linear layers, Q @ K and P @ V.
//
// Each output has one accumulator, which adds its terms in order along the reduction axis, called depth here. So the
// number of rows and vectors in a tile changes the speed but never the result.
#pragma once

#include "dtypes.h"

namespace baton {
namespace {

// Each row takes two accumulator registers, and the remaining registers hold the operands.
constexpr int kTileRows = kRegisters == 32 ? 12 : kLanes == 8 ? 6 : 4;

// A slab is kSlab consecutive terms of the reduction.
// A tile's left operand is laid out [depth / kSlab][kTileRows][kSlab], so that every address in the
// inner loop is one pointer plus a constant.
constexpr int kSlab = 16;
constexpr int kSlabSize = kTileRows * kSlab;

constexpr long operand_index(long row, long depth) { return depth / kSlab * kSlabSize + row * kSlab + depth % kSlab; }

template <class T>
struct OperandOf {
  using Type = float;
};

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define BATON_BFLOAT16_DOT_PRODUCT
template <>
struct OperandOf<BFloat16> {
  using Type = BFloat16;
};

// Adds to each lane the products of its two bfloat16 halves.
ALWAYS_INLINE Vec add_bfloat16_products(Vec sums, Bits a, Bits b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#else
  return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#endif
}
#endif

// This is the type that activations are converted to before they are multiplied by stored values of type T.
template <class T>
using Operand = typename OperandOf<T>::Type;

ALWAYS_INLINE Vec first_of_pairs(Bits pairs) { return Vec(pairs << 16); }
ALWAYS_INLINE Vec second_of_pairs(Bits pairs) { return Vec(pairs & 0xffff0000); }

// With 16 registers, a full tile has none to spare. The compiler would hoist loads and spill accumulators, which costs
// a third of the speed. These two barriers hold it to the order that is written.
template <class V>
ALWAYS_INLINE V in_a_register(V value) {
#if defined(__x86_64__) && !defined(BATON_EMULATED)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Left to itself, the compiler picks forms of the instruction that move the sums from one register to another.
ALWAYS_INLINE Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(BATON_EMULATED)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return in_a_register(mul_add(a, b, sum));
#endif
}

template <int kSums>
ALWAYS_INLINE void forget_loads() {
  if constexpr (kSums + 4 >= kRegisters) asm volatile("" ::: "memory");
}

template <int kRows, int kVecs>
struct Tile {
  Vec sums[kRows][kVecs] = {};

  // Adds `depth` (at most kSlab) terms. Vector v of term k starts at right[v] + k * stride.
  // `prefetch(k)` is called once for each kPack<T> terms.
  template <class T, class Prefetch>
  ALWAYS_INLINE void accumulate(const Operand<T>* left, const T* const (&right)[kVecs], long stride, long depth,
                                const Prefetch& prefetch) {
    _Pragma("GCC unroll 2") for (long k = 0; k < depth; k += kPack<T>) {
      prefetch(k);
      add_terms(left + k, right, k * stride);
    }
  }

 private:
  template <class Column>
  ALWAYS_INLINE void add_term(const float* left, const Column& column) {
    // The registers hold whichever of the two operands has fewer vectors, and the other passes through one.
    if constexpr (kRows < kVecs) {
      Vec factors[kRows];
      UNROLL for (int row = 0; row < kRows; row++) factors[row] = broadcast(left[row * kSlab]);
      UNROLL for (int v = 0; v < kVecs; v++) {
        const Vec values = column(v);
        UNROLL for (int row = 0; row < kRows; row++) sums[row][v] = add_product(sums[row][v], factors[row], values);
        forget_loads<kRows * kVecs>();
      }
    } else {
      Vec columns[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) columns[v] = column(v);
      UNROLL for (int row = 0; row < kRows; row++) {
        const Vec factor = broadcast(left[row * kSlab]);
        UNROLL for (int v = 0; v < kVecs; v++) sums[row][v] = add_product(sums[row][v], factor, columns[v]);
        forget_loads<kRows * kVecs>();
      }
    }
  }

  template <class T>
  ALWAYS_INLINE void add_terms(const float* left, const T* const (&right)[kVecs], long offset) {
    if constexpr (kPack<T> == 1) {
      add_term(left, [&](int v) { return widen(right[v] + offset); });
    } else {
      add_term(left, [&](int v) { return first_of_pairs(load<Bits>(right[v] + offset)); });
      add_term(left + 1, [&](int v) { return second_of_pairs(load<Bits>(right[v] + offset)); });
    }
  }

#if defined(BATON_BFLOAT16_DOT_PRODUCT)
  ALWAYS_INLINE void add_terms(const BFloat16* left, const BFloat16* const (&right)[kVecs], long offset) {
    Bits columns[kVecs];
    UNROLL for (int v = 0; v < kVecs; v++) columns[v] = load<Bits>(right[v] + offset);
    UNROLL for (int row = 0; row < kRows; row++) {
      const Bits factors = Bits{} + load<uint32_t>(left + row * kSlab);
      UNROLL for (int v = 0; v < kVecs; v++) sums[row][v] = add_bfloat16_products(sums[row][v], factors, columns[v]);
    }
  }
#endif
};

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls function(Constant<rows>), for 1 <= rows <= kTileRows.
template <int kRows = kTileRows, class Function>
ALWAYS_INLINE void with_rows(long rows, const Function& function) {
  if (rows == kRows) return function(Constant<kRows>{});
  if constexpr (kRows > 1) with_rows<kRows - 1>(rows, function);
}

ALWAYS_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }
ALWAYS_INLINE void prefetch_for_one_use(const void* address) { __builtin_prefetch(address, 0, 0); }

}  // namespace
}  // namespace baton
