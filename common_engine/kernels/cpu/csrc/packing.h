// The packed layout of a weight matrix is [panel][num_columns / kPack][kPanelWidth][kPack], padded with zeros.
//
// A panel is two SIMD vectors of outputs, and a matmul reads it once from front to back. In a gated matrix, the first
// vector comes from the gate projection and the second from the same outputs of the up projection. In a quantised
// matrix, each group of columns begins with its kPanelWidth scales, which are floats, bytes for FP4, or the
// words of w4a8.h.
#pragma once

#include "integer_tile.h"
#include "w4a8.h"

namespace baton {
namespace {

constexpr int kPanelWidth = 2 * kLanes;

template <class T>
constexpr bool kIsQuantized = sizeof(T) == 1;
template <class T>
constexpr long kScaleSize = kIsFloat4<T>       ? 1
                            : kIsSame<T, W4A8> ? 2
                                               : sizeof(float);
template <class T>
constexpr long kScaleBytes = kIsQuantized<T> ? kPanelWidth * kScaleSize<T> : 0;

long outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
long num_panels(const Matrix& matrix) { return cdiv(matrix.output_size, outputs_per_panel(matrix)); }
long padded_columns(const Matrix& matrix) {
  return round_up(matrix.num_columns, matrix.dtype == Dtype::w4a8 ? kW4A8GroupSize : kSlab);
}
long num_groups(const Matrix& matrix) { return matrix.group_size ? cdiv(matrix.num_columns, matrix.group_size) : 0; }

template <class T>
long panel_size(const Matrix& matrix) {
  return units<T>(padded_columns(matrix) * kPanelWidth) + num_groups(matrix) * kScaleBytes<T>;
}

template <class Function>
ALWAYS_INLINE auto with_weight_type(const Matrix& matrix, const Function& function) {
  if (matrix.dtype == Dtype::w4a8) return function(W4A8{});
  if (matrix.dtype == Dtype::int4) return function(Int4{});
  if (matrix.dtype == Dtype::nvfp4 || matrix.dtype == Dtype::mxfp4) return function(Float4{});
  return matrix.dtype == Dtype::int8 ? function(int8_t{}) : with_dtype_or_float8(matrix.dtype, function);
}

template <class T>
T* panel_at(const Matrix& matrix, long panel) {
  return static_cast<T*>(matrix.data) + panel * panel_size<T>(matrix);
}

// Returns the index of a value in a [depth / kPack][width][kPack] array of floats or int8.
template <class T>
constexpr long packed_index(long depth, long column, long width) {
  const long term = depth % kPack<T>;
  const long place = kIsInteger<T> ? term % 2 * 2 + term / 2 : term;
  return (depth / kPack<T> * width + column) * kPack<T> + place;
}

// Calls function(scales, weights, first column, columns) for each group of a panel. Plain weights are one group.
template <class T, class Function>
void for_each_group(const Matrix& matrix, long panel, const Function& function) {
  T* next = panel_at<T>(matrix, panel);
  const long size = kIsQuantized<T> ? matrix.group_size : padded_columns(matrix);
  for (long first = 0; first < matrix.num_columns; first += size) {
    T* const weights = next + kScaleBytes<T>;
    function(reinterpret_cast<char*>(next), weights, first, min_long(size, matrix.num_columns - first));
    next = weights + units<T>(size * kPanelWidth);
  }
}

size_t packed_bytes(const Matrix& matrix) {
  return with_weight_type(matrix, [&]<class T>(T) { return num_panels(matrix) * panel_size<T>(matrix) * sizeof(T); });
}

// Returns the kPack<T> values that start at `from`, in the order in which the microkernels take them.
template <class T>
ALWAYS_INLINE auto reorder_terms(const T* from) {
  if constexpr (kIsSame<T, W4A8>) {
    // The first four terms go to the low nibbles, and the last four to the high ones.
    uint32_t word = load<uint32_t>(from);
    word = (word & 0xff0000ff) | (word >> 8 & 0x0000ff00) | (word << 8 & 0x00ff0000);
    return (word & 0xf00ff00f) | (word >> 4 & 0x00f000f0) | (word << 4 & 0x0f000f00);
  } else if constexpr (kHasNibbles<T>) {
    // The even nibbles go to the low half, and the odd ones to the high half.
    uint32_t word = load<uint32_t>(from);
    word = (word & 0xf00ff00f) | (word >> 4 & 0x00f000f0) | (word << 4 & 0x0f000f00);
    return (word & 0xff0000ff) | (word >> 8 & 0x0000ff00) | (word << 8 & 0x00ff0000);
  } else if constexpr (kIsInteger<T>) {
    const uint32_t word = load<uint32_t>(from);
    return (word & 0xff0000ff) | (word >> 8 & 0x0000ff00) | (word << 8 & 0x00ff0000);
  } else if constexpr (kPack<T> == 2) {
    return load<uint32_t>(from);
  } else {
    return *from;
  }
}

// Copies `count` values of one row into a column of a panel.
template <class T>
ALWAYS_INLINE void pack_column(const T* row, long count, T* column) {
  constexpr long kStep = units<T>(kPack<T>);
  const long num_whole = count / kPack<T>;
  for (long i = 0; i < num_whole; i++) store(column + i * kStep * kPanelWidth, reorder_terms(row + i * kStep));
  if (const long rest = count % kPack<T>) {
    T padded[kStep] = {};
    __builtin_memcpy(padded, row + num_whole * kStep, units<T>(rest + kHasNibbles<T>) * sizeof(T));
    if constexpr (kHasNibbles<T>) padded[rest / 2].nibbles &= rest % 2 ? 15 : 0;
    store(column + num_whole * kStep * kPanelWidth, reorder_terms(padded));
  }
}

template <class T>
ALWAYS_INLINE void pack_scale(const char* scales, long index, char* to) {
  if constexpr (kIsSame<T, W4A8>)
    store(to, w4a8_word(load<uint32_t>(scales + index * sizeof(float))));
  else
    __builtin_memcpy(to, scales + index * kScaleSize<T>, kScaleSize<T>);
}

// `rows` holds each row's address. In `rows` and `scales`, the up projection's rows follow the gate projection's.
template <class T>
void pack_panel(const Matrix& matrix, long panel, const void* const* rows, const char* scales) {
  // All the rows are copied this many columns at a time, so that what is written stays in the L1 cache meanwhile.
  constexpr long kColumnsAtOnce = 256;
  __builtin_memset(panel_at<T>(matrix, panel), 0, panel_size<T>(matrix) * sizeof(T));
  const long width = outputs_per_panel(matrix);
  const long groups = num_groups(matrix);
  for_each_group<T>(matrix, panel, [&](char* packed_scales, T* packed, long first, long count) {
    const long group = kIsQuantized<T> ? first / matrix.group_size : 0;
    for (long done = 0; done < count; done += kColumnsAtOnce) {
      for (long column = 0; column < kPanelWidth; column++) {
        const long output = panel * width + (column < width ? column : column - width);
        if (output >= matrix.output_size) continue;
        const long row = output + (column < width ? 0 : matrix.output_size);
        T* const to = packed + units<T>(done * kPanelWidth + column * kPack<T>);
        const T* const from = static_cast<const T*>(rows[row]) + units<T>(first + done);
        pack_column(from, min_long(count - done, kColumnsAtOnce), to);
        if constexpr (kIsQuantized<T>)
          pack_scale<T>(scales, row * groups + group, packed_scales + column * kScaleSize<T>);
      }
    }
  });
}

void pack(ThreadPool& threads, const Matrix& matrix, const void* const* rows, const void* scales) {
  with_weight_type(matrix, [&]<class T>(T) {
    parallel_for(threads, num_panels(matrix),
                 [&](long panel, int) { pack_panel<T>(matrix, panel, rows, static_cast<const char*>(scales)); });
  });
}

template <class T>
void embed_row(const Matrix& matrix, long token, float* out) {
  const long column = token % kPanelWidth;
  for_each_group<T>(matrix, token / kPanelWidth, [&](const char* scales, const T* packed, long first, long count) {
    const float scale = kIsQuantized<T> ? load<float>(scales + column * sizeof(float)) : 1;
    for (long k = 0; k < count; k += kLanes) {
      T values[kLanes];
      for (long lane = 0; lane < kLanes; lane++) values[lane] = packed[packed_index<T>(k + lane, column, kPanelWidth)];
      store_partial(out + first + k, widen(values) * scale, count - k);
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
