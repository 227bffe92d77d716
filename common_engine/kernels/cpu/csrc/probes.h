// Loops that do nothing but read or multiply, to find the ceilings that the kernels are judged against.
#pragma once

#include "packing.h"

namespace baton {
namespace {

constexpr long kProbeTasks = 64;
volatile float probe_sink;

void probe_bandwidth(ThreadPool& threads, const void* data, long bytes) {
  constexpr int kStreams = 4;  // one alone does not keep memory busy
  const long part = bytes / sizeof(Vec) / kStreams, each = part / kProbeTasks;
  parallel_for(threads, kProbeTasks, [&](long task, int) {
    Vec sums[kStreams] = {};
    for (long i = task * each; i < (task + 1) * each; i++)
      UNROLL for (int s = 0; s < kStreams; s++) sums[s] += static_cast<const Vec*>(data)[s * part + i];
    probe_sink = sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
  });
}

// Multiplies in registers as a product on this type does. Yields the number of operations.
void probe_arithmetic(ThreadPool& threads, Dtype dtype, long rounds, double* operations) {
  constexpr int kChains = 2 * kTileRows;
  const auto repeat = [&](auto zero, int terms, const auto& step) {
    *operations = 2.0 * terms * kLanes * kChains * rounds * kProbeTasks;
    parallel_for(threads, kProbeTasks, [&](long, int) {
      decltype(zero) sums[kChains];
      for (int chain = 0; chain < kChains; chain++) sums[chain] = decltype(zero)(splat(probe_sink * 0 + chain));
      for (long round = 0; round < rounds; round++)
        _Pragma("GCC unroll 24") for (int chain = 0; chain < kChains; chain++) sums[chain] = step(sums[chain]);
      for (int chain = 0; chain < kChains; chain++) probe_sink = Ints(sums[chain])[0] & 1;
    });
  };
  const Vec half = splat(0.5f + probe_sink * 0);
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
