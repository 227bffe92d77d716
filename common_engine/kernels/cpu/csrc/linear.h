// Matrix products on packed weights, with the norm fused before, and the bias, the adapters, the
// gate and the residual fused after.
#pragma once

#include "deltas.h"
#include "operands.h"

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

ALWAYS_INLINE Vec silu(Vec x) { return x / (1 + pow2(-maximum(x * kLog2E, splat(-126.f)))); }

struct Job {
  Matrix matrix;
  LinearArgs args;
  const int32_t* sources = nullptr;  // [rows]: which rows of x it takes, if not the first
  const Bank* bank = nullptr;
  const Delta* deltas = nullptr;  // [rows], with a bank
};

// First every tile is prepared, and then every task is run.
template <class T>
class Product {
 public:
  Product(const Job& job, char* scratch, long threads)
      : job_(job),
        scratch_(scratch),
        depth_(padded_columns(job.matrix)),
        panels_(panel_count(job.matrix)),
        panel_size_(panel_size<T>(job.matrix)),
        tiles_(ceil_div(job.args.rows, kTileRows)),
        bands_(ceil_div(tiles_, greater(4, kBandBytes / Operands<T>::bytes(depth_)))),
        sides_(side_panels(threads)) {}

  static long scratch_bytes(const Job& job) {
    return ceil_div(job.args.rows, kTileRows) * Operands<T>::bytes(padded_columns(job.matrix));
  }

  long tiles() const { return tiles_; }
  long tasks() const { return bands_ * panels_ / sides_; }

  void prepare(long tile) const {
    for (long first = first_row(tile), row = first; row < first_row(tile + 1); row++) {
      const float* x = job_.args.x + (job_.sources ? job_.sources[row] : row) * job_.matrix.inputs;
      operands(tile).set(row - first, x, job_.matrix, job_.args);
    }
  }

  void run(long task) const {
    if (sides_ > 1) return multiply_few_rows(task);
    const long band = task / panels_;
    multiply_band(band * tiles_ / bands_, (band + 1) * tiles_ / bands_, task % panels_);
  }

 private:
  // Rows are shared out evenly, because a short last tile would run at a fraction of the speed.
  long first_row(long tile) const { return tile * job_.args.rows / tiles_; }
  Operands<T> operands(long tile) const { return {scratch_ + tile * Operands<T>::bytes(depth_), depth_}; }
  const T* weights_of(long panel) const { return static_cast<const T*>(job_.matrix.data) + panel * panel_size_; }

  void multiply_band(long first_tile, long end_tile, long panel) const {
    const long tiles = end_tile - first_tile, panel_bytes = panel_size_ * sizeof(T);
    const long pace = ceil_div(kStepBytes, tiles), steps = panel_bytes / kStepBytes;
    // Several tiles share the fetching of the next panel, so that memory is busy throughout.
    const char* ahead = reinterpret_cast<const char*>(weights_of(panel));
    ahead += tiles == 1 ? kPrefetchBytes : panel_bytes;
    for (long tile = first_tile; tile < end_tile; tile++, ahead += pace * steps) {
      with_rows(first_row(tile + 1) - first_row(tile),
                [&](auto rows) { multiply<decltype(rows)::value, 1>(tile, panel, 0, ahead, pace); });
    }
  }

  // As many as leave each thread an equal share, or else as divide the matrix.
  long side_panels(long threads) const {
    const long choices[] = {threads, 1};
    for (const long shares : choices)
      for (long sides = job_.args.rows ? most_side_panels(job_.args.rows) : 1; sides > 1; sides--)
        if (panels_ % (sides * shares) == 0) return sides;
    return 1;
  }

