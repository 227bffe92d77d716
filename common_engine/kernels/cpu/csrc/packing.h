// The packed layout of a weight matrix: [panel][columns / kPack][kPanelWidth][kPack], zero-padded.
//
// A panel is two vectors of outputs, and a product reads it once from front to back. In a gated
// matrix the first vector comes from the gate and the second from the same outputs of up.
// In a quantised one, each group of columns begins with its scales, as floats: [kPanelWidth].
#pragma once

#include "integers.h"

namespace baton {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr long kScaleBytes = kPanelWidth * sizeof(float);

template <class T>
constexpr bool kIsQuantized = sizeof(T) == 1;

long outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
long panel_count(const Matrix& matrix) { return ceil_div(matrix.outputs, outputs_per_panel(matrix)); }
long padded_columns(const Matrix& matrix) { return round_up(matrix.columns, kSlab); }
long group_count(const Matrix& matrix) { return matrix.group ? ceil_div(matrix.columns, matrix.group) : 0; }

template <class T>
long panel_size(const Matrix& matrix) {
  return units<T>(padded_columns(matrix) * kPanelWidth) + group_count(matrix) * kScaleBytes;
}

template <class Function>
ALWAYS_INLINE auto with_weight_type(const Matrix& matrix, const Function& function) {
  if (matrix.dtype == Dtype::int4) return function(Int4{});
  return matrix.dtype == Dtype::int8 ? function(int8_t{}) : with_dtype_or_float8(matrix.dtype, function);
}

template <class T>
T* panel_at(const Matrix& matrix, long panel) {
  return static_cast<T*>(matrix.data) + panel * panel_size<T>(matrix);
}

// Where a value lies in a [depth / kPack][width][kPack] array. For Int4 it counts nibbles.
template <class T>
constexpr long packed_index(long depth, long column, long width) {
  const long term = depth % kPack<T>;
  const long place = kIsInt4<T> ? term % 2 * 4 + term / 2 : kIsInteger<T> ? term % 2 * 2 + term / 2 : term;
  return (depth / kPack<T> * width + column) * kPack<T> + place;
}

// Calls function(scales, weights, first column, columns) for each group of a panel. Plain weights are one group.
template <class T, class Function>
void for_each_group(const Matrix& matrix, long panel, const Function& function) {
  T* next = panel_at<T>(matrix, panel);
  const long size = kIsQuantized<T> ? matrix.group : padded_columns(matrix);
  for (long first = 0; first < matrix.columns; first += size) {
    T* const weights = next + (kIsQuantized<T> ? kScaleBytes : 0);
    function(reinterpret_cast<float*>(next), weights, first, lesser(size, matrix.columns - first));
    next = weights + units<T>(size * kPanelWidth);
  }
}

size_t packed_bytes(const Matrix& matrix) {
  return with_weight_type(matrix, [&]<class T>(T) { return panel_count(matrix) * panel_size<T>(matrix) * sizeof(T); });
}

template <class T>
ALWAYS_INLINE void copy_value(T* to, long to_index, const T* from, long from_index) {
  if constexpr (kIsInt4<T>)
    to[to_index / 2].nibbles |= (from[from_index / 2].nibbles >> from_index % 2 * 4 & 15) << to_index % 2 * 4;
  else
    to[to_index] = from[from_index];
}

// `weight` has the rows of up after those of the gate, and so do `scales`.
template <class T>
void pack_panel(const Matrix& matrix, long panel, const T* weight, const float* scales) {
  __builtin_memset(panel_at<T>(matrix, panel), 0, panel_size<T>(matrix) * sizeof(T));
  const long width = outputs_per_panel(matrix), groups = group_count(matrix);
  const long row_size = units<T>(matrix.columns + kIsInt4<T>);
  for_each_group<T>(matrix, panel, [&](float* own_scales, T* packed, long first, long count) {
    for (long column = 0; column < kPanelWidth; column++) {
      const long output = panel * width + column % width;
      if (output >= matrix.outputs) continue;
      const long row = output + (column < width ? 0 : matrix.outputs);
      for (long k = 0; k < count; k++)
        copy_value(packed, packed_index<T>(k, column, kPanelWidth), weight + row * row_size, first + k);
      if (kIsQuantized<T>) own_scales[column] = scales[row * groups + first / matrix.group];
    }
  });
}

void pack(ThreadPool& threads, const Matrix& matrix, const void* weight, const float* scales) {
  with_weight_type(matrix, [&]<class T>(T) {
    parallel_for(threads, panel_count(matrix),
                 [&](long panel, int) { pack_panel(matrix, panel, static_cast<const T*>(weight), scales); });
  });
}

template <class T>
void embed_row(const Matrix& matrix, long token, float* out) {
  const long column = token % kPanelWidth;
  for_each_group<T>(matrix, token / kPanelWidth, [&](const float* scales, const T* packed, long first, long count) {
    for (long k = 0; k < count; k += kLanes) {
      T values[kLanes];
      for (long lane = 0; lane < kLanes; lane++) values[lane] = packed[packed_index<T>(k + lane, column, kPanelWidth)];
      store_some(out + first + k, kIsQuantized<T> ? widen(values) * scales[column] : widen(values), count - k);
    }
  });
}

// Reads rows back out of the packed layout, so a tied head needs no second copy. They are floats or int8.
void embed(ThreadPool& threads, const Matrix& matrix, const int32_t* tokens, long count, float* out) {
  parallel_for(threads, count, [&](long row, int) {
    const auto read = [&]<class T>(T) { embed_row<T>(matrix, tokens[row], out + row * matrix.inputs); };
    matrix.dtype == Dtype::int8 ? read(int8_t{}) : with_dtype(matrix.dtype, read);
  });
}

}  // namespace
}  // namespace baton
