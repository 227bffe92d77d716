// A fused mixture-of-experts layer. A token's expert outputs are summed in the order in which they were chosen, so
// the result is batch-invariant.
#pragma once

#include "grouped_matmul.h"

namespace baton {
namespace {

struct RoutedExpert {
  int32_t expert;
  float weight;
  const float* result;  // null if another worker has the expert
};

// Returns the highest value's index among those that are still allowed. A tie goes to the lowest, and a NaN is allowed.
template <class IsAllowed>
long best_of(const float* values, long count, const IsAllowed& is_allowed) {
  long best = -1;
  for (long i = 0; i < count; i++)
    if ((best < 0 || values[i] > values[best]) && is_allowed(i)) best = i;
  return best;
}

// Sets the rank of every expert outside the best groups to minus infinity. `group_scores` is scratch memory.
void keep_best_groups(const Routing& routing, float* ranking, float* group_scores) {
  const long size = routing.num_experts / routing.num_groups;
  for (long group = 0; group < routing.num_groups; group++) {
    const float* members = ranking + group * size;
    const long first = best_of(members, size, [](long) { return true; });
    group_scores[group] = members[first] + members[best_of(members, size, [&](long i) { return i != first; })];
  }
  for (long group = 0; group < routing.num_groups; group++) {
    long num_better = 0;
    for (long other = 0; other < routing.num_groups; other++)
      num_better +=
          other < group ? group_scores[other] >= group_scores[group] : group_scores[other] > group_scores[group];
    for (long i = 0; i < size && num_better >= routing.top_k_groups; i++) ranking[group * size + i] = -kInfinity;
  }
}

// Returns the scores of a routing in which each depends on one logit alone, unlike those of a softmax.
Vec independent_scores(const Routing& routing, Vec logits) {
  if (routing.scoring == Scoring::sigmoid) return sigmoid(logits);
  Vec scores = softplus(logits);
  for (int lane = 0; lane < kLanes; lane++) scores[lane] = __builtin_sqrtf(scores[lane]);
  return scores;
}

// Picks a token's top-k experts. `ranking` is scratch memory for a value of each expert and of each group.
void choose_experts(const Routing& routing, const float* logits, float* ranking, RoutedExpert* choices) {
  for (long i = 0; i < routing.num_experts; i += kLanes) {
    const long count = routing.num_experts - i;
    Vec rank = load_partial(logits + i, count);
    if (routing.correction_bias)
      rank = independent_scores(routing, rank) + load_partial(routing.correction_bias + i, count);
    store_partial(ranking + i, rank, count);
  }
  if (routing.top_k_groups < routing.num_groups) keep_best_groups(routing, ranking, ranking + routing.num_experts);
  for (long rank = 0; rank < routing.top_k; rank++) {
    const auto is_free = [&](long expert) {
      for (long earlier = 0; earlier < rank; earlier++)
        if (choices[earlier].expert == expert) return false;
      return true;
    };
    choices[rank] = {int32_t(best_of(ranking, routing.num_experts, is_free)), 0, nullptr};
  }
}

void weigh_experts(const Routing& routing, const float* logits, RoutedExpert* choices) {
  const bool is_softmax = routing.scoring == Scoring::softmax;
  const auto score_of = [&, largest = logits[choices[0].expert]](Vec values) {
    return is_softmax ? pow2((values - largest) * kLog2E) : independent_scores(routing, values);
  };
  float total = 1e-20f;  // All the scores may be 0.
  for (long rank = 0; rank < routing.top_k; rank++) {
    choices[rank].weight = score_of(broadcast(logits[choices[rank].expert]))[0];
    total += choices[rank].weight;
  }
  if (!routing.renormalize && !is_softmax) total = 1;
  if (!routing.renormalize && is_softmax) {
    Vec totals{};
    for (long i = 0; i < routing.num_experts; i += kLanes)
      totals += score_of(load_partial(logits + i, routing.num_experts - i, -kInfinity));
    total = sum_of(totals);
  }
  for (RoutedExpert* choice = choices; choice < choices + routing.top_k; choice++) {
    choice->weight /= total;
    if (routing.expert_scales) choice->weight *= routing.expert_scales[choice->expert];
  }
}

long ranking_size(const Routing& routing) { return round_up(routing.num_experts + routing.num_groups, kLanes); }

// Chooses and weights the experts of each row. `rankings` is scratch memory of `ranking_size` for each thread.
void route_rows(ThreadPool& threads, const Routing& routing, const float* logits, const int32_t* input_ids, long rows,
                float* rankings, RoutedExpert* choices) {
  const long top_k = routing.top_k;
  parallel_for(threads, rows, [&](long row, int thread) {
    const float* row_logits = logits + row * routing.num_experts;
    if (routing.expert_table)
      for (long rank = 0; rank < top_k; rank++)
        choices[row * top_k + rank] = {routing.expert_table[input_ids[row] * top_k + rank], 0, nullptr};
    else
      choose_experts(routing, row_logits, rankings + thread * ranking_size(routing), choices + row * top_k);
    weigh_experts(routing, row_logits, choices + row * top_k);
  });
}

void combine(const RoutedExpert* choices, long count, float* out, long hidden_size, bool add_to_out) {
  for (long i = 0; i < hidden_size; i += kLanes) {
    Vec sum{};
    for (const RoutedExpert* choice = choices; choice < choices + count; choice++)
      if (choice->result)
        sum = mul_add(load_partial(choice->result + i, hidden_size - i), broadcast(choice->weight), sum);
    store_or_add(out + i, sum, hidden_size - i, add_to_out);
  }
}

void fused_moe(ThreadPool& threads, const MoE& moe, const LinearArgs& args, const float* logits,
               const int32_t* input_ids) {
  const Routing& routing = moe.routing;
  const long top_k = routing.top_k;
  const long num_pairs = args.rows * top_k;
  const long intermediate_size = moe.gate_ups->output_size;
  const long hidden_size = moe.downs->output_size;
  RoutedExpert* choices;
  int32_t *starts, *sorted_rows;
  MatmulProblem *gate_up_problems, *down_problems;
  float *rankings, *input_scales, *inner, *expert_outputs;
  partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
    take(choices, num_pairs);
    take(starts, moe.count + 1);
    take(sorted_rows, num_pairs);
    take(gate_up_problems, moe.count);
    take(down_problems, moe.count);
    take(rankings, threads.threads() * ranking_size(routing));
    take(input_scales, num_pairs);
    take(inner, num_pairs * intermediate_size);
    take(expert_outputs, num_pairs * hidden_size);
  });
  route_rows(threads, routing, logits, input_ids, args.rows, rankings, choices);
  const auto local_expert = [&](long pair) {
    const long expert = choices[pair].expert - moe.first;
    return expert < moe.count ? expert : -1;
  };
  sort_by_key(num_pairs, moe.count, local_expert, starts, sorted_rows);
  for (long i = 0; i < starts[moe.count]; i++) {
    RoutedExpert& choice = choices[sorted_rows[i]];
    choice.result = expert_outputs + i * hidden_size;
    input_scales[i] = choice.weight;
    if (routing.weights_input) choice.weight = 1;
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
    if (routing.weights_input) gate_up_problems[num_problems].row_scales = input_scales + first;
    down_problems[num_problems++] = {moe.downs[expert],
                                     {expert_inner, expert_outputs + first * hidden_size, rows, nullptr, 0, false}};
  }
  run_grouped_matmul(threads, gate_up_problems, num_problems);
  run_grouped_matmul(threads, down_problems, num_problems);
  parallel_for(threads, args.rows, [&](long row, int) {
    combine(choices + row * top_k, top_k, args.out + row * hidden_size, hidden_size, args.add_to_out);
  });
}

