// A linear layer in which each row may use a different LoRA adapter.
#pragma once

#include "grouped_matmul.h"

namespace baton {
namespace {

// It reads only the slots that some row uses, because another thread may be loading one of the others.
void lora_linear(ThreadPool& threads, const Matrix& matrix, const LinearArgs& args, const LoRASlots& lora,
                 const int32_t* slots) {
  const auto slot_of = [&](long row) { return lora.slots[slots[row]].lora_a.data ? slots[row] : -1; };
  long shrunk_size = 0;
  for (long row = 0; row < args.rows; row++) shrunk_size += lora.slots[slots[row]].lora_a.output_size;
  if (shrunk_size == 0) return linear(threads, matrix, args);

  int32_t *starts, *sorted_rows;
  MatmulProblem* problems;
  LoRAExpandArgs* lora_rows;
  float* shrunk;
  partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
    take(starts, lora.num_slots + 1);
    take(sorted_rows, args.rows);
    take(problems, lora.num_slots);
    take(lora_rows, args.rows);
    take(shrunk, shrunk_size);
  });
  sort_by_key(args.rows, lora.num_slots, slot_of, starts, sorted_rows);
  for (long row = 0; row < args.rows; row++) lora_rows[row] = {};
  long num_problems = 0;
  for (long slot = 0; slot < lora.num_slots; slot++) {
    const long rows = starts[slot + 1] - starts[slot];
    if (rows == 0) continue;
    const auto& [lora_a, lora_b] = lora.slots[slot];
    problems[num_problems++] = {lora_a, {args.x, shrunk, rows, args.norm, args.eps, false}, sorted_rows + starts[slot]};
    const long panel_bytes = packed_bytes(lora_b) / num_panels(lora_b);
    for (long i = starts[slot]; i < starts[slot + 1]; i++, shrunk += lora_a.output_size)
      lora_rows[sorted_rows[i]] = {shrunk, static_cast<const char*>(lora_b.data), lora_b.input_size, panel_bytes};
  }
  run_grouped_matmul(threads, problems, num_problems);
  run_matmul(threads, {matrix, args, nullptr, &lora, lora_rows});
}

}  // namespace
}  // namespace baton
