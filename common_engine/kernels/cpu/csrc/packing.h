// The packed layout of a weight matrix: [panel][inputs / kPack][kPanelWidth][kPack], zero-padded.
//
// A panel is two vectors of outputs, and a product reads it once from front to back. In a gated
// matrix the first vector comes from the gate and the second from the same outputs of up.
#pragma once

#include "tile.h"

namespace baton {
namespace {

constexpr int kPanelWidth = 2 * kLanes;

long outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
long panel_count(const Matrix& matrix) { return ceil_div(matrix.outputs, outputs_per_panel(matrix)); }
long padded_inputs(const Matrix& matrix) { return round_up(matrix.inputs, kSlab); }
long panel_size(const Matrix& matrix) { return padded_inputs(matrix) * kPanelWidth; }

template <class T>
T* panel_at(const Matrix& matrix, long panel) {
  return static_cast<T*>(matrix.data) + panel * panel_size(matrix);
}

// Where a value lies in a [depth / kPack][width][kPack] array.
template <class T>
constexpr long packed_index(long depth, long column, long width) {
  return (depth / kPack<T> * width + column) * kPack<T> + depth % kPack<T>;
}

size_t packed_bytes(const Matrix& matrix) {
  return with_dtype(matrix.dtype, [&](auto type) { return panel_count(matrix) * panel_size(matrix) * sizeof type; });
}

template <class T>
void pack_panel(const Matrix& matrix, long panel, const T* weight, const T* up) {
  T* packed = panel_at<T>(matrix, panel);
  __builtin_memset(packed, 0, panel_size(matrix) * sizeof(T));
  const long width = outputs_per_panel(matrix), inputs = matrix.inputs;
  for (long column = 0; column < kPanelWidth; column++) {
    const long output = panel * width + column % width;
    if (output >= matrix.outputs) continue;
    const T* row = (column < width ? weight : up) + output * inputs;
    for (long k = 0; k < inputs; k++) packed[packed_index<T>(k, column, kPanelWidth)] = row[k];
  }
}

void pack(ThreadPool& threads, const Matrix& matrix, const void* weight, const void* up) {
  with_dtype(matrix.dtype, [&]<class T>(T) {
    parallel_for(threads, panel_count(matrix), [&](long panel, int) {
      pack_panel(matrix, panel, static_cast<const T*>(weight), static_cast<const T*>(up));
    });
  });
}

// Reads rows back out of the packed layout, so a tied head needs no second copy.
void embed(ThreadPool& threads, const Matrix& matrix, const int32_t* tokens, long count, float* out) {
  with_dtype(matrix.dtype, [&]<class T>(T) {
    parallel_for(threads, count, [&](long row, int) {
      const T* panel = panel_at<T>(matrix, tokens[row] / kPanelWidth);
      const long column = tokens[row] % kPanelWidth;
      for (long k = 0; k < matrix.inputs; k += kLanes) {
        T values[kLanes];
        for (long lane = 0; lane < kLanes; lane++) values[lane] = panel[packed_index<T>(k + lane, column, kPanelWidth)];
        store_some(out + row * matrix.inputs + k, widen(values), matrix.inputs - k);
      }
    });
  });
}

}  // namespace
}  // namespace baton