// The next three are the stages of `fused_moe`, for a model whose workers exchange rows between them.

void moe_route(ThreadPool& threads, const MoE& moe, View logits, const int32_t* input_ids, float* weights,
               int32_t* experts) {
  const long num_pairs = logits.rows * moe.routing.top_k;
  RoutedExpert* choices;
  float* rankings;
  partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
    take(choices, num_pairs);
    take(rankings, threads.threads() * ranking_size(moe.routing));
  });
  route_rows(threads, moe.routing, logits.data, input_ids, logits.rows, rankings, choices);
  for (long pair = 0; pair < num_pairs; pair++) {
    weights[pair] = choices[pair].weight;
    experts[pair] = choices[pair].expert;
  }
}

// Multiplies each row by its expert's matrix. The rows are sorted by expert, and `row_scales` may be null.
void moe_linear(ThreadPool& threads, const Matrix* matrices, long count, View x, const int32_t* experts,
                const float* row_scales, float* out) {
  MatmulProblem* problems;
  partition_workspace(threads, ThreadPool::outer, [&](const auto& take) { take(problems, count); });
  long num_problems = 0;
  for (long first = 0, end = 0; first < x.rows; first = end) {
    while (end < x.rows && experts[end] == experts[first]) end++;
    const Matrix& matrix = matrices[experts[first]];
    MatmulProblem& problem = problems[num_problems++];
    problem = {matrix, {row_of(x, first), out + first * matrix.output_size, end - first}};
    problem.x_stride = x.stride;
    if (row_scales) problem.row_scales = row_scales + first;
  }
  run_grouped_matmul(threads, problems, num_problems);
}

void moe_combine(ThreadPool& threads, const MoE& moe, View expert_outputs, const int32_t* sorted_rows,
                 const float* weights, View out, bool add_to_out) {
  const long top_k = moe.routing.top_k;
  RoutedExpert* choices;
  partition_workspace(threads, ThreadPool::outer, [&](const auto& take) { take(choices, out.rows * top_k); });
  parallel_for(threads, out.rows, [&](long row, int) {
    for (long pair = row * top_k; pair < (row + 1) * top_k; pair++)
      choices[pair] = {0, moe.routing.weights_input ? 1 : weights[pair], row_of(expert_outputs, sorted_rows[pair])};
    combine(choices + row * top_k, top_k, row_of(out, row), out.columns, add_to_out);
  });
}

}  // namespace
}  // namespace baton
