// A product's rows, laid out for its tiles, with the norm fused in.
#pragma once

#include "packing.h"

namespace baton {
namespace {

float inverse_rms(const float* row, long size, float epsilon) {
  Vec squares{};
  for (long k = 0; k < size; k += kLanes) {
    const Vec value = load_some(row + k, size - k);
    squares = mul_add(value, value, squares);
  }
  return 1 / __builtin_sqrtf(sum_of(squares) / size + epsilon);
}

// The rows of one tile.
template <class T>
class Operands {
 public:
  Operands(char* memory, long depth) : memory_(memory), depth_(depth) {}

  static long bytes(long depth) {
    const long totals = kIsInt4<T> ? depth / kSlab + 1 : 0;
    return round_up(kTileRows * (depth * sizeof(Operand<T>) + 4 + 4 * totals), kCacheLine);
  }

  Operand<T>* values() const { return reinterpret_cast<Operand<T>*>(memory_); }

  // What one unit of a row's integers stands for.
  float& scale(long row) const { return reinterpret_cast<float*>(values() + depth_ * kTileRows)[row]; }

  // Of a row's integers between two slabs. Zero points are taken off a product with it.
  float total(long row, long first, long end) const { return int32_t(before(end)[row] - before(first)[row]); }

  void set(long row, const float* x, const Matrix& matrix, const LinearArgs& args) const {
    const long inputs = matrix.inputs, columns = matrix.columns;
    const float factor = args.norm ? inverse_rms(x, inputs, args.epsilon) : 1;
    const auto normed = [&](const auto& read) { return args.norm ? read(x) * factor * read(args.norm) : read(x); };
    const auto in_order = [&](long k) { return normed([&](const float* v) { return load_some(v + k, inputs - k); }); };
    const auto reordered = [&](long k) {
      return normed([&](const float* v) {
        Vec picked{};
        for (long lane = 0; lane < lesser(kLanes, columns - k); lane++) picked[lane] = v[matrix.order[k + lane]];
        return picked;
      });
    };
    const float stretch = kIsInteger<T> ? choose_scale(row, inputs, in_order) : 1;
    for (long k = 0; k < depth_; k += kLanes) {
      const Vec value = kIsQuantized<T> && matrix.order ? reordered(k) : in_order(k);
      narrow(values() + operand_index(row, k), kIsInteger<T> ? value * stretch : value);
    }
    if constexpr (kIsInt4<T>) add_up(row);
  }

 private:
  uint32_t* before(long k) const { return reinterpret_cast<uint32_t*>(&scale(kTileRows)) + k / kSlab * kTileRows; }

  // Returns the factor that makes the row fill the integers' range.
  template <class Values>
  float choose_scale(long row, long inputs, const Values& values) const {
    Vec largest = splat(1e-30f), poison{};
    for (long k = 0; k < inputs; k += kLanes) {
      const Vec value = values(k);
      largest = maximum(Vec(Bits(value) & 0x7fffffff), largest);
      poison += value - value;  // so that a NaN or an infinity spoils the result, as it does in floats
    }
    scale(row) = max_of(largest) / kLargestOperand + sum_of(poison);
    return kLargestOperand / max_of(largest);
  }

  void add_up(long row) const {
    uint32_t sum = before(0)[row] = 0;
    for (long k = 0; k < depth_; k += kSlab) {
      const Operand<T>* slab = values() + operand_index(row, k);
      for (long i = 0; i < kSlab; i++) sum += slab[i];
      before(k + kSlab)[row] = sum;
    }
  }

  char* const memory_;
  const long depth_;
};

}  // namespace
}  // namespace baton
