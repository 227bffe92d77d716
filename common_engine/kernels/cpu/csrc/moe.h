// A fused mixture-of-experts layer. A token's expert outputs are summed in the order of their router logits, so the
// result is batch-invariant.
#pragma once

#include "grouped_matmul.h"

namespace baton {
namespace {

struct RoutedExpert {
  int32_t expert;
  float weight;
  const float* result;  // null if another worker has the expert
};

// Picks a token's top-k experts and their weights. A tie goes to the lowest id, and even NaNs give distinct experts.
void route(const MoE& moe, const float* logits, RoutedExpert* choices) {
  const auto is_taken = [&](long expert, long rank) {
    for (long earlier = 0; earlier < rank; earlier++)
      if (choices[earlier].expert == expert) return true;
    return false;
  };
  for (long rank = 0; rank < moe.top_k; rank++) {
    int32_t best = -1;
    for (long expert = 0; expert < moe.num_experts; expert++)
      if ((best < 0 || logits[expert] > logits[best]) && !is_taken(expert, rank)) best = expert;
    choices[rank] = {best, 0, nullptr};
  }
  const auto exp_of = [largest = logits[choices[0].expert]](Vec values) { return pow2((values - largest) * kLog2E); };
  Vec total_exp{};
  float topk_exp = 0;
  for (long i = 0; i < moe.num_experts; i += kLanes)
    total_exp += exp_of(load_partial(logits + i, moe.num_experts - i, -kInfinity));
  for (long rank = 0; rank < moe.top_k; rank++) {
    choices[rank].weight = exp_of(broadcast(logits[choices[rank].expert]))[0];
    topk_exp += choices[rank].weight;
  }
  for (long rank = 0; rank < moe.top_k; rank++) choices[rank].weight /= moe.renormalize ? topk_exp : sum_of(total_exp);
}

void combine(const RoutedExpert* choices, long count, float* out, long hidden_size, bool add_to_out) {
  for (long i = 0; i < hidden_size; i += kLanes) {
    Vec sum{};
    for (const RoutedExpert* choice = choices; choice < choices + count; choice++)
      if (choice->result)
        sum = mul_add(load_partial(choice->result + i, hidden_size - i), broadcast(choice->weight), sum);
    store_partial(out + i, add_to_out ? sum + load_partial(out + i, hidden_size - i) : sum, hidden_size - i);
  }
}

void fused_moe(ThreadPool& threads, const MoE& moe, const LinearArgs& args, const float* logits) {
  const long top_k = moe.top_k;
  const long num_pairs = args.rows * top_k;
  const long intermediate_size = moe.gate_ups->output_size;
  const long hidden_size = moe.downs->output_size;
  RoutedExpert* choices;
  int32_t *starts, *sorted_rows;
  MatmulProblem *gate_up_problems, *down_problems;
  float *inner, *expert_outputs;
  partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
    take(choices, num_pairs);
    take(starts, moe.count + 1);
    take(sorted_rows, num_pairs);
    take(gate_up_problems, moe.count);
    take(down_problems, moe.count);
    take(inner, num_pairs * intermediate_size);
    take(expert_outputs, num_pairs * hidden_size);
  });
  parallel_for(threads, args.rows,
               [&](long row, int) { route(moe, logits + row * moe.num_experts, choices + row * top_k); });
  const auto local_expert = [&](long pair) {
    const long expert = choices[pair].expert - moe.first;
    return expert < moe.count ? expert : -1;
  };
  sort_by_key(num_pairs, moe.count, local_expert, starts, sorted_rows);
  for (long i = 0; i < starts[moe.count]; i++) {
    choices[sorted_rows[i]].result = expert_outputs + i * hidden_size;
    sorted_rows[i] /= top_k;  // From here on, it is the token's row.
  }
  long num_problems = 0;
  for (long expert = 0; expert < moe.count; expert++) {
    const long first = starts[expert];
    const long rows = starts[expert + 1] - first;
    if (rows == 0) continue;
    float* const expert_inner = inner + first * intermediate_size;
    gate_up_problems[num_problems] = {
        moe.gate_ups[expert], {args.x, expert_inner, rows, args.norm, args.eps, false}, sorted_rows + first};
    down_problems[num_problems++] = {moe.downs[expert],
                                     {expert_inner, expert_outputs + first * hidden_size, rows, nullptr, 0, false}};
  }
  run_grouped_matmul(threads, gate_up_problems, num_problems);
  run_grouped_matmul(threads, down_problems, num_problems);
  parallel_for(threads, args.rows, [&](long row, int) {
    combine(choices + row * top_k, top_k, args.out + row * hidden_size, hidden_size, args.add_to_out);
  });
}

}  // namespace
}  // namespace baton