  // The panels of a task lie far apart, so that each continues a stream from the task before.
  void multiply_few_rows(long panel) const {
    const char* ahead = reinterpret_cast<const char*>(weights_of(panel)) + kSidePrefetchBytes;
    with_rows<kFewRows>(job_.args.rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value;
      with_rows<most_side_panels(kRows)>(
          sides_, [&](auto panels) { multiply<kRows, decltype(panels)::value>(0, panel, tasks(), ahead, kStepBytes); });
    });
  }

  // Takes `kPanels` panels, each `spacing` after the one before.
  template <int kRows, int kPanels>
  __attribute__((noinline)) void multiply(long tile, long panel, long spacing, const char* ahead, long pace) const {
    Tile<kRows, 2 * kPanels> product;
    const Operands<T> rows = operands(tile);
    const Operand<T>* left = rows.values();
    const T* weights = weights_of(panel);
    const long gap = spacing * panel_size_;
    const auto prefetch = [&](long) __attribute__((always_inline)) {
      UNROLL for (int side = 0; side < kPanels; side++) {
        UNROLL for (long line = 0; line < kStepBytes; line += kCacheLine) {
          const char* const address = ahead + side * gap * sizeof(T) + line;
          kPanels == 1 ? prefetch_to_l2(address) : prefetch_for_one_use(address);
        }
      }
      ahead += pace;
    };
    const auto accumulate = [&](auto& sums, long terms) __attribute__((always_inline)) {
      constexpr long kSlabUnits = units<T>(kSlab * kPanelWidth), kVectorUnits = units<T>(kLanes * kPack<T>);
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
        weights += kScaleBytes;
        UNROLL for (long done = 0; done < kScaleBytes; done += kStepBytes) prefetch(0);
        for (const long group_end = lesser(first + job_.matrix.group, depth_); first < group_end;) {
          const long end = lesser(first + kMostTerms, group_end);
          auto part = blank_tile<kRows, 2 * kPanels>();
          accumulate(part, end - first);
          UNROLL for (int v = 0; v < 2 * kPanels; v++) {
            const Bits words = load<Bits>(scales + v / 2 * gap + v % 2 * sizeof(Vec));
            const Vec scale = Vec(kIsInt4<T> ? words & ~15u : words);
            UNROLL for (int row = 0; row < kRows; row++) {
              Vec sum = __builtin_convertvector(part.sums[row][v], Vec);
              if constexpr (kIsInt4<T>)
                sum = mul_add(__builtin_convertvector(Ints(words & 15), Vec), splat(-rows.total(row, first, end)), sum);
              product.sums[row][v] = mul_add(sum, scale, product.sums[row][v]);
            }
          }
          first = end;
        }
      }
    } else {
      accumulate(product, depth_);
    }
    UNROLL for (int side = 0; side < kPanels; side++) {
      Vec sums[kRows][2];
      UNROLL for (int row = 0; row < kRows; row++) {
        sums[row][0] = product.sums[row][2 * side];
        sums[row][1] = product.sums[row][2 * side + 1];
      }
      finish(sums, tile, kRows, panel + side * spacing);
    }
  }

  template <int kRows, int kVecs>
  static ALWAYS_INLINE auto blank_tile() {
    if constexpr (kIsInteger<T>)
      return IntegerTile<kRows, kVecs>{};
    else
      return Tile<kRows, kVecs>{};
  }

  __attribute__((noinline)) void finish(Vec (*sums)[2], long tile, long rows, long panel) const {
    const long first = first_row(tile);
    for (long row = 0; row < rows && kIsQuantized<T>; row++)
      for (Vec& sum : sums[row]) sum *= kIsInteger<T> ? operands(tile).scale(row) : kWidenedUnit<T>;
    const Matrix& matrix = job_.matrix;
    const long outputs = matrix.outputs, column = panel * outputs_per_panel(matrix), left = outputs - column;
    const long second = column + (matrix.gated ? outputs : kLanes);
    if (job_.bank) add_deltas(sums, job_.deltas + first, rows, *job_.bank, panel, {column, second});
    const auto biased = [&](Vec sum, long index, long count) {
      return matrix.bias ? sum + load_some(matrix.bias + index, count) : sum;
    };
    const auto write = [&](float* out, Vec value, long count) {
      store_some(out, job_.args.add_to_out ? value + load_some(out, count) : value, count);
    };
    for (long row = 0; row < rows; row++) {
      float* out = job_.args.out + (first + row) * outputs + column;
      const Vec low = biased(sums[row][0], column, left);
      if (matrix.gated) {
        write(out, silu(low) * biased(sums[row][1], second, left), left);
      } else {
        write(out, low, left);
        write(out + kLanes, biased(sums[row][1], second, left - kLanes), left - kLanes);
      }
    }
  }

  static constexpr long kStepBytes = units<T>(kPanelWidth * kPack<T>) * sizeof(T);

  Job job_;
  char* scratch_;
  long depth_, panels_, panel_size_, tiles_, bands_, sides_;
};

void run_product(ThreadPool& threads, const Job& job) {
  with_weight_type(job.matrix, [&]<class T>(T) {
    const Product<T> product(job, threads.workspace(Product<T>::scratch_bytes(job)), threads.threads());
    parallel_for(threads, product.tiles(), [&](long tile, int) { product.prepare(tile); });
    parallel_for(threads, product.tasks(), [&](long task, int) { product.run(task); });
  });
}

void linear(ThreadPool& threads, const Matrix& matrix, const LinearArgs& args) { run_product(threads, {matrix, args}); }

}  // namespace
}  // namespace baton
