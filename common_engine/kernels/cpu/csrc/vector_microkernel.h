// The microkernel that every CPU can run. Its activations are floats, or int16 beside integer weights.
#pragma once

#include "microkernel.h"

namespace baton {
namespace {

// A view of the packed rows of one tile.
template <class T>
class PackedActivations {
 public:
  PackedActivations(char* memory, long depth) : memory_(memory), depth_(depth) {}

  static long bytes(long depth) {
    const long totals = kIsInt4<T> ? depth / kSlab + 1 : 0;
    return round_up(kTileRows * (depth * sizeof(Operand<T>) + 4 + 4 * totals), kCacheLine);
  }

  Operand<T>* values() const { return reinterpret_cast<Operand<T>*>(memory_); }

  // The scale of a row that is quantised to int16.
  float& scale(long row) const { return reinterpret_cast<float*>(values() + depth_ * kTileRows)[row]; }

  // Returns the sum of a row's integers between two slab boundaries, which the zero-point correction needs.
  float range_sum(long row, long first, long end) const {
    return int32_t(prefix_sums(end)[row] - prefix_sums(first)[row]);
  }

  void set(long row, const InputRow input) const {
    const float inverse_scale = kIsInteger<T> ? input.choose_int16_scale(scale(row)) : 1;
    Operand<T>* const first = values() + operand_index(row, 0);
    for (long k = 0, depth = depth_; k < depth; k += kSlab) {
      UNROLL for (long i = 0; i < kSlab; i += kLanes)
          narrow(first + k * kTileRows + i, kIsInteger<T> ? input.at(k + i) * inverse_scale : input.at(k + i));
    }
    if constexpr (kIsInt4<T>) compute_prefix_sums(row);
  }

 private:
  uint32_t* prefix_sums(long k) const { return reinterpret_cast<uint32_t*>(&scale(kTileRows)) + k / kSlab * kTileRows; }

  void compute_prefix_sums(long row) const {
    uint32_t sum = prefix_sums(0)[row] = 0;
    for (long k = 0; k < depth_; k += kSlab) {
      const Operand<T>* slab = values() + operand_index(row, k);
      for (long i = 0; i < kSlab; i++) sum += slab[i];
      prefix_sums(k + kSlab)[row] = sum;
    }
  }

  char* const memory_;
  const long depth_;
};

template <class T>
struct VectorMicrokernel {
  using Weight = T;
  static constexpr long kMaxRows = kTileRows;

  static constexpr long max_panels(long rows) { return panels_in_registers(rows); }
  static long tile_bytes(long depth) { return PackedActivations<T>::bytes(depth); }
  static void pack_row(char* tile, long row, const InputRow& input) {
    PackedActivations<T>(tile, input.depth()).set(row, input);
  }
  static void multiply(const TileTask& task) { multiply_with_fixed_sizes<VectorMicrokernel>(task); }

  template <int kRows, int kPanels>
  static __attribute__((noinline)) void multiply_fixed(const TileTask& task) {
    const PackedActivations<T> rows(task.activations, task.depth);
    PanelReader<T, kPanels> weights(task);
    Tile<kRows, 2 * kPanels> acc;
    if constexpr (kIsQuantized<T>) {
      const long group_size = task.problem.matrix.group_size;
      for (long first = 0; first < task.depth; first += group_size)
        add_group(acc, rows, weights, task.problem.matrix.dtype, first, min_long(first + group_size, task.depth));
    } else {
      add_terms(acc, rows, weights, 0, task.depth);
    }
    finish_panels(task, acc.sums, [&](long row) { return kIsInteger<T> ? rows.scale(row) : kWidenScale<T>; });
  }

 private:
  template <class Sums, int kPanels>
  static ALWAYS_INLINE void add_terms(Sums& sums, PackedActivations<T> rows, PanelReader<T, kPanels>& weights,
                                      long first, long end) {
    const Operand<T>* const last = rows.values() + end * kTileRows;
    for (const Operand<T>* left = rows.values() + first * kTileRows; left < last; left += kSlabSize) {
      const T* right[2 * kPanels];
      UNROLL for (int v = 0; v < 2 * kPanels; v++) right[v] = weights.vector(v, kStepBytes<T> / 2);
      sums.template accumulate<T>(left, right, kPanelWidth, kSlab, [&](long) INLINED { weights.prefetch(); });
      weights.skip(kSlab / kPack<T> * kStepBytes<T>);
    }
  }

  // Adds the terms from `first` up to `group_end`, which share their scales.
  template <int kRows, int kPanels>
  static ALWAYS_INLINE void add_group(Tile<kRows, 2 * kPanels>& acc, PackedActivations<T> rows,
                                      PanelReader<T, kPanels>& weights, Dtype dtype, long first, long group_end) {
    const PanelReader<T, kPanels> scales = weights;
    weights.template prefetch<kScaleBytes<T>>();
    weights.skip(kScaleBytes<T>);
    for (; first < group_end; first += kMaxIntegerTerms) {
      const long end = min_long(first + kMaxIntegerTerms, group_end);
      auto part = zero_tile<kRows, 2 * kPanels>();
      add_terms(part, rows, weights, first, end);
      UNROLL for (int v = 0; v < 2 * kPanels; v++) {
        const Bits words = load_scales(scales.vector(v, kScaleBytes<T> / 2), dtype);
        const Vec scale = Vec(kIsInt4<T> ? words & ~15u : words);
        UNROLL for (int row = 0; row < kRows; row++) {
          Vec sum = __builtin_convertvector(part.sums[row][v], Vec);
          if constexpr (kIsInt4<T>)
            sum = mul_add(__builtin_convertvector(Ints(words & 15), Vec), broadcast(-rows.range_sum(row, first, end)),
                          sum);
          acc.sums[row][v] = mul_add(sum, scale, acc.sums[row][v]);
        }
      }
    }
  }

  // Returns the bits of a vector of float scales. Those of nvfp4 are too small by kWidenScale<Float8>.
  static ALWAYS_INLINE Bits load_scales(const T* from, Dtype dtype) {
    if constexpr (!kIsFloat4<T>) return load<Bits>(from);
    if (dtype == Dtype::nvfp4) return Bits(widen(reinterpret_cast<const Float8*>(from)));
    return zero_extend(from) << 23;
  }

  template <int kRows, int kVecs>
  static ALWAYS_INLINE auto zero_tile() {
    if constexpr (kIsInteger<T>)
      return IntegerTile<kRows, kVecs>{};
    else
      return Tile<kRows, kVecs>{};
  }
};

}  // namespace
}  // namespace baton
