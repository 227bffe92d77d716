// A mixture of experts. A token's experts are added in order of likelihood, whatever else is in the batch.
#pragma once

#include "grouped.h"

namespace baton {
namespace {

struct Choice {
  int32_t expert;
  float weight;
  const float* result;  // null if another worker has the expert
};

// Of equal logits the first wins. Even among NaNs it picks different experts.
void route(const Mixture& mixture, const float* logits, Choice* choices) {
  const auto is_taken = [&](long expert, long rank) {
    for (long earlier = 0; earlier < rank; earlier++)
      if (choices[earlier].expert == expert) return true;
    return false;
  };
  for (long rank = 0; rank < mixture.active; rank++) {
    int32_t best = -1;
    for (long expert = 0; expert < mixture.total; expert++)
      if ((best < 0 || logits[expert] > logits[best]) && !is_taken(expert, rank)) best = expert;
    choices[rank] = {best, 0, nullptr};
  }
  const auto odds = [largest = logits[choices[0].expert]](Vec values) { return pow2((values - largest) * kLog2E); };
  Vec of_all{};
  float of_chosen = 0;
  for (long i = 0; i < mixture.total; i += kLanes) of_all += odds(load_some(logits + i, mixture.total - i, -kInfinity));
  for (long rank = 0; rank < mixture.active; rank++)
    of_chosen += choices[rank].weight = odds(splat(logits[choices[rank].expert]))[0];
  for (long rank = 0; rank < mixture.active; rank++)
    choices[rank].weight /= mixture.renormalize ? of_chosen : sum_of(of_all);
}

void combine(const Choice* choices, long count, float* out, long size, bool add_to_out) {
  for (long i = 0; i < size; i += kLanes) {
    Vec sum{};
    for (const Choice* choice = choices; choice < choices + count; choice++)
      if (choice->result) sum = mul_add(load_some(choice->result + i, size - i), splat(choice->weight), sum);
    store_some(out + i, add_to_out ? sum + load_some(out + i, size - i) : sum, size - i);
  }
}

void mix(ThreadPool& threads, const Mixture& mixture, const LinearArgs& args, const float* logits) {
  const long active = mixture.active, pairs = args.rows * active;
  const long inner_size = mixture.gate_ups->outputs, size = mixture.downs->outputs;
  Choice* choices;
  int32_t *starts, *members;
  Job *spreading, *joining;
  float *inner, *results;
  carve(threads, ThreadPool::outer, [&](const auto& take) {
    take(choices, pairs), take(starts, mixture.count + 1), take(members, pairs);
    take(spreading, mixture.count), take(joining, mixture.count);
    take(inner, pairs * inner_size), take(results, pairs * size);
  });
  parallel_for(threads, args.rows,
               [&](long row, int) { route(mixture, logits + row * mixture.total, choices + row * active); });
  const auto own_expert = [&](long pair) {
    const long expert = choices[pair].expert - mixture.first;
    return expert < mixture.count ? expert : -1;
  };
  sort_by_key(pairs, mixture.count, own_expert, starts, members);
  for (long i = 0; i < starts[mixture.count]; i++) {
    choices[members[i]].result = results + i * size;
    members[i] /= active;  // from here on, it is the token's row
  }
  long used = 0;
  for (long expert = 0; expert < mixture.count; expert++) {
    const long first = starts[expert], rows = starts[expert + 1] - first;
    if (rows == 0) continue;
    float* const own = inner + first * inner_size;
    spreading[used] = {mixture.gate_ups[expert], {args.x, own, rows, args.norm, args.epsilon, false}, members + first};
    joining[used++] = {mixture.downs[expert], {own, results + first * size, rows, nullptr, 0, false}};
  }
  run_products(threads, spreading, used);
  run_products(threads, joining, used);
  parallel_for(threads, args.rows, [&](long row, int) {
    combine(choices + row * active, active, args.out + row * size, size, args.add_to_out);
  });
}

}  // namespace
}  // namespace baton
