// The microkernels whose activations are bytes.
#pragma once

#include "byte_tile.h"
#include "microkernel.h"

namespace baton {
namespace {

// The weights of `--quantization int4`. Each group of a row's activations is rounded to int8, with a scale of its own.
struct W4A8Microkernel {
  using Weight = W4A8;
  static constexpr long kMaxRows = kTileRows;

  // A tile's packed activations are an array of these.
  struct alignas(kCacheLine) Group {
    int8_t values[kW4A8GroupSize * kTileRows];
    float scales[kTileRows];
    float negated_sums[kTileRows];  // of the values, for the zero points
  };

  static constexpr long max_panels(long rows) { return panels_in_registers(rows); }
  static long tile_bytes(long depth) { return depth / kW4A8GroupSize * sizeof(Group); }
  static void multiply(const TileTask& task) { multiply_with_fixed_sizes<W4A8Microkernel>(task); }

  static void pack_row(char* tile, long row, const InputRow input) {
    constexpr int kVecs = kW4A8GroupSize / kLanes;
    Group* group = reinterpret_cast<Group*>(tile);
    for (long k = 0; k < input.depth(); k += kW4A8GroupSize, group++) {
      Vec values[kVecs];
      Vec largest = broadcast(1e-30f);
      Vec nan_if_not_finite{};
      UNROLL for (int v = 0; v < kVecs; v++) {
        values[v] = input.at(k + v * kLanes);
        largest = maximum(absolute(values[v]), largest);
        nan_if_not_finite += values[v] - values[v];
      }
      const float inverse_scale = 127 / max_of(largest);
      Ints sums{};
      UNROLL for (int v = 0; v < kVecs; v++) {
        const Ints rounded = round_to_ints(values[v] * inverse_scale);
        store_bytes(group->values + operand_index(row, v * kLanes), rounded);
        sums += rounded;
      }
      group->scales[row] = max_of(largest) / 127 + sum_of(nan_if_not_finite);
      group->negated_sums[row] = -sum_of(__builtin_convertvector(sums, Vec));
    }
  }

  template <int kRows, int kPanels>
  static __attribute__((noinline)) void multiply_fixed(const TileTask& task) {
    constexpr int kVecs = 2 * kPanels;
    PanelReader<W4A8, kPanels> weights(task);
    Vec acc[kRows][kVecs] = {};
    const Group* const groups = reinterpret_cast<const Group*>(task.activations);
    for (const Group *group = groups, *end = groups + task.depth / kW4A8GroupSize; group < end; group++) {
      const PanelReader<W4A8, kPanels> scales = weights;
      weights.template prefetch<kScaleBytes<W4A8>>();
      weights.skip(kScaleBytes<W4A8>);
      ByteTile<kRows, kVecs> part;
      UNROLL for (long k = 0; k < kW4A8GroupSize; k += kPack<W4A8>) {
        weights.prefetch();
        part.add_terms(group->values + operand_index(0, k),
                       [&](int v, int half) { return load<Bits>(weights.vector(v)) >> 4 * half & 0x0f0f0f0f; });
        weights.skip(kStepBytes<W4A8>);
      }
      UNROLL for (int v = 0; v < kVecs; v++) {
        const Bits words = zero_extend_halves(scales.vector(v, sizeof(Halves)));
        const Vec scale = Vec(w4a8_scale_bits(words));
        const Vec zero_point = __builtin_convertvector(Ints(words & 15), Vec);
        UNROLL for (int row = 0; row < kRows; row++) {
          const Vec products = __builtin_convertvector(part.sum(row, v), Vec);
          const Vec sum = mul_add(zero_point, broadcast(group->negated_sums[row]), products);
          acc[row][v] = mul_add(sum, scale * group->scales[row], acc[row][v]);
          forget_loads<kRows * kVecs>();
        }
      }
    }
    finish_panels(task, acc, [](long) { return 1.f; });
  }
};

#if defined(__ARM_FEATURE_DOTPROD)
// Int8 weights on Arm, which has no quick product of int16. A tile's packed activations are their high bytes, their low
// bytes, and each row's scale.
struct SplitInt16Microkernel {
  using Weight = int8_t;
  static constexpr long kMaxRows = kTileRows;

  static constexpr long max_panels(long rows) { return panels_in_registers(rows); }
  static long tile_bytes(long depth) { return round_up(kTileRows * (2 * depth + sizeof(float)), kCacheLine); }
  static void multiply(const TileTask& task) { multiply_with_fixed_sizes<SplitInt16Microkernel>(task); }

  static void pack_row(char* tile, long row, const InputRow input) {
    const long depth = input.depth();
    const float inverse_scale = input.choose_int16_scale(row_scales(tile, depth)[row]);
    for (long k = 0; k < depth; k += kLanes) {
      int8_t* const high = reinterpret_cast<int8_t*>(tile) + operand_index(row, k);
      store_split_int16(high, high + kTileRows * depth, input.at(k) * inverse_scale);
    }
  }

  template <int kRows, int kPanels>
  static __attribute__((noinline)) void multiply_fixed(const TileTask& task) {
    constexpr int kVecs = 2 * kPanels;
    const long group_size = task.problem.matrix.group_size;
    const int8_t* const high = reinterpret_cast<const int8_t*>(task.activations);
    PanelReader<int8_t, kPanels> weights(task);
    Vec acc[kRows][kVecs] = {};
    for (long group_start = 0; group_start < task.depth; group_start += group_size) {
      const PanelReader<int8_t, kPanels> scales = weights;
      weights.template prefetch<kScaleBytes<int8_t>>();
      weights.skip(kScaleBytes<int8_t>);
      const long group_end = min_long(group_start + group_size, task.depth);
      for (long first = group_start; first < group_end; first += kMaxIntegerTerms) {
        const long end = min_long(first + kMaxIntegerTerms, group_end);
        PanelReader<int8_t, kPanels> second_pass = weights;
        ByteTile<kRows, kVecs> part;
        add_terms(part, high, weights, first, end);
        part.shift_left(8);
        add_terms(part, high + kTileRows * task.depth, second_pass, first, end);
        UNROLL for (int v = 0; v < kVecs; v++) {
          UNROLL for (int row = 0; row < kRows; row++) acc[row][v] =
              mul_add(__builtin_convertvector(part.sum(row, v), Vec), load(scales.vector(v)), acc[row][v]);
        }
      }
    }
    finish_panels(task, acc, [&](long row) { return row_scales(task.activations, task.depth)[row]; });
  }

 private:
  static float* row_scales(char* tile, long depth) { return reinterpret_cast<float*>(tile + 2 * kTileRows * depth); }

  template <class Sums, class Reader>
  static ALWAYS_INLINE void add_terms(Sums& sums, const int8_t* left, Reader& weights, long first, long end) {
    constexpr long kBytes = kStepBytes<int8_t>;
    for (long k = first; k < end; k += 2 * kPack<int8_t>) {
      weights.template prefetch<2 * kBytes>();
      sums.add_terms(left + operand_index(0, k),
                     [&](int v, int half) { return load<Bits>(weights.vector(v) + half * kBytes); });
      weights.skip(2 * kBytes);
    }
  }
};
#endif

}  // namespace
}  // namespace baton
