// A grouped GEMM: several matmuls at once, each with its own rows and weights. MoE, LoRA and MLA layers use it.
#pragma once

#include "linear.h"
#include "workspace.h"

namespace baton {
namespace {

// A counting sort that drops the items with negative keys. The items with key k end up in sorted_rows, from starts[k]
// up to starts[k + 1].
template <class KeyOf>
void sort_by_key(long num_items, long num_keys, const KeyOf& key_of, int32_t* starts, int32_t* sorted_rows) {
  for (long key = 0; key <= num_keys; key++) starts[key] = 0;
  for (long item = 0; item < num_items; item++)
    if (key_of(item) >= 0) starts[key_of(item)]++;
  for (long key = 0; key < num_keys; key++) starts[key + 1] += starts[key];
  for (long item = num_items - 1; item >= 0; item--)
    if (key_of(item) >= 0) sorted_rows[--starts[key_of(item)]] = item;
}

// All the weights must have the same dtype. The threads synchronise twice, however many matmuls there are.
void run_grouped_matmul(ThreadPool& threads, const MatmulProblem* problems, long count) {
  if (count == 0) return;
  with_microkernel(problems, count, [&]<class Microkernel>(Microkernel) {
    Matmul<Microkernel>* matmuls;
    long *tiles, *tasks, bytes = 0;
    char* scratch;
    for (long i = 0; i < count; i++) bytes += Matmul<Microkernel>::scratch_bytes(problems[i]);
    partition_workspace(threads, ThreadPool::inner, [&](const auto& take) {
      take(matmuls, count);
      take(tiles, count + 1);
      take(tasks, count + 1);
      take(scratch, bytes);
    });
    const long threads_each = cdiv(threads.active_threads(), count);
    tiles[0] = tasks[0] = 0;
    for (long i = 0; i < count; scratch += Matmul<Microkernel>::scratch_bytes(problems[i++])) {
      matmuls[i] = Matmul<Microkernel>(problems[i], scratch, threads_each);
      tiles[i + 1] = tiles[i] + matmuls[i].tiles();
      tasks[i + 1] = tasks[i] + matmuls[i].tasks();
    }
    parallel_for_ragged(threads, tiles, count, [&](long i, long tile) { matmuls[i].prepare(tile); });
    parallel_for_ragged(threads, tasks, count, [&](long i, long task) { matmuls[i].run(task); });
  });
}

// Multiplies each head of x by a matrix of its own.
void batched_linear(ThreadPool& threads, const Matrix* matrices, long count, View x, float* out) {
  MatmulProblem* problems;
  partition_workspace(threads, ThreadPool::outer, [&](const auto& take) { take(problems, count); });
  for (long head = 0; head < count; head++) {
    const Matrix& matrix = matrices[head];
    problems[head] = {matrix, {x.data + head * matrix.input_size, out + head * matrix.output_size, x.rows}};
    problems[head].x_stride = x.stride;
    problems[head].out_stride = count * matrix.output_size;
  }
  run_grouped_matmul(threads, problems, count);
}

}  // namespace
}  // namespace baton
