// What the matmul's microkernels have in common. Each multiplies one tile of rows by panels of one type of weight:
//
//   using Weight = ...;
//   static constexpr long kMaxRows;                   the rows of a full tile
//   static constexpr long max_panels(long rows);      how many panels it can take at once
//   static long tile_bytes(long depth);               the size of a tile's packed activations
//   static void pack_row(char* tile, long row, const InputRow&);
//   static void multiply(const TileTask&);
#pragma once

#include "epilogue.h"

namespace baton {
namespace {

// One row of a matmul's input, with the RMS norm fused in. It is padded with zeros.
class InputRow {
 public:
  InputRow(const float* x, const Matrix& matrix, const LinearArgs& args)
      : x_(x),
        norm_(args.norm),
        perm_(matrix.perm),
        size_(matrix.input_size),
        num_columns_(matrix.num_columns),
        depth_(padded_columns(matrix)),
        factor_(args.norm ? inverse_rms(x, size_, args.eps) : 1) {}

  long depth() const { return depth_; }

  // Returns the inputs of the weight's columns from `k` on.
  ALWAYS_INLINE Vec at(long k) const { return perm_ ? reordered(k) : in_order(k); }

  // Stores the scale of the row in int16, and returns its inverse, which maps the row onto that range.
  float choose_int16_scale(float& scale) const {
    Vec largest = broadcast(1e-30f);
    Vec nan_if_not_finite{};
    for (long k = 0; k < size_; k += kLanes) {
      const Vec value = in_order(k);
      largest = maximum(absolute(value), largest);
      nan_if_not_finite += value - value;  // A NaN or an infinity must reach the result, as it does in floats.
    }
    scale = max_of(largest) / kMaxInt16 + sum_of(nan_if_not_finite);
    return kMaxInt16 / max_of(largest);
  }

 private:
  ALWAYS_INLINE Vec in_order(long k) const {
    const Vec value = load_partial(x_ + k, size_ - k);
    return norm_ ? value * factor_ * load_partial(norm_ + k, size_ - k) : value;
  }

  Vec reordered(long k) const {
    Vec picked{};
    for (long lane = 0; lane < min_long(kLanes, num_columns_ - k); lane++) {
      const long input = perm_[k + lane];
      picked[lane] = norm_ ? x_[input] * factor_ * norm_[input] : x_[input];
    }
    return picked;
  }

  const float *x_, *norm_;
  const int32_t* perm_;
  long size_, num_columns_, depth_;
  float factor_;
};

// Stores the lowest byte of each lane.
ALWAYS_INLINE void store_bytes(int8_t* to, Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // GCC would convert the lanes one by one.
  const __m256i bytes = __m256i(values & 255);
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
  store(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
#else
  store(to, __builtin_convertvector(values, Bytes));
#endif
}

// Instructions for bytes take an int16 activation as 256 * high + low, with both signed. This stores those two for
// kLanes terms, each four in the order 0, 2, 1, 3 that int8 weights have.
ALWAYS_INLINE void store_split_int16(int8_t* high, int8_t* low, Vec value) {
  const Ints rounded = round_to_ints(value);
  Ints reordered;
  UNROLL for (int lane = 0; lane < kLanes; lane++) reordered[lane] =
      rounded[lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2];
  store_bytes(high, (reordered + 128) >> 8);
  store_bytes(low, reordered);
}

// A panel's weights for kPack terms take this many bytes.
template <class T>
constexpr long kStepBytes = units<T>(kPanelWidth * kPack<T>) * sizeof(T);

// One tile of rows, times `num_panels` panels that lie `panel_spacing` apart.
struct TileTask {
  const MatmulProblem& problem;
  char* activations;
  long depth, first_row, rows;
  long panel, num_panels, panel_spacing;
  const char* weights;  // those of the first panel
  long spacing_bytes;
  // For every kStepBytes that it reads, the microkernel prefetches here, and moves on by the stride.
  const char* prefetch_ptr;
  long prefetch_stride;
};

// Reads a task's panels side by side from front to back, and prefetches in step with that.
template <class T, int kPanels>
class PanelReader {
 public:
  explicit PanelReader(const TileTask& task)
      : next_(task.weights),
        spacing_(task.spacing_bytes),
        prefetch_ptr_(task.prefetch_ptr),
        prefetch_stride_(task.prefetch_stride) {}

  // Returns where vector `v` of all the panels' 2 * kPanels lies, if each has `bytes` at the current place.
  ALWAYS_INLINE const T* vector(int v, long bytes = sizeof(Vec)) const {
    return reinterpret_cast<const T*>(next_ + v / 2 * spacing_ + v % 2 * bytes);
  }

  ALWAYS_INLINE void skip(long bytes) { next_ += bytes; }

  template <long kBytes = kStepBytes<T>>
  ALWAYS_INLINE void prefetch() {
    UNROLL for (int side = 0; side < kPanels; side++) {
      UNROLL for (long line = 0; line < kBytes; line += kCacheLine) {
        const char* const address = prefetch_ptr_ + side * spacing_ + line;
        kPanels == 1 ? prefetch_to_l2(address) : prefetch_for_one_use(address);
      }
    }
    prefetch_ptr_ += prefetch_stride_ * kBytes / kStepBytes<T>;
  }

 private:
  const char* next_;
  long spacing_;
  const char* prefetch_ptr_;
  long prefetch_stride_;
};

// With a row or two, reading one narrow panel cannot saturate memory bandwidth, and its few accumulators would stall on
// the latency of their additions. So the microkernels that work in vector registers then take several panels at once.
constexpr long panels_in_registers(long rows) {
  return kLanes == 16 ? 1 : max_long(1, min_long(kRegisters / (4 * rows), 4));
}

// Calls Kernel::multiply_fixed<rows, panels>(task), with the task's sizes as constants.
template <class Kernel>
void multiply_with_fixed_sizes(const TileTask& task) {
  with_rows(task.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    with_rows<Kernel::max_panels(kRows)>(
        task.num_panels, [&](auto panels) { Kernel::template multiply_fixed<kRows, decltype(panels)::value>(task); });
  });
}

// Runs the epilogue of each of a task's panels, on the sums times their row's `factor(row)`.
template <int kRows, int kVecs, class Factor>
ALWAYS_INLINE void finish_panels(const TileTask& task, const Vec (&sums)[kRows][kVecs], const Factor& factor) {
  UNROLL for (int side = 0; side < kVecs / 2; side++) {
    Vec scaled[kRows][2];
    UNROLL for (int row = 0; row < kRows; row++) {
      scaled[row][0] = sums[row][2 * side] * factor(row);
      scaled[row][1] = sums[row][2 * side + 1] * factor(row);
    }
    run_epilogue(task.problem, scaled, task.first_row, kRows, task.panel + side * task.panel_spacing);
  }
}

}  // namespace
}  // namespace baton
