// The weights of hyper-connections, and the mixing of their residual streams. `Kernels` in interface.py defines both.
#pragma once

#include "elementwise.h"

namespace baton {
namespace {

// Divides each row of a square matrix by its sum plus `eps`. With the two strides swapped, it divides each column.
void normalize_rows(float* matrix, long size, long row_stride, long column_stride, float eps) {
  for (long row = 0; row < size; row++) {
    float* const values = matrix + row * row_stride;
    float sum = 0;
    for (long i = 0; i < size; i++) sum += values[i * column_stride];
    for (long i = 0; i < size; i++) values[i * column_stride] /= sum + eps;
  }
}

void sinkhorn(const float* logits, long size, long num_iterations, float eps, float* matrix) {
  for (long start = 0; start < size * size; start += size) {
    float max = logits[start];
    for (long i = start; i < start + size; i++) max = maximum(logits[i], max);
    for (long i = start; i < start + size; i++) matrix[i] = pow2(broadcast((logits[i] - max) * kLog2E))[0];
  }
  normalize_rows(matrix, size, size, 1, 0);
  for (long i = 0; i < size * size; i++) matrix[i] += eps;
  for (long iteration = 0; iteration < num_iterations; iteration++) {
    // In the first iteration, the softmax has normalised the rows already.
    if (iteration) normalize_rows(matrix, size, size, 1, eps);
    normalize_rows(matrix, size, 1, size, eps);
  }
}

void hyper_connection_weights(ThreadPool& threads, View logits, long num_streams, long num_iterations, float eps,
                              float* out) {
  parallel_for(threads, logits.rows, [&](long row, int) {
    const float* const from = row_of(logits, row);
    float* const to = out + row * logits.columns;
    for (long i = 0; i < num_streams; i++) {
      const Vec gates = sigmoid(Vec{from[i], from[num_streams + i]});
      to[i] = gates[0] + eps;
      to[num_streams + i] = 2 * gates[1];
    }
    sinkhorn(from + 2 * num_streams, num_streams, num_iterations, eps, to + 2 * num_streams);
  });
}

void mix_streams(ThreadPool& threads, View x, View weights, long hidden_size, View out, bool add_to_out) {
  const long num_inputs = x.columns / hidden_size;
  const long num_outputs = out.columns / hidden_size;
  for_each_row(threads, out, [&](long row) {
    for (long column = 0; column < hidden_size; column += kLanes) {
      const long count = hidden_size - column;
      for (long output = 0; output < num_outputs; output++) {
        Vec sum{};
        for (long input = 0; input < num_inputs; input++) {
          const Vec weight = broadcast(row_of(weights, row)[input * num_outputs + output]);
          sum = mul_add(load_partial(row_of(x, row) + input * hidden_size + column, count), weight, sum);
        }
        store_or_add(row_of(out, row) + output * hidden_size + column, sum, count, add_to_out);
      }
    }
  });
}

}  // namespace
}  // namespace baton
