// Packs the activations of a matmul into tiles, with the RMS norm fused in.
#pragma once

#include "elementwise.h"
#include "packing.h"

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

  void set(long row, const float* x, const Matrix& matrix, const LinearArgs& args) const {
    const long input_size = matrix.input_size;
    const long num_columns = matrix.num_columns;
    const float factor = args.norm ? inverse_rms(x, input_size, args.eps) : 1;
    const auto normed = [&](const auto& read) { return args.norm ? read(x) * factor * read(args.norm) : read(x); };
    const auto in_order = [&](long k) {
      return normed([&](const float* v) { return load_partial(v + k, input_size - k); });
    };
    const auto reordered = [&](long k) {
      return normed([&](const float* v) {
        Vec picked{};
        for (long lane = 0; lane < min_long(kLanes, num_columns - k); lane++) picked[lane] = v[matrix.perm[k + lane]];
        return picked;
      });
    };
    const float inverse_scale = kIsInteger<T> ? choose_scale(row, input_size, in_order) : 1;
    for (long k = 0; k < depth_; k += kLanes) {
      const Vec value = kIsQuantized<T> && matrix.perm ? reordered(k) : in_order(k);
      narrow(values() + operand_index(row, k), kIsInteger<T> ? value * inverse_scale : value);
    }
    if constexpr (kIsInt4<T>) compute_prefix_sums(row);
  }

 private:
  uint32_t* prefix_sums(long k) const { return reinterpret_cast<uint32_t*>(&scale(kTileRows)) + k / kSlab * kTileRows; }

  // Stores the row's scale, and returns its inverse, which maps the row onto the range of int16.
  template <class Values>
  float choose_scale(long row, long input_size, const Values& values) const {
    Vec largest = broadcast(1e-30f);
    Vec nan_if_not_finite{};
    for (long k = 0; k < input_size; k += kLanes) {
      const Vec value = values(k);
      largest = maximum(Vec(Bits(value) & 0x7fffffff), largest);
      nan_if_not_finite += value - value;  // A NaN or an infinity must reach the result, as it does in floats.
    }
    scale(row) = max_of(largest) / kMaxInt16 + sum_of(nan_if_not_finite);
    return kMaxInt16 / max_of(largest);
  }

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

}  // namespace
}  // namespace baton
