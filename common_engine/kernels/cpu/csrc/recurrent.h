// The convolution and the state update of gated delta-net and Mamba layers. `RecurrentKernel` in interface.py defines
// them. They go token by token on a float32 state, so a result does not depend on where a prompt was chunked.
#pragma once

#include "elementwise.h"
#include "grouped_matmul.h"

namespace baton {
namespace {

constexpr long kConvChannelsPerTask = 512;
constexpr float kL2NormEps = 1e-6f;

float* state_page(const StateCache& cache, long block, long slice, long layer) {
  return cache.data + ((block * cache.num_slices + slice) * cache.num_layers + layer) * cache.page_stride;
}

void conv(ThreadPool& threads, const StateCache& cache, View x, const float* weight, const float* bias,
          const Batch& batch, float* out) {
  const long channels = cache.num_channels;
  const long num_stored = cache.conv_kernel_size - 1;
  const long conv_offset = cache.num_heads * cache.state_size * cache.head_dim;
  const long tasks_per_slice = cdiv(channels, kConvChannelsPerTask);
  parallel_for(threads, batch.num_spans * cache.num_slices * tasks_per_slice, [&](long task, int) {
    const Span& span = batch.spans[task / tasks_per_slice / cache.num_slices];
    const long slice = task / tasks_per_slice % cache.num_slices;
    const long first_channel = task % tasks_per_slice * kConvChannelsPerTask;
    const long count = min_long(kConvChannelsPerTask, channels - first_channel);
    const long column = slice * channels + first_channel;
    const int32_t* const table = batch.block_tables + span.table_offset;
    const auto stored = [&](long block) {
      return state_page(cache, block, slice, batch.layer) + conv_offset + first_channel;
    };
    // The tokens before the span have negative indices.
    const auto input = [&](long token, long channel) {
      if (token >= 0) return load(row_of(x, span.first_row + token) + column + channel);
      return span.first_position ? load(stored(table[0]) + (num_stored + token) * channels + channel) : Vec{};
    };
    for (long token = 0; token < span.rows; token++) {
      for (long channel = 0; channel < count; channel += kLanes) {
        Vec sum = load(bias + column + channel);
        for (long tap = 0; tap <= num_stored; tap++)
          sum =
              mul_add(input(token + tap - num_stored, channel), load(weight + tap * x.columns + column + channel), sum);
        store(out + (span.first_row + token) * x.columns + column + channel, silu(sum));
        for (long tap = 0; tap < num_stored && table[1 + token] >= 0; tap++)
          store(stored(table[1 + token]) + tap * channels + channel, input(token + 1 + tap - num_stored, channel));
      }
    }
  });
}

// One token's inputs to one head.
struct TokenUpdate {
  const float *query, *key, *value;
  float query_scale, key_scale, decay;
  float rate;  // the factor of the update: beta under the delta rule, and otherwise the time step
  float skip;  // D
  bool is_delta_rule;
};

TokenUpdate prepare_update(const StateCache& cache, const float* qkv, float dt, const float* beta, ScanParams params,
                           long head) {
  const long heads_per_group = cache.num_heads / cache.num_groups;
  const long size = cache.state_size;
  const float* const query = qkv + head / heads_per_group * (2 * size + heads_per_group * cache.head_dim);
  const Vec unlimited_step = softplus(broadcast(dt + params.dt_bias[head]));
  const float time_step = -at_most(-at_most(unlimited_step, params.dt_max), -params.dt_min)[0];
  TokenUpdate update{};
  update.query = query;
  update.key = query + size;
  update.value = query + 2 * size + head % heads_per_group * cache.head_dim;
  update.decay = pow2(broadcast(time_step * params.A[head] * kLog2E))[0];
  update.skip = params.D[head];
  update.is_delta_rule = beta;
  // The inverse of a vector's RMS is sqrt(size) times the inverse of its length.
  update.query_scale = beta ? inverse_rms(update.query, size, kL2NormEps / size) / size : 1;
  update.key_scale = beta ? inverse_rms(update.key, size, kL2NormEps / size) / __builtin_sqrtf(size) : 1;
  update.rate = beta ? sigmoid(broadcast(*beta))[0] : time_step;
  return update;
}

// Advances kVecs vectors of a state's columns by one token. Columns do not depend on each other.
template <int kVecs>
ALWAYS_INLINE void advance_columns(const StateCache& cache, const TokenUpdate& update, long column, const float* from,
                                   float* to, float* out) {
  const long stride = cache.head_dim;
  Vec recalled[kVecs] = {};
  for (long i = 0; i < cache.state_size && update.is_delta_rule; i++) {
    const Vec key = broadcast(update.key[i]);
    UNROLL for (int v = 0; v < kVecs; v++) recalled[v] =
        mul_add(key, load(from + i * stride + column + v * kLanes), recalled[v]);
  }
  Vec change[kVecs], result[kVecs] = {};
  UNROLL for (int v = 0; v < kVecs; v++) {
    const Vec value = load(update.value + column + v * kLanes);
    change[v] = (value - recalled[v] * (update.decay * update.key_scale)) * (update.rate * update.key_scale);
  }
  const Vec decay = broadcast(update.decay);
  for (long i = 0; i < cache.state_size; i++) {
    const Vec key = broadcast(update.key[i]);
    const Vec query = broadcast(update.query[i]);
    UNROLL for (int v = 0; v < kVecs; v++) {
      const long index = i * stride + column + v * kLanes;
      const Vec state = mul_add(load(from + index), decay, key * change[v]);
      store(to + index, state);
      result[v] = mul_add(query, state, result[v]);
    }
  }
  UNROLL for (int v = 0; v < kVecs; v++) {
    const Vec value = load(update.value + column + v * kLanes);
    store(out + column + v * kLanes, result[v] * update.query_scale + value * update.skip);
  }
}

void advance_state(const StateCache& cache, const TokenUpdate& update, const float* from, float* to, float* out) {
  long column = 0;
  if constexpr (kRegisters == 32)
    for (; column + 8 * kLanes <= cache.head_dim; column += 8 * kLanes)
      advance_columns<8>(cache, update, column, from, to, out);
  for (; column + 4 * kLanes <= cache.head_dim; column += 4 * kLanes)
    advance_columns<4>(cache, update, column, from, to, out);
  for (; column < cache.head_dim; column += kLanes) advance_columns<1>(cache, update, column, from, to, out);
}

// Calls advance(row, head, from, to) for every token and head, to turn a head's state at `from` into that at `to`.
template <class Advance>
void for_each_state_update(ThreadPool& threads, const StateCache& cache, const Batch& batch, const Advance& advance) {
  const long state_size = cache.state_size * cache.head_dim;
  const long num_heads = cache.num_slices * cache.num_heads;
  float* scratch;
  partition_workspace(threads, ThreadPool::inner,
                      [&](const auto& take) { take(scratch, threads.threads() * state_size); });
  parallel_for(threads, batch.num_spans * num_heads, [&](long task, int thread) {
    const Span& span = batch.spans[task / num_heads];
    if (span.rows == 0) return;
    const long head = task % num_heads;
    const int32_t* const table = batch.block_tables + span.table_offset;
    // A state that no block is to keep stays in this thread's scratch memory.
    const auto state_in = [&](long block) {
      if (block < 0) return scratch + thread * state_size;
      return state_page(cache, block, head / cache.num_heads, batch.layer) + head % cache.num_heads * state_size;
    };
    float* from = state_in(span.first_position ? table[0] : -1);
    if (span.first_position == 0) __builtin_memset(from, 0, state_size * sizeof(float));
    for (long token = 0; token < span.rows; token++) {
      float* const to = state_in(table[1 + token]);
      advance(span.first_row + token, head, from, to);
      from = to;
    }
  });
}

void scan(ThreadPool& threads, const StateCache& cache, View qkv, View dt, View beta, ScanParams params,
          const Batch& batch, float* out) {
  const long num_heads = cache.num_slices * cache.num_heads;
  for_each_state_update(threads, cache, batch, [&](long row, long head, const float* from, float* to) {
    const float* const token_beta = beta.data ? row_of(beta, row) + head : nullptr;
    const TokenUpdate update = prepare_update(cache, row_of(qkv, row), row_of(dt, row)[head], token_beta, params, head);
    advance_state(cache, update, from, to, out + (row * num_heads + head) * cache.head_dim);
  });
}

void selective_scan(ThreadPool& threads, const StateCache& cache, View x, View dt, View bc, const float* A,
                    const float* D, const Batch& batch, float* out) {
  for_each_state_update(threads, cache, batch, [&](long row, long head, const float* from, float* to) {
    const float* const b = row_of(bc, row);
    const float* const c = b + cache.state_size;
    const float* const decay_rates = A + head * cache.state_size * cache.head_dim;
    for (long column = 0; column < cache.head_dim; column += kLanes) {
      const long channel = head * cache.head_dim + column;
      const Vec value = load(row_of(x, row) + channel);
      const Vec time_step = softplus(load(row_of(dt, row) + channel));
      Vec result = value * load(D + channel);
      for (long i = 0; i < cache.state_size; i++) {
        const long index = i * cache.head_dim + column;
        const Vec decay = pow2(time_step * kLog2E * load(decay_rates + index));
        const Vec state = mul_add(load(from + index), decay, time_step * value * b[i]);
        store(to + index, state);
        result = mul_add(broadcast(c[i]), state, result);
      }
      store(out + row * x.columns + channel, result);
    }
  });
}

}  // namespace
}  // namespace baton
