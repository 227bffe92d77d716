// Activation functions and norms. The matmuls fuse them, and they are also kernels of their own.
#pragma once

#include "simd.h"

namespace baton {
namespace {

float inverse_rms(const float* row, long size, float eps) {
  Vec squares{};
  for (long k = 0; k < size; k += kLanes) {
    const Vec value = load_partial(row + k, size - k);
    squares = mul_add(value, value, squares);
  }
  return 1 / __builtin_sqrtf(sum_of(squares) / size + eps);
}

// Computes 1 + exp(-x), which is the reciprocal of the sigmoid.
ALWAYS_INLINE Vec one_plus_exp_of_negative(Vec x) { return 1 + pow2(-maximum(x * kLog2E, broadcast(-126.f))); }

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1 / one_plus_exp_of_negative(x); }
ALWAYS_INLINE Vec silu(Vec x) { return x / one_plus_exp_of_negative(x); }

// Computes max(x, 0) + log(1 + u) for u = exp(-|x|). The logarithm is the series of 2 * atanh(u / (2 + u)).
ALWAYS_INLINE Vec softplus(Vec x) {
  const Vec u = pow2(-maximum(x, -x) * kLog2E);
  const Vec ratio = u / (2 + u);
  Vec series{};
  UNROLL for (int power = 13; power > 0; power -= 2) series = mul_add(series, ratio * ratio, broadcast(2.f / power));
  return mul_add(series, ratio, x < 0 ? Vec{} : x);
}

// Computes x * P(X < x) for a standard normal X. The tail is formula 26.2.17 of Abramowitz and Stegun, whose error is
// below 1e-7.
ALWAYS_INLINE Vec gelu(Vec x) {
  const Vec t = 1 / mul_add(maximum(x, -x), broadcast(0.2316419f), broadcast(1));
  constexpr float kCoefficients[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  Vec series = broadcast(1.330274429f);
  UNROLL for (float coefficient : kCoefficients) series = mul_add(series, t, broadcast(coefficient));
  const Vec density = pow2(x * x * (-0.5f * kLog2E)) * 0.3989422804f;
  const Vec tail = density * series * t;
  return x * (x < 0 ? tail : 1 - tail);
}

// In both of these, a NaN stays a NaN.
ALWAYS_INLINE Vec at_most(Vec x, float limit) { return x > limit ? broadcast(limit) : x; }
ALWAYS_INLINE Vec clamp(Vec x, float limit) { return -at_most(-at_most(x, limit), limit); }

// Returns function(x) * up. Without a gate, `up` is 1.
ALWAYS_INLINE Vec apply(Activation activation, Vec x, Vec up) {
  switch (activation.function) {
    case ActivationFunction::silu:
      return silu(x) * up;
    case ActivationFunction::gelu:
      return gelu(x) * up;
    case ActivationFunction::gelu_tanh:
      // This uses (1 + tanh(y)) / 2 = sigmoid(2y).
      return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)) * up;
    case ActivationFunction::sigmoid:
      return sigmoid(x) * up;
    case ActivationFunction::relu:
      return (x < 0 ? Vec{} : x) * up;
    case ActivationFunction::relu2:
      return (x < 0 ? Vec{} : x * x) * up;
    case ActivationFunction::swiglu_oai: {
      const Vec gate = at_most(x, activation.limit);
      return gate * sigmoid(gate * activation.alpha) * (clamp(up, activation.limit) + 1);
    }
    case ActivationFunction::clamped_silu:
      return silu(at_most(x, activation.limit)) * clamp(up, activation.limit);
    case ActivationFunction::soft_cap:
      // Sampling must still see a logit that is not a number.
      return x == x ? (2 * sigmoid(x * (2 / activation.limit)) - 1) * activation.limit * up : x;
    case ActivationFunction::scale:
      return x * activation.alpha * up;
    default:
      return x * up;
  }
}

ALWAYS_INLINE float* row_of(View view, long row) { return view.data + row * view.stride; }

ALWAYS_INLINE void store_or_add(float* out, Vec value, long count, bool add) {
  store_partial(out, add ? value + load_partial(out, count) : value, count);
}

// Calls function(row) for every row. A thread takes several short rows at once, since they are over quickly.
template <class Function>
void for_each_row(ThreadPool& threads, View view, const Function& function) {
  constexpr long kValuesPerTask = 8192;
  const long rows_per_task = cdiv(kValuesPerTask, view.columns);
  parallel_for(threads, cdiv(view.rows, rows_per_task), [&](long task, int) {
    for (long row = task * rows_per_task; row < min_long((task + 1) * rows_per_task, view.rows); row++) function(row);
  });
}

void activate(ThreadPool& threads, View x, Activation activation, View up, View out, bool add_to_out) {
  for_each_row(threads, out, [&](long row) {
    for (long i = 0; i < out.columns; i += kLanes) {
      const long count = out.columns - i;
      const Vec input = x.columns == 1 ? broadcast(*row_of(x, row)) : load_partial(row_of(x, row) + i, count);
      const Vec factor = up.data ? load_partial(row_of(up, row) + i, count) : broadcast(1);
      store_or_add(row_of(out, row) + i, apply(activation, input, factor), count, add_to_out);
    }
  });
}

void normalize_group(const float* x, NormArgs args, long first_column, float* out) {
  const long size = args.group_size;
  Vec sums{};
  for (long i = 0; i < size && args.bias; i += kLanes) sums += load_partial(x + i, size - i);
  const float mean = sum_of(sums) / size;
  const auto centred = [&](long i) { return load_partial(x + i, size - i, mean) - mean; };
  Vec squares{};
  for (long i = 0; i < size; i += kLanes) squares = mul_add(centred(i), centred(i), squares);
  const float factor = 1 / __builtin_sqrtf(sum_of(squares) / size + args.eps);
  for (long i = 0; i < size; i += kLanes) {
    Vec value = centred(i) * factor * load_partial(args.weight + first_column + i, size - i);
    if (args.bias) value += load_partial(args.bias + first_column + i, size - i);
    store_or_add(out + i, value, size - i, args.add_to_out);
  }
}

void normalize(ThreadPool& threads, View x, NormArgs args, View out) {
  for_each_row(threads, x, [&](long row) {
    for (long column = 0; column < x.columns; column += args.group_size)
      normalize_group(row_of(x, row) + column, args, column, row_of(out, row) + column);
  });
}

}  // namespace
}  // namespace baton
