// The microkernels for AMX, whose eight tile registers each hold 16 rows of 64 bytes.
//
// The packed weights already have the layout that its right operand needs. A row's sums depend on no other row, so the
// rows that a short tile leaves unwritten do no harm.
#pragma once

#include "byte_tile.h"
#include "microkernel.h"

namespace baton {
namespace {

#if defined(BATON_AMX)

constexpr long kAmxRows = 16;
constexpr long kAmxRowBytes = 64;
constexpr long kAmxTileBytes = kAmxRows * kAmxRowBytes;

// GCC does not know that the tile instructions read and write memory.
ALWAYS_INLINE void memory_barrier(const void* pointer) { asm volatile("" : : "r"(pointer) : "memory"); }

// Gives all the registers their full size. This is done for each task, because torch may use them on the same thread.
class AmxScope {
 public:
  AmxScope() {
    struct alignas(kCacheLine) Config {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Config config{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    memory_barrier(&config);
    _tile_loadconfig(&config);
  }
  ~AmxScope() { _tile_release(); }
};

// Loads a panel's next 16 steps into registers 6 and 7, and moves on.
template <class T>
ALWAYS_INLINE void load_weights(PanelReader<T, 1>& weights) {
  _tile_loadd(6, weights.vector(0), kStepBytes<T>);
  _tile_loadd(7, weights.vector(1), kStepBytes<T>);
  UNROLL for (long step = 0; step < kAmxRows; step++) weights.prefetch();
  weights.skip(kAmxRows * kStepBytes<T>);
}

// Registers 0 to 3 hold the sums of up to 32 rows, and 4 and 5 their activations, which are packed as [depth / 32][32
// rows][32].
struct AmxBFloat16Microkernel {
  using Weight = BFloat16;
  static constexpr long kMaxRows = 2 * kAmxRows;
  static constexpr long kTerms = kAmxRowBytes / sizeof(BFloat16);

  // It rounds differently from the vector microkernel, so the choice must not depend on the number of rows.
  static bool suits(const MatmulProblem& problem) { return padded_columns(problem.matrix) % kTerms == 0; }

  static constexpr long max_panels(long) { return 1; }
  static long tile_bytes(long depth) { return kMaxRows * depth * sizeof(BFloat16); }

  static void pack_row(char* tile, long row, const InputRow input) {
    BFloat16* const first = reinterpret_cast<BFloat16*>(tile) + row * kTerms;
    for (long k = 0; k < input.depth(); k += kLanes)
      narrow(first + k / kTerms * kTerms * kMaxRows + k % kTerms, input.at(k));
  }

  static void multiply(const TileTask& task) {
    const AmxScope scope;
    const bool has_second_half = task.rows > kAmxRows;
    PanelReader<BFloat16, 1> weights(task);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    const char* const end = task.activations + tile_bytes(task.depth);
    for (const char* left = task.activations; left < end; left += 2 * kAmxTileBytes) {
      load_weights(weights);
      _tile_loadd(4, left, kAmxRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      if (!has_second_half) continue;
      _tile_loadd(5, left + kAmxTileBytes, kAmxRowBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    Vec sums[kMaxRows][2];
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
    _tile_stored(2, &sums[kAmxRows][0], sizeof sums[0]);
    _tile_stored(3, &sums[kAmxRows][1], sizeof sums[0]);
    memory_barrier(sums);
    run_epilogue(task.problem, sums, task.first_row, task.rows, task.panel);
  }
};

// The activations are int16, as in the vector microkernel, whose result this gives bit for bit. Registers 4 and 5 hold
// their high and low bytes, and 0 to 3 the sums of those. They are packed as [depth / 64][2][16 rows][64], followed by
// each row's scale.
struct AmxInt8Microkernel {
  using Weight = int8_t;
  static constexpr long kMaxRows = kAmxRows;
  static constexpr long kTerms = kAmxRowBytes;
  // With fewer rows than this, the vector units keep up with memory.
  static constexpr long kMinRows = 4;

  static bool suits(const MatmulProblem& problem) {
    const Matrix& matrix = problem.matrix;
    return problem.args.rows >= kMinRows && padded_columns(matrix) % kTerms == 0 && matrix.group_size % kTerms == 0;
  }

  static constexpr long max_panels(long) { return 1; }
  static long tile_bytes(long depth) { return kAmxRows * (2 * depth + sizeof(float)); }

  static void pack_row(char* tile, long row, const InputRow input) {
    const float inverse_scale = input.choose_int16_scale(row_scales(tile, input.depth())[row]);
    for (long k = 0; k < input.depth(); k += kLanes) {
      int8_t* const high = reinterpret_cast<int8_t*>(tile) + k / kTerms * 2 * kAmxTileBytes + row * kTerms + k % kTerms;
      store_split_int16(high, high + kAmxTileBytes, input.at(k) * inverse_scale);
    }
  }

  static void multiply(const TileTask& task) {
    const AmxScope scope;
    const long group_size = task.problem.matrix.group_size;
    PanelReader<int8_t, 1> weights(task);
    Vec acc[kAmxRows][2] = {};
    for (long group_start = 0; group_start < task.depth; group_start += group_size) {
      const Vec scales[] = {load(weights.vector(0)), load(weights.vector(1))};
      weights.prefetch<kScaleBytes<int8_t>>();
      weights.skip(kScaleBytes<int8_t>);
      const long group_end = min_long(group_start + group_size, task.depth);
      for (long first = group_start; first < group_end; first += kMaxIntegerTerms) {
        Ints sums[kAmxRows][4];
        multiply_terms(task.activations, weights, first, min_long(first + kMaxIntegerTerms, group_end), sums);
        for (long row = 0; row < task.rows; row++) {
          UNROLL for (int v = 0; v < 2; v++) {
            const Ints sum = (sums[row][v] << 8) + sums[row][2 + v];
            acc[row][v] = mul_add(__builtin_convertvector(sum, Vec), scales[v], acc[row][v]);
          }
        }
      }
    }
    for (long row = 0; row < task.rows; row++)
      for (Vec& sum : acc[row]) sum *= row_scales(task.activations, task.depth)[row];
    run_epilogue(task.problem, acc, task.first_row, task.rows, task.panel);
  }

 private:
  static float* row_scales(char* tile, long depth) { return reinterpret_cast<float*>(tile + 2 * kAmxRows * depth); }

  // A row of `sums` gets the two vectors of the high bytes, and then those of the low bytes.
  static ALWAYS_INLINE void multiply_terms(const char* activations, PanelReader<int8_t, 1>& weights, long first,
                                           long end, Ints (&sums)[kAmxRows][4]) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (long k = first; k < end; k += kTerms) {
      const char* const high = activations + k / kTerms * 2 * kAmxTileBytes;
      load_weights(weights);
      _tile_loadd(4, high, kAmxRowBytes);
      _tile_loadd(5, high + kAmxTileBytes, kAmxRowBytes);
      _tile_dpbssd(0, 4, 6);
      _tile_dpbssd(1, 4, 7);
      _tile_dpbssd(2, 5, 6);
      _tile_dpbssd(3, 5, 7);
    }
    memory_barrier(sums);
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
    _tile_stored(2, &sums[0][2], sizeof sums[0]);
    _tile_stored(3, &sums[0][3], sizeof sums[0]);
    memory_barrier(sums);
  }
};

#endif

}  // namespace
}  // namespace baton
