// Microbenchmarks of peak memory bandwidth and arithmetic, which give the ceilings of the roofline report.
#pragma once

#include "amx_microkernels.h"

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

#if defined(BATON_AMX)
// Int8 has the same peak, because its instruction takes twice the terms and each activation is two bytes.
void probe_amx(ThreadPool& threads, long rounds, double* operations) {
  *operations = 2.0 * 4 * kAmxRows * kLanes * AmxBFloat16Microkernel::kTerms * rounds * kProbeTasks;
  parallel_for(threads, kProbeTasks, [&](long, int) {
    const AmxScope scope;
    for (long round = 0; round < rounds; round++) {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  });
}
#endif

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
#if defined(BATON_AMX)
  if (dtype == Dtype::bfloat16 || dtype == Dtype::int8) return probe_amx(threads, rounds, operations);
#endif
  if (dtype == Dtype::w4a8)
    return repeat(Ints{}, 4, [&](Ints sum) { return add_byte_products(sum, Bits(sum), Bits(half)); });
#if defined(__ARM_FEATURE_DOTPROD)
  // Each activation is two bytes, so an instruction counts for half of its four terms.
  if (dtype == Dtype::int8)
    return repeat(Ints{}, 2, [&](Ints sum) { return add_byte_products(sum, Bits(sum), Bits(half)); });
#endif
  if (dtype == Dtype::int8)
    return repeat(Ints{}, 2, [&](Ints sum) { return add_pair_products(sum, Shorts(sum), Shorts(half)); });
#if defined(BATON_BFLOAT16_DOT_PRODUCT)
  if (dtype == Dtype::bfloat16)
    return repeat(Vec{}, 2, [&](Vec sum) { return add_bfloat16_products(sum, Bits(half), Bits(half)); });
#endif
  repeat(Vec{}, 1, [&](Vec sum) { return mul_add(sum, half, half); });
}

}  // namespace
}  // namespace baton
