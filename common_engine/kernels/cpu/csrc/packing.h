// The packed layout of a weight matrix is [panel][num_columns / kPack][kPanelWidth][kPack], padded with zeros.
//
// A panel is two SIMD vectors of outputs, and a matmul reads it once from front to back. In a gated matrix, the first
// vector comes from the gate projection and the second from the same outputs of the up projection. In a quantised
// matrix, each group of columns begins with its kPanelWidth float scales.
#pragma once

#include "integer_tile.h"

namespace baton {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr long kScaleBytes = kPanelWidth * sizeof(float);

template <class T>
constexpr bool kIsQuantized = sizeof(T) == 1;

long outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
long num_panels(const Matrix& matrix) { return cdiv(matrix.output_size, outputs_per_panel(matrix)); }
long padded_columns(const Matrix& matrix) { return round_up(matrix.num_columns, kSlab); }
long num_groups(const Matrix& matrix) { return matrix.group_size ? cdiv(matrix.num_columns, matrix.group_size) : 0; }

template <class T>
long panel_size(const Matrix& matrix) {
  return units<T>(padded_columns(matrix) * kPanelWidth) + num_groups(matrix) * kScaleBytes;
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

// Returns the index of a value in a [depth / kPack][width][kPack] array. For Int4 it counts nibbles.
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
  const long size = kIsQuantized<T> ? matrix.group_size : padded_columns(matrix);
  for (long first = 0; first < matrix.num_columns; first += size) {
    T* const weights = next + (kIsQuantized<T> ? kScaleBytes : 0);
    function(reinterpret_cast<float*>(next), weights, first, min_long(size, matrix.num_columns - first));
    next = weights + units<T>(size * kPanelWidth);
  }
}

size_t packed_bytes(const Matrix& matrix) {
  return with_weight_type(matrix, [&]<class T>(T) { return num_panels(matrix) * panel_size<T>(matrix) * sizeof(T); });
}

template <class T>
ALWAYS_INLINE void copy_value(T* to, long to_index, const T* from, long from_index) {
  if constexpr (kIsInt4<T>)
    to[to_index / 2].nibbles |= (from[from_index / 2].nibbles >> from_index % 2 * 4 & 15) << to_index % 2 * 4;
  else
    to[to_index] = from[from_index];
}

// In `weight` and `scales`, the rows of the up projection follow those of the gate projection.
template <class T>
void pack_panel(const Matrix& matrix, long panel, const T* weight, const float* scales) {
  __builtin_memset(panel_at<T>(matrix, panel), 0, panel_size<T>(matrix) * sizeof(T));
  const long width = outputs_per_panel(matrix);
  const long groups = num_groups(matrix);
  const long row_size = units<T>(matrix.num_columns + kIsInt4<T>);
  for_each_group<T>(matrix, panel, [&](float* packed_scales, T* packed, long first, long count) {
    for (long column = 0; column < kPanelWidth; column++) {
      const long output = panel * width + column % width;
      if (output >= matrix.output_size) continue;
      const long row = output + (column < width ? 0 : matrix.output_size);
      for (long k = 0; k < count; k++)
        copy_value(packed, packed_index<T>(k, column, kPanelWidth), weight + row * row_size, first + k);
      if (kIsQuantized<T>) packed_scales[column] = scales[row * groups + first / matrix.group_size];
    }
  });
}

void pack(ThreadPool& threads, const Matrix& matrix, const void* weight, const float* scales) {
  with_weight_type(matrix, [&]<class T>(T) {
    parallel_for(threads, num_panels(matrix),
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
      store_partial(out + first + k, kIsQuantized<T> ? widen(values) * scales[column] : widen(values), count - k);
    }
  });
}

// Looks up embeddings in the packed layout, so a tied LM head needs no second copy. They must be floats or int8.
void embed(ThreadPool& threads, const Matrix& matrix, const int32_t* tokens, long count, float* out) {
  parallel_for(threads, count, [&](long row, int) {
    const auto read = [&]<class T>(T) { embed_row<T>(matrix, tokens[row], out + row * matrix.input_size); };
    matrix.dtype == Dtype::int8 ? read(int8_t{}) : with_dtype(matrix.dtype, read);
  });
}

}  // namespace
}  // namespace baton
