// Matrix products on packed weights, with the norm fused before and the bias, the gate and the
// residual fused after.
#pragma once

#include "packing.h"

namespace baton {
namespace {

// A band of rows stays in the L2 cache while all the panels pass by it.
constexpr long kBandBytes = 384 << 10;
// How far ahead of a lone tile the weights are requested from memory.
constexpr long kPrefetchBytes = 4096;
// With a row or two, one narrow panel is too thin a stream to keep memory busy, and its few sums
// would each wait for their own last addition. Such a product reads several side by side.
constexpr long most_side_panels(long rows) { return kLanes == 16 ? 1 : lesser(kRegisters / (4 * rows), 4); }
constexpr int kFewRows = kRegisters / 8;
// Nearer than kPrefetchBytes, since these streams are fetched straight into the smallest cache.
constexpr long kSidePrefetchBytes = 1024;

float inverse_rms(const float* row, long size, float epsilon) {
  Vec squares{};
  for (long k = 0; k < size; k += kLanes) {
    const Vec value = load_some(row + k, size - k);
    squares = mul_add(value, value, squares);
  }
  return 1 / __builtin_sqrtf(sum_of(squares) / size + epsilon);
}

ALWAYS_INLINE Vec silu(Vec x) { return x / (1 + pow2(-maximum(x * kLog2E, splat(-126.f)))); }

template <class T>
class Product {
 public:
  Product(ThreadPool& threads, const Matrix& matrix, const LinearArgs& args)
      : threads_(threads),
        matrix_(matrix),
        args_(args),
        tiles_(ceil_div(args.rows, kTileRows)),
        tile_size_(padded_inputs(matrix) * kTileRows),
        operands_(reinterpret_cast<Operand<T>*>(
            threads.workspace(tiles_ * tile_size_ * sizeof(Operand<T>) + args.rows * sizeof(float)))),
        row_scales_(reinterpret_cast<float*>(operands_ + tiles_ * tile_size_)) {}

  void run() const {
    parallel_for(threads_, tiles_, [&](long tile, int) { prepare(tile); });
    if (const long sides = side_panels(); sides > 1) return multiply_few_rows(sides);
    const long tiles_per_band = greater(4, kBandBytes / (tile_size_ * sizeof(Operand<T>)));
    const long bands = ceil_div(tiles_, tiles_per_band), panels = panel_count(matrix_);
    parallel_for(threads_, bands * panels, [&](long task, int) {
      const long band = task / panels;
      multiply_band(band * tiles_ / bands, (band + 1) * tiles_ / bands, task % panels);
    });
  }

 private:
  // Rows are shared out evenly, because a short last tile would run at a fraction of the speed.
  long first_row(long tile) const { return tile * args_.rows / tiles_; }

  void prepare(long tile) const {
    const long inputs = matrix_.inputs, first = first_row(tile), rows = first_row(tile + 1) - first;
    for (long row = 0; row < rows; row++) {
      const float* x = args_.x + (first + row) * inputs;
      const float scale = args_.norm ? inverse_rms(x, inputs, args_.epsilon) : 1;
      const auto values = [&](long k) {
        const Vec value = load_some(x + k, inputs - k);
        return args_.norm ? value * scale * load_some(args_.norm + k, inputs - k) : value;
      };
      const float stretch = kIsQuantized<T> ? choose_scale(first + row, values) : 1;
      for (long k = 0; k < padded_inputs(matrix_); k += kLanes)
        narrow(operands_ + tile * tile_size_ + operand_index(row, k),
               kIsQuantized<T> ? values(k) * stretch : values(k));
    }
  }

  // Returns the factor that makes the row fill the integers' range.
  template <class Values>
  float choose_scale(long row, const Values& values) const {
    Vec largest = splat(1e-30f), poison{};
    for (long k = 0; k < matrix_.inputs; k += kLanes) {
      const Vec value = values(k);
      largest = maximum(Vec(Bits(value) & 0x7fffffff), largest);
      poison += value - value;  // so that a NaN or an infinity spoils the result, as it does in floats
    }
    row_scales_[row] = max_of(largest) / kLargestOperand + sum_of(poison);
    return kLargestOperand / max_of(largest);
  }

  void multiply_band(long first_tile, long end_tile, long panel) const {
    const long tiles = end_tile - first_tile, panel_bytes = panel_size(matrix_) * sizeof(T);
    const long pace = ceil_div(kStepBytes, tiles), steps = panel_bytes / kStepBytes;
    // Several tiles share the fetching of the next panel, so that memory is busy throughout.
    const char* ahead = reinterpret_cast<const char*>(panel_at<T>(matrix_, panel));
    ahead += tiles == 1 ? kPrefetchBytes : panel_bytes;
    for (long tile = first_tile; tile < end_tile; tile++, ahead += pace * steps) {
      with_rows(first_row(tile + 1) - first_row(tile),
                [&](auto rows) { multiply<decltype(rows)::value, 1>(tile, panel, 0, ahead, pace); });
    }
  }

