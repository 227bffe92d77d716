// Matmul on packed weights. The RMS norm is fused into its prologue, and LoRA, the bias, the activation and the
// residual into its epilogue.
#pragma once

#include "activations.h"
#include "lora_expand.h"

namespace baton {
namespace {

// A band is a group of row tiles that stays in the L2 cache while all the panels pass by it.
constexpr long kBandBytes = 384 << 10;
// When a band has only one tile, the weights are prefetched this far ahead.
constexpr long kPrefetchBytes = 4096;
// With a row or two, reading one narrow panel cannot saturate memory bandwidth, and its few accumulators would stall on
// the latency of their additions. So such a matmul reads several panels in parallel.
constexpr long max_parallel_panels(long rows) { return kLanes == 16 ? 1 : min_long(kRegisters / (4 * rows), 4); }
constexpr int kFewRows = kRegisters / 8;
// This is less than kPrefetchBytes, because parallel panels are prefetched straight into the L1 cache.
constexpr long kParallelPrefetchBytes = 1024;

struct MatmulProblem {
  Matrix matrix;
  LinearArgs args;
  const int32_t* input_rows = nullptr;  // [rows]: the rows of x to gather; null for the first `rows` of them
  const LoRASlots* lora = nullptr;
  const LoRAExpandArgs* lora_rows = nullptr;  // [rows], if `lora` is set
  const float* row_scales = nullptr;          // [rows]: a factor of each row's input; may be null
  long x_stride = 0, out_stride = 0;          // These are 0 if the rows are contiguous.
};

// One matmul, in two parallel phases: `prepare` packs each tile of rows, and then `run` computes each task.
template <class T>
class Matmul {
 public:
  Matmul(const MatmulProblem& problem, char* scratch, long threads)
      : problem_(problem),
        scratch_(scratch),
        depth_(padded_columns(problem.matrix)),
        panels_(num_panels(problem.matrix)),
        panel_size_(panel_size<T>(problem.matrix)),
        tiles_(cdiv(problem.args.rows, kTileRows)),
        bands_(cdiv(tiles_, max_long(4, kBandBytes / PackedActivations<T>::bytes(depth_)))),
        parallel_panels_(choose_parallel_panels(threads)) {}

  static long scratch_bytes(const MatmulProblem& problem) {
    return cdiv(problem.args.rows, kTileRows) * PackedActivations<T>::bytes(padded_columns(problem.matrix));
  }

  long tiles() const { return tiles_; }
  long tasks() const { return bands_ * panels_ / parallel_panels_; }

  void prepare(long tile) const {
    const long x_stride = problem_.x_stride ? problem_.x_stride : problem_.matrix.input_size;
    for (long first = first_row(tile), row = first; row < first_row(tile + 1); row++) {
      const float* x = problem_.args.x + (problem_.input_rows ? problem_.input_rows[row] : row) * x_stride;
      operands(tile).set(row - first, x, problem_.matrix, problem_.args);
    }
  }

  void run(long task) const {
    if (parallel_panels_ > 1) return multiply_few_rows(task);
    const long band = task / panels_;
    multiply_band(band * tiles_ / bands_, (band + 1) * tiles_ / bands_, task % panels_);
  }

 private:
  // Rows are divided evenly among the tiles, because a short last tile would run at a fraction of the speed.
  long first_row(long tile) const { return tile * problem_.args.rows / tiles_; }
  PackedActivations<T> operands(long tile) const {
    return {scratch_ + tile * PackedActivations<T>::bytes(depth_), depth_};
  }
  const T* weights_of(long panel) const { return static_cast<const T*>(problem_.matrix.data) + panel * panel_size_; }

  void multiply_band(long first_tile, long end_tile, long panel) const {
    const long tiles = end_tile - first_tile;
    const long panel_bytes = panel_size_ * sizeof(T);
    const long prefetch_stride = cdiv(kStepBytes, tiles);
    const long steps = panel_bytes / kStepBytes;
    // Several tiles share the fetching of the next panel, so that memory is busy throughout.
    const char* prefetch_ptr = reinterpret_cast<const char*>(weights_of(panel));
    prefetch_ptr += tiles == 1 ? kPrefetchBytes : panel_bytes;
    for (long tile = first_tile; tile < end_tile; tile++, prefetch_ptr += prefetch_stride * steps) {
      with_rows(first_row(tile + 1) - first_row(tile),
                [&](auto rows) { multiply<decltype(rows)::value, 1>(tile, panel, 0, prefetch_ptr, prefetch_stride); });
    }
  }

