// Pools the KV of each group of tokens into one entry. `Kernels.compress` in interface.py defines it. It goes token by
// token, so a result does not depend on where a prompt was chunked.
#pragma once

#include "elementwise.h"

namespace baton {
namespace {

constexpr long kCompressColumnsPerTask = 128;

// An online softmax of its own for each lane. In memory, its three parts are `width` values apart.
struct OnlineSoftmax {
  Vec max = broadcast(-kInfinity), total{}, weighted_sum{};

  static OnlineSoftmax read(const float* from, long width) {
    return {load(from), load(from + width), load(from + 2 * width)};
  }

  void write(float* to, long width) const {
    store(to, max);
    store(to + width, total);
    store(to + 2 * width, weighted_sum);
  }

  void add(Vec value, Vec gate) {
    const Vec new_max = maximum(gate, max);
    const Vec rescale = pow2((max - new_max) * kLog2E);
    const Vec weight = pow2((gate - new_max) * kLog2E);
    max = new_max;
    total = mul_add(total, rescale, weight);
    weighted_sum = mul_add(weighted_sum, rescale, weight * value);
  }
};

// Takes one vector of the output's columns through all the tokens of a span.
void compress_columns(View kv_gate, View position_bias, View states, const Span& span, const int32_t* table,
                      long column, View out) {
  const long width = position_bias.columns;
  const long num_series = width / out.columns;
  // The last series is the current group's. Where groups overlap, the one before it is the next group's.
  OnlineSoftmax series[2];
  for (long i = 0; i < num_series && span.first_position; i++)
    series[i] = OnlineSoftmax::read(row_of(states, table[0]) + i * out.columns + column, width);
  for (long token = 0; token < span.rows; token++) {
    const long row = span.first_row + token;
    const long index_in_group = (span.first_position + token) % position_bias.rows;
    if (index_in_group == 0) {
      series[1] = series[0];
      series[0] = {};
    }
    for (long i = 0; i < num_series; i++) {
      const long offset = i * out.columns + column;
      const float* const value = row_of(kv_gate, row) + offset;
      series[i].add(load(value), load(value + width) + load(row_of(position_bias, index_in_group) + offset));
      if (table[1 + token] >= 0) series[i].write(row_of(states, table[1 + token]) + offset, width);
    }
    const OnlineSoftmax& current = series[num_series - 1];
    store(row_of(out, row) + column, current.weighted_sum / current.total);
  }
}

void compress(ThreadPool& threads, View kv_gate, View position_bias, View states, const Batch& batch, View out) {
  const long tasks_per_span = cdiv(out.columns, kCompressColumnsPerTask);
  parallel_for(threads, batch.num_spans * tasks_per_span, [&](long task, int) {
    const Span& span = batch.spans[task / tasks_per_span];
    const long first_column = task % tasks_per_span * kCompressColumnsPerTask;
    const long end_column = min_long(first_column + kCompressColumnsPerTask, out.columns);
    for (long column = first_column; column < end_column && span.rows; column += kLanes)
      compress_columns(kv_gate, position_bias, states, span, batch.block_tables + span.table_offset, column, out);
  });
}

}  // namespace
}  // namespace baton