  // As many as leave each thread an equal share, or else as divide the matrix.
  long side_panels() const {
    const long choices[] = {threads_.threads(), 1};
    for (const long shares : choices)
      for (long sides = args_.rows ? most_side_panels(args_.rows) : 1; sides > 1; sides--)
        if (panel_count(matrix_) % (sides * shares) == 0) return sides;
    return 1;
  }

  // The panels of a task lie far apart, so that each continues a stream from the task before.
  void multiply_few_rows(long sides) const {
    const long tasks = panel_count(matrix_) / sides;
    parallel_for(threads_, tasks, [&](long panel, int) {
      const char* ahead = reinterpret_cast<const char*>(panel_at<T>(matrix_, panel)) + kSidePrefetchBytes;
      with_rows<kFewRows>(args_.rows, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        with_rows<most_side_panels(kRows)>(
            sides, [&](auto panels) { multiply<kRows, decltype(panels)::value>(0, panel, tasks, ahead, kStepBytes); });
      });
    });
  }

  // Takes `kPanels` panels, each `spacing` after the one before.
  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(long tile, long panel, long spacing, const char* ahead, long pace) const {
    Tile<kRows, 2 * kPanels> product;
    const Operand<T>* left = operands_ + tile * tile_size_;
    const T* weights = panel_at<T>(matrix_, panel);
    const long gap = spacing * panel_size(matrix_), depth = padded_inputs(matrix_);
    const auto accumulate = [&](auto& sums, long terms) __attribute__((always_inline)) {
      for (const T* end = weights + terms * kPanelWidth; weights < end; weights += kSlab * kPanelWidth) {
        const T* right[2 * kPanels];
        UNROLL for (int v = 0; v < 2 * kPanels; v++) right[v] = weights + v / 2 * gap + v % 2 * kLanes * kPack<T>;
        sums.template accumulate<T>(left, right, kPanelWidth, kSlab, [&](long) {
          UNROLL for (int side = 0; side < kPanels; side++) {
            UNROLL for (long line = 0; line < kStepBytes; line += kCacheLine) {
              const char* const address = ahead + side * gap * sizeof(T) + line;
              kPanels == 1 ? prefetch_to_l2(address) : prefetch_for_one_use(address);
            }
          }
          ahead += pace;
        });
        left += kSlabSize;
      }
    };
    if constexpr (kIsQuantized<T>) {
      const float* scales = scales_of(matrix_, panel);
      for (long first = 0; first < depth; first += kGroup, scales += kPanelWidth) {
        IntegerTile<kRows, 2 * kPanels> group;
        accumulate(group, lesser(kGroup, depth - first));
        UNROLL for (int v = 0; v < 2 * kPanels; v++) {
          const Vec scale = load(scales + v / 2 * gap / sizeof(float) + v % 2 * kLanes);
          UNROLL for (int row = 0; row < kRows; row++) product.sums[row][v] =
              mul_add(__builtin_convertvector(group.sums[row][v], Vec), scale, product.sums[row][v]);
        }
      }
    } else {
      accumulate(product, depth);
    }
    UNROLL for (int side = 0; side < kPanels; side++) {
      Vec sums[kRows][2];
      UNROLL for (int row = 0; row < kRows; row++) {
        sums[row][0] = product.sums[row][2 * side];
        sums[row][1] = product.sums[row][2 * side + 1];
      }
      finish(sums, first_row(tile), kRows, (panel + side * spacing) * outputs_per_panel(matrix_));
    }
  }

  __attribute__((noinline)) void finish(const Vec (*sums)[2], long first, long rows, long column) const {
    const long outputs = matrix_.outputs, left = outputs - column;
    const auto biased = [&](long row, int half, long index, long count) {
      const Vec sum = kIsQuantized<T> ? sums[row][half] * row_scales_[first + row] : sums[row][half];
      return matrix_.bias ? sum + load_some(matrix_.bias + index, count) : sum;
    };
    const auto write = [&](float* out, Vec value, long count) {
      store_some(out, args_.add_to_out ? value + load_some(out, count) : value, count);
    };
    for (long row = 0; row < rows; row++) {
      float* out = args_.out + (first + row) * outputs + column;
      const Vec low = biased(row, 0, column, left);
      if (matrix_.gated) {
        write(out, silu(low) * biased(row, 1, outputs + column, left), left);
      } else {
        write(out, low, left);
        write(out + kLanes, biased(row, 1, column + kLanes, left - kLanes), left - kLanes);
      }
    }
  }

  static constexpr long kStepBytes = kPanelWidth * kPack<T> * sizeof(T);

  ThreadPool& threads_;
  const Matrix matrix_;
  const LinearArgs args_;
  const long tiles_, tile_size_;
  Operand<T>* const operands_;
  float* const row_scales_;  // for int8
};

void linear(ThreadPool& threads, const Matrix& matrix, const LinearArgs& args) {
  with_weight_type(matrix, [&]<class T>(T) { Product<T>(threads, matrix, args).run(); });
}

}  // namespace
}  // namespace baton