  // Prefers the largest number that gives every thread equal work, and otherwise the largest that divides the panels.
  long choose_parallel_panels(long threads) const {
    const long choices[] = {threads, 1};
    for (const long shares : choices)
      for (long parallel_panels = problem_.args.rows ? max_parallel_panels(problem_.args.rows) : 1; parallel_panels > 1;
           parallel_panels--)
        if (panels_ % (parallel_panels * shares) == 0) return parallel_panels;
    return 1;
  }

  // The panels of a task lie far apart, so that each continues a sequential read from the previous task.
  void multiply_few_rows(long panel) const {
    const char* prefetch_ptr = reinterpret_cast<const char*>(weights_of(panel)) + kParallelPrefetchBytes;
    with_rows<kFewRows>(problem_.args.rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value;
      with_rows<max_parallel_panels(kRows)>(parallel_panels_, [&](auto panels) {
        multiply<kRows, decltype(panels)::value>(0, panel, tasks(), prefetch_ptr, kStepBytes);
      });
    });
  }

  // Multiplies one tile of rows by `kPanels` panels, each of which is `spacing` panels after the one before.
  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(long tile, long panel, long spacing, const char* prefetch_ptr,
                                          long prefetch_stride) const {
    Tile<kRows, 2 * kPanels> acc;
    const PackedActivations<T> rows = operands(tile);
    const Operand<T>* left = rows.values();
    const T* weights = weights_of(panel);
    const long gap = spacing * panel_size_;
    const auto prefetch = [&](long) __attribute__((always_inline)) {
      UNROLL for (int side = 0; side < kPanels; side++) {
        UNROLL for (long line = 0; line < kStepBytes; line += kCacheLine) {
          const char* const address = prefetch_ptr + side * gap * sizeof(T) + line;
          kPanels == 1 ? prefetch_to_l2(address) : prefetch_for_one_use(address);
        }
      }
      prefetch_ptr += prefetch_stride;
    };
    const auto accumulate = [&](auto& sums, long terms) __attribute__((always_inline)) {
      constexpr long kSlabUnits = units<T>(kSlab * kPanelWidth);
      constexpr long kVectorUnits = units<T>(kLanes * kPack<T>);
      for (const T* end = weights + terms / kSlab * kSlabUnits; weights < end; weights += kSlabUnits) {
        const T* right[2 * kPanels];
        UNROLL for (int v = 0; v < 2 * kPanels; v++) right[v] = weights + v / 2 * gap + v % 2 * kVectorUnits;
        sums.template accumulate<T>(left, right, kPanelWidth, kSlab, prefetch);
        left += kSlabSize;
      }
    };
    if constexpr (kIsQuantized<T>) {
      for (long first = 0; first < depth_;) {
        const T* const scales = weights;
        weights += kScaleBytes<T>;
        UNROLL for (long done = 0; done < kScaleBytes<T>; done += kStepBytes) prefetch(0);
        // FP4's scales are shorter than the step that has just been prefetched.
        if constexpr (kIsFloat4<T>) prefetch_ptr -= prefetch_stride - prefetch_stride * kScaleBytes<T> / kStepBytes;
        for (const long group_end = min_long(first + problem_.matrix.group_size, depth_); first < group_end;) {
          const long end = min_long(first + kMaxIntegerTerms, group_end);
          auto part = zero_tile<kRows, 2 * kPanels>();
          accumulate(part, end - first);
          UNROLL for (int v = 0; v < 2 * kPanels; v++) {
            const Bits words = load_scales(scales + v / 2 * gap + v % 2 * kLanes * kScaleSize<T>);
            const Vec scale = Vec(kIsInt4<T> ? words & ~15u : words);
            UNROLL for (int row = 0; row < kRows; row++) {
              Vec sum = __builtin_convertvector(part.sums[row][v], Vec);
              if constexpr (kIsInt4<T>)
                sum = mul_add(__builtin_convertvector(Ints(words & 15), Vec),
                              broadcast(-rows.range_sum(row, first, end)), sum);
              acc.sums[row][v] = mul_add(sum, scale, acc.sums[row][v]);
            }
          }
          first = end;
        }
      }
    } else {
      accumulate(acc, depth_);
    }
    UNROLL for (int side = 0; side < kPanels; side++) {
      Vec sums[kRows][2];
      UNROLL for (int row = 0; row < kRows; row++) {
        sums[row][0] = acc.sums[row][2 * side];
        sums[row][1] = acc.sums[row][2 * side + 1];
      }
      finish(sums, tile, kRows, panel + side * spacing);
    }
  }

