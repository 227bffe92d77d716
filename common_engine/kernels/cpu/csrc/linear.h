// Matmul on packed weights: chooses a microkernel, and divides the work among the threads.
#pragma once

#include "amx_microkernels.h"
#include "byte_microkernels.h"
#include "vector_microkernel.h"

namespace baton {
namespace {

// A band is a group of row tiles that stays in the L2 cache while all the panels pass by it.
constexpr long kBandBytes = 384 << 10;
// When a band has only one tile, the weights are prefetched this far ahead.
constexpr long kPrefetchBytes = 4096;
// This is less than kPrefetchBytes, because parallel panels are prefetched straight into the L1 cache.
constexpr long kParallelPrefetchBytes = 1024;

// One matmul, in two parallel phases: `prepare` packs each tile of rows, and then `run` computes each task.
template <class Microkernel>
class Matmul {
 public:
  Matmul(const MatmulProblem& problem, char* scratch, long threads)
      : problem_(problem),
        scratch_(scratch),
        depth_(padded_columns(problem.matrix)),
        panels_(num_panels(problem.matrix)),
        panel_bytes_(panel_size<Weight>(problem.matrix) * sizeof(Weight)),
        tiles_(cdiv(problem.args.rows, Microkernel::kMaxRows)),
        bands_(choose_bands(threads)),
        parallel_panels_(choose_parallel_panels(threads)) {}

  static long scratch_bytes(const MatmulProblem& problem) {
    return cdiv(problem.args.rows, Microkernel::kMaxRows) * Microkernel::tile_bytes(padded_columns(problem.matrix));
  }

  long tiles() const { return tiles_; }
  long tasks() const { return bands_ * panels_ / parallel_panels_; }

  void prepare(long tile) const {
    const long x_stride = problem_.x_stride ? problem_.x_stride : problem_.matrix.input_size;
    for (long first = first_row(tile), end = first_row(tile + 1), row = first; row < end; row++) {
      const float* x = problem_.args.x + (problem_.input_rows ? problem_.input_rows[row] : row) * x_stride;
      Microkernel::pack_row(activations(tile), row - first, InputRow(x, problem_.matrix, problem_.args));
    }
  }

  void run(long task) const {
    // The panels of a task lie far apart, so that each continues a sequential read from the previous task.
    if (parallel_panels_ > 1) return multiply(0, task, kParallelPrefetchBytes, kStepBytes<Weight>);
    const long band = task / panels_;
    const long first_tile = band * tiles_ / bands_;
    const long tiles = (band + 1) * tiles_ / bands_ - first_tile;
    if (tiles == 1) return multiply(first_tile, task % panels_, kPrefetchBytes, kStepBytes<Weight>);
    // Several tiles share the fetching of the next panel, so that memory is busy throughout.
    const long prefetch_stride = cdiv(kStepBytes<Weight>, tiles);
    const long bytes_per_tile = prefetch_stride * (panel_bytes_ / kStepBytes<Weight>);
    for (long i = 0; i < tiles; i++)
      multiply(first_tile + i, task % panels_, panel_bytes_ + i * bytes_per_tile, prefetch_stride);
  }

 private:
  using Weight = typename Microkernel::Weight;

  // Rows are divided evenly among the tiles, because a short last tile would run at a fraction of the speed.
  long first_row(long tile) const { return tile * problem_.args.rows / tiles_; }
  char* activations(long tile) const { return scratch_ + tile * Microkernel::tile_bytes(depth_); }

  // A matrix with too few panels for all the threads is cut into more bands than the cache needs.
  long choose_bands(long threads) const {
    const long for_cache = cdiv(tiles_, max_long(4, kBandBytes / Microkernel::tile_bytes(depth_)));
    const long for_threads = min_long(tiles_, cdiv(kTasksPerThread * threads, panels_));
    return max_long(for_cache, for_threads);
  }

  // Prefers the largest number that gives every thread equal work, and otherwise the largest that divides the panels
  // and leaves several tasks for each thread.
  long choose_parallel_panels(long threads) const {
    const long most = tiles_ == 1 ? Microkernel::max_panels(problem_.args.rows) : 1;
    for (long count = most; count > 1; count--)
      if (panels_ % (count * threads) == 0) return count;
    for (long count = most; count > 1; count--)
      if (panels_ % count == 0 && panels_ / count >= kTasksPerThread * threads) return count;
    return 1;
  }

  // The prefetches start `prefetch_offset` bytes after the panel does.
  void multiply(long tile, long panel, long prefetch_offset, long prefetch_stride) const {
    const char* const weights = static_cast<const char*>(problem_.matrix.data) + panel * panel_bytes_;
    const long first = first_row(tile);
    const long panel_spacing = panels_ / parallel_panels_;
    prefetch_outputs(problem_, first, first_row(tile + 1) - first, panel);
    Microkernel::multiply({.problem = problem_,
                           .activations = activations(tile),
                           .depth = depth_,
                           .first_row = first,
                           .rows = first_row(tile + 1) - first,
                           .panel = panel,
                           .num_panels = parallel_panels_,
                           .panel_spacing = panel_spacing,
                           .weights = weights,
                           .spacing_bytes = panel_spacing * panel_bytes_,
                           .prefetch_ptr = weights + prefetch_offset,
                           .prefetch_stride = prefetch_stride});
  }

  MatmulProblem problem_;
  char* scratch_;
  long depth_, panels_, panel_bytes_, tiles_, bands_, parallel_panels_;
};

template <class Microkernel>
bool suits_all(const MatmulProblem* problems, long count) {
  for (long i = 0; i < count; i++)
    if (!Microkernel::suits(problems[i])) return false;
  return true;
}

// Calls function(microkernel) with the fastest one for these matmuls, whose weights have one dtype.
template <class Function>
void with_microkernel(const MatmulProblem* problems, long count, const Function& function) {
#if defined(BATON_AMX)
  const Dtype dtype = problems->matrix.dtype;
  if (dtype == Dtype::bfloat16 && suits_all<AmxBFloat16Microkernel>(problems, count))
    return function(AmxBFloat16Microkernel{});
  if (dtype == Dtype::int8 && suits_all<AmxInt8Microkernel>(problems, count)) return function(AmxInt8Microkernel{});
#endif
  with_weight_type(problems->matrix, [&]<class T>(T) {
    if constexpr (kIsSame<T, W4A8>)
      function(W4A8Microkernel{});
#if defined(__ARM_FEATURE_DOTPROD)
    else if constexpr (kIsSame<T, int8_t>)
      function(SplitInt16Microkernel{});
#endif
    else
      function(VectorMicrokernel<T>{});
  });
}

void run_matmul(ThreadPool& threads, const MatmulProblem& problem) {
  with_microkernel(&problem, 1, [&]<class Microkernel>(Microkernel) {
    char* const scratch = threads.workspace(Matmul<Microkernel>::scratch_bytes(problem));
    const Matmul<Microkernel> matmul(problem, scratch, threads.active_threads());
    parallel_for(threads, matmul.tiles(), [&](long tile, int) { matmul.prepare(tile); });
    parallel_for(threads, matmul.tasks(), [&](long task, int) { matmul.run(task); });
  });
}

void linear(ThreadPool& threads, const Matrix& matrix, const LinearArgs& args) { run_matmul(threads, {matrix, args}); }

}  // namespace
}  // namespace baton
