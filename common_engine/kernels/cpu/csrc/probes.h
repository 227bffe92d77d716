// Microbenchmarks of peak memory bandwidth and arithmetic, which give the ceilings of the roofline report.
#pragma once

#include "packing.h"

namespace baton {
namespace {

constexpr long kProbeTasks = 64;
volatile float probe_sink;

void probe_bandwidth(ThreadPool& threads, const void* data, long bytes) {
  constexpr int kStreams = 4;  // One stream alone does not saturate memory bandwidth.
  const long part = bytes / sizeof(Vec) / kStreams;
  const long each = part / kProbeTasks;
  parallel_for(threads, kProbeTasks, [&](long task, int) {
    Vec sums[kStreams] = {};
    for (long i = task * each; i < (task + 1) * each; i++)
      UNROLL for (int s = 0; s < kStreams; s++) sums[s] += static_cast<const Vec*>(data)[s * part + i];
    probe_sink = sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
  });
}

// Runs the matmul's instruction for this dtype on registers only, and reports the number of operations.
void probe_arithmetic(ThreadPool& threads, Dtype dtype, long rounds, double* operations) {
  constexpr int kChains = 2 * kTileRows;
  const auto repeat = [&](auto zero, int terms, const auto& step) {
    *operations = 2.0 * terms * kLanes * kChains * rounds * kProbeTasks;
    parallel_for(threads, kProbeTasks, [&](long, int) {
      decltype(zero) sums[kChains];
      for (int chain = 0; chain < kChains; chain++) sums[chain] = decltype(zero)(broadcast(probe_sink * 0 + chain));
      for (long round = 0; round < rounds; round++)
        _Pragma("GCC unroll 24") for (int chain = 0; chain < kChains; chain++) sums[chain] = step(sums[chain]);
      for (int chain = 0; chain < kChains; chain++) probe_sink = Ints(sums[chain])[0] & 1;
    });
  };
  const Vec half = broadcast(0.5f + probe_sink * 0);
  if (dtype == Dtype::int8)
    return repeat(Ints{}, 2, [&](Ints sum) { return add_pair_products(sum, Shorts(sum), Shorts(half)); });
#if defined(__AVX512BF16__)
  if (dtype == Dtype::bfloat16)
    return repeat(Vec{}, 2, [&](Vec sum) { return Vec(_mm512_dpbf16_ps(sum, __m512bh(half), __m512bh(half))); });
#endif
  repeat(Vec{}, 1, [&](Vec sum) { return mul_add(sum, half, half); });
}

}  // namespace
}  // namespace baton