  // Returns the bits of a vector of float scales. Those of nvfp4 are too small by kWidenScale<Float8>.
  ALWAYS_INLINE Bits load_scales(const T* from) const {
    if constexpr (!kIsFloat4<T>) return load<Bits>(from);
    if (problem_.matrix.dtype == Dtype::nvfp4) return Bits(widen(reinterpret_cast<const Float8*>(from)));
    return zero_extend(from) << 23;
  }

  template <int kRows, int kVecs>
  static ALWAYS_INLINE auto zero_tile() {
    if constexpr (kIsInteger<T>)
      return IntegerTile<kRows, kVecs>{};
    else
      return Tile<kRows, kVecs>{};
  }

  // The epilogue applies the activation scale, LoRA, the bias and the activation, and stores or adds to the output.
  __attribute__((noinline)) void finish(Vec (*sums)[2], long tile, long rows, long panel) const {
    const long first = first_row(tile);
    for (long row = 0; row < rows && kIsQuantized<T>; row++)
      for (Vec& sum : sums[row]) sum *= kIsInteger<T> ? operands(tile).scale(row) : kWidenScale<T>;
    for (long row = 0; row < rows && problem_.row_scales; row++)
      for (Vec& sum : sums[row]) sum *= problem_.row_scales[first + row];
    const Matrix& matrix = problem_.matrix;
    const long output_size = matrix.output_size;
    const long column = panel * outputs_per_panel(matrix);
    const long left = output_size - column;
    const long second = column + (matrix.gated ? output_size : kLanes);
    if constexpr (kIsFloat4<T>) {
      // The weights were doubled to make them integers.
      const float factor = matrix.dtype == Dtype::nvfp4 ? kWidenScale<Float8> / 2 : 0.5f;
      const Vec low_scales = load_partial(matrix.output_scales + column, left) * factor;
      const Vec high_scales = load_partial(matrix.output_scales + second, matrix.gated ? left : left - kLanes) * factor;
      for (long row = 0; row < rows; row++) {
        sums[row][0] *= low_scales;
        sums[row][1] *= high_scales;
      }
    }
    if (problem_.lora) add_lora(sums, problem_.lora_rows + first, rows, *problem_.lora, panel, {column, second});
    const auto biased = [&](Vec sum, long index, long count) {
      return matrix.bias ? sum + load_partial(matrix.bias + index, count) : sum;
    };
    const auto write = [&](float* out, Vec value, Vec up, long count) {
      store_or_add(out, apply(matrix.activation, value, up), count, problem_.args.add_to_out);
    };
    const long out_stride = problem_.out_stride ? problem_.out_stride : output_size;
    for (long row = 0; row < rows; row++) {
      float* out = problem_.args.out + (first + row) * out_stride + column;
      const Vec low = biased(sums[row][0], column, left);
      if (matrix.gated) {
        write(out, low, biased(sums[row][1], second, left), left);
      } else {
        write(out, low, broadcast(1), left);
        write(out + kLanes, biased(sums[row][1], second, left - kLanes), broadcast(1), left - kLanes);
      }
    }
  }

  static constexpr long kStepBytes = units<T>(kPanelWidth * kPack<T>) * sizeof(T);

  MatmulProblem problem_;
  char* scratch_;
  long depth_, panels_, panel_size_, tiles_, bands_, parallel_panels_;
};

void run_matmul(ThreadPool& threads, const MatmulProblem& problem) {
  with_weight_type(problem.matrix, [&]<class T>(T) {
    const Matmul<T> matmul(problem, threads.workspace(Matmul<T>::scratch_bytes(problem)), threads.threads());
    parallel_for(threads, matmul.tiles(), [&](long tile, int) { matmul.prepare(tile); });
    parallel_for(threads, matmul.tasks(), [&](long task, int) { matmul.run(task); });
  });
}

void linear(ThreadPool& threads, const Matrix& matrix, const LinearArgs& args) { run_matmul(threads, {matrix, args}); }

}  // namespace
}  // namespace baton
