// A linear layer whose rows may each have another LoRA adapter.
#pragma once

#include "grouped.h"

namespace baton {
namespace {

// It reads only the slots that some row names, as another may be being filled.
void adapted_linear(ThreadPool& threads, const Matrix& matrix, const LinearArgs& args, const Bank& bank,
                    const int32_t* slots) {
  const auto slot_of = [&](long row) { return bank.slots[slots[row]].down.data ? slots[row] : -1; };
  long low_size = 0;
  for (long row = 0; row < args.rows; row++) low_size += bank.slots[slots[row]].down.outputs;
  if (low_size == 0) return linear(threads, matrix, args);

  int32_t *starts, *members;
  Job* jobs;
  Delta* deltas;
  float* low;
  carve(threads, ThreadPool::outer, [&](const auto& take) {
    take(starts, bank.slot_count + 1), take(members, args.rows), take(jobs, bank.slot_count);
    take(deltas, args.rows), take(low, low_size);
  });
  sort_by_key(args.rows, bank.slot_count, slot_of, starts, members);
  for (long row = 0; row < args.rows; row++) deltas[row] = {};
  long count = 0;
  for (long slot = 0; slot < bank.slot_count; slot++) {
    const long rows = starts[slot + 1] - starts[slot];
    if (rows == 0) continue;
    const auto& [down, up] = bank.slots[slot];
    jobs[count++] = {down, {args.x, low, rows, args.norm, args.epsilon, false}, members + starts[slot]};
    const long panel_bytes = packed_bytes(up) / panel_count(up);
    for (long i = starts[slot]; i < starts[slot + 1]; i++, low += down.outputs)
      deltas[members[i]] = {low, static_cast<const char*>(up.data), up.inputs, panel_bytes};
  }
  run_products(threads, jobs, count);
  run_product(threads, {matrix, args, nullptr, &bank, deltas});
}

}  // namespace
}  // namespace baton
