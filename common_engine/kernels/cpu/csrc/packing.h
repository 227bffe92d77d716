// The packed layout of a weight matrix: [panel][inputs / kPack][kPanelWidth][kPack], zero-padded.
//
// A panel is two vectors of outputs, and a product reads it once from front to back. In a gated
// matrix the first vector comes from the gate and the second from the same outputs of up.
// An int8 panel ends in its scales, as floats: [inputs / kGroup][kPanelWidth].
#pragma once

#include "integers.h"

namespace baton {
namespace {

constexpr int kPanelWidth = 2 * kLanes;

long outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
long panel_count(const Matrix& matrix) { return ceil_div(matrix.outputs, outputs_per_panel(matrix)); }
long padded_inputs(const Matrix& matrix) { return round_up(matrix.inputs, kSlab); }
long group_count(const Matrix& matrix) { return matrix.dtype == Dtype::int8 ? ceil_div(matrix.inputs, kGroup) : 0; }
long panel_size(const Matrix& matrix) {
  return (padded_inputs(matrix) + group_count(matrix) * sizeof(float)) * kPanelWidth;
}

template <class T>
constexpr bool kIsQuantized = sizeof(T) == 1;

template <class Function>
ALWAYS_INLINE auto with_weight_type(const Matrix& matrix, const Function& function) {
  return matrix.dtype == Dtype::int8 ? function(int8_t{}) : with_dtype(matrix.dtype, function);
}

template <class T>
T* panel_at(const Matrix& matrix, long panel) {
  return static_cast<T*>(matrix.data) + panel * panel_size(matrix);
}

float* scales_of(const Matrix& matrix, long panel) {
  return reinterpret_cast<float*>(panel_at<int8_t>(matrix, panel) + padded_inputs(matrix) * kPanelWidth);
}

// Where a value lies in a [depth / kPack][width][kPack] array.
template <class T>
constexpr long packed_index(long depth, long column, long width) {
  const long place = kIsQuantized<T> ? depth % 2 * 2 + depth % 4 / 2 : depth % kPack<T>;
  return (depth / kPack<T> * width + column) * kPack<T> + place;
}

size_t packed_bytes(const Matrix& matrix) {
  return with_weight_type(matrix, [&](auto type) { return panel_count(matrix) * panel_size(matrix) * sizeof type; });
}

// `weight` has the rows of up after those of the gate, and so do `scales`.
template <class T>
void pack_panel(const Matrix& matrix, long panel, const T* weight, const float* scales) {
  T* packed = panel_at<T>(matrix, panel);
  __builtin_memset(packed, 0, panel_size(matrix) * sizeof(T));
  const long width = outputs_per_panel(matrix), inputs = matrix.inputs, groups = group_count(matrix);
  for (long column = 0; column < kPanelWidth; column++) {
    const long output = panel * width + column % width;
    if (output >= matrix.outputs) continue;
    const long row = output + (column < width ? 0 : matrix.outputs);
    for (long k = 0; k < inputs; k++) packed[packed_index<T>(k, column, kPanelWidth)] = weight[row * inputs + k];
    for (long group = 0; group < groups; group++)
      scales_of(matrix, panel)[group * kPanelWidth + column] = scales[row * groups + group];
  }
}

void pack(ThreadPool& threads, const Matrix& matrix, const void* weight, const float* scales) {
  with_weight_type(matrix, [&]<class T>(T) {
    parallel_for(threads, panel_count(matrix),
                 [&](long panel, int) { pack_panel(matrix, panel, static_cast<const T*>(weight), scales); });
  });
}

// Reads rows back out of the packed layout, so a tied head needs no second copy.
void embed(ThreadPool& threads, const Matrix& matrix, const int32_t* tokens, long count, float* out) {
  with_weight_type(matrix, [&]<class T>(T) {
    parallel_for(threads, count, [&](long row, int) {
      const T* panel = panel_at<T>(matrix, tokens[row] / kPanelWidth);
      const long column = tokens[row] % kPanelWidth;
      for (long k = 0; k < matrix.inputs; k += kLanes) {
        T values[kLanes];
        for (long lane = 0; lane < kLanes; lane++) values[lane] = panel[packed_index<T>(k + lane, column, kPanelWidth)];
        Vec restored = widen(values);
        if (kIsQuantized<T>)
          restored *= scales_of(matrix, tokens[row] / kPanelWidth)[k / kGroup * kPanelWidth + column];
        store_some(out + row * matrix.inputs + k, restored, matrix.inputs - k);
      }
    });
  });
}

}  // namespace
}  // namespace baton
