// Log-softmax and token sampling. One thread handles a whole row, so the reduction order is fixed.
#pragma once

#include "simd.h"

namespace baton {
namespace {

struct Logits {
  const float* values;
  long size;

  Vec at(long i) const { return load_partial(values + i, size - i, -kInfinity); }

  // Returns NaN if the row contains one.
  float max() const {
    Vec maxima = broadcast(-kInfinity);
    Ints is_nan{};
    for (long i = 0; i < size; i += kLanes) {
      const Vec value = at(i);
      maxima = maximum(value, maxima);
      is_nan |= value != value;
    }
    return any_of(is_nan) ? __builtin_nanf("") : max_of(maxima);
  }

  long index_of(float value) const {
    long i = 0;
    while (!any_of(at(i) == value)) i += kLanes;
    while (values[i] != value) i++;
    return i;
  }
};

void log_softmax(ThreadPool& threads, const float* logits, long rows, long vocab_size, float* out) {
  parallel_for(threads, rows, [&](long row, int) {
    const Logits row_logits{logits + row * vocab_size, vocab_size};
    const float max = row_logits.max();
    Vec sums{};
    for (long i = 0; i < vocab_size; i += kLanes) sums += pow2((row_logits.at(i) - max) * kLog2E);
    const float log_sum = __builtin_log(sum_of(sums));
    for (long i = 0; i < vocab_size; i += kLanes)
      store_partial(out + row * vocab_size + i, row_logits.at(i) - max - log_sum, vocab_size - i);
  });
}

// Maps the bits of floats to integers that sort in the same order. It is its own inverse.
constexpr int32_t sortable(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// Returns the highest threshold that keeps tokens with a total `mass` of at least `target`. It is a binary search over
// the bits of a float, so it takes at most 32 passes and no sort.
template <class Mass>
float find_threshold(const Logits& logits, float max, float target, const Mass& mass) {
  const auto value_of = [](long rank) { return __builtin_bit_cast(float, sortable(rank)); };
  long low = sortable(__builtin_bit_cast(int32_t, -kInfinity));
  long high = sortable(__builtin_bit_cast(int32_t, max));
  while (low < high) {
    const long middle = low + (high - low + 1) / 2;
    const Vec min_logit = broadcast(value_of(middle));
    Vec sums{};
    for (long i = 0; i < logits.size; i += kLanes) sums += logits.at(i) >= min_logit ? mass(i) : Vec{};
    if (sum_of(sums) >= target)
      low = middle;
    else
      high = middle - 1;
  }
  return value_of(low);
}

ALWAYS_INLINE Bits murmur3_mix(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// Returns noise in (0, 1) that depends only on the key and the token id. `reference.py` has the same noise.
ALWAYS_INLINE Vec uniform_noise(const uint32_t (&key)[2], long first_token) {
  const Bits hash = murmur3_mix(murmur3_mix(Bits(lane_numbers() + int32_t(first_token)) ^ key[0]) + key[1]);
  return (__builtin_convertvector(Ints(hash >> 1), Vec) + 0.5f) * 0x1.fffffep-32f;
}

// Samples a token as argmax(weight / exponential noise), which is the Gumbel-max trick.
long gumbel_max(const float* weights, long size, const uint32_t (&key)[2]) {
  long winner = -1;
  float best = 0;
  for (long i = 0; i < size; i += kLanes) {
    const Vec weight = load(weights + i);
    const Vec noise = uniform_noise(key, i);
    // Since -log(1 - noise) >= noise, nearly all tokens can be ruled out without a logarithm.
    const Ints may_win = weight > noise * best;
    if (!any_of(may_win)) continue;
    for (int lane = 0; lane < kLanes; lane++) {
      const float score = may_win[lane] ? weight[lane] / -__builtin_log1pf(-noise[lane]) : 0;
      if (score > best) {
        best = score;
        winner = i + lane;
      }
    }
  }
  return winner;
}

long sample_token(const Logits& logits, const SamplingRow& params, float* weights) {
  const float max = logits.max();
  if (!__builtin_isfinite(max)) return -1;
  if (params.temperature == 0) return logits.index_of(max);

  // Drops the tokens whose logit is below `min_logit`, and returns the weight that is left.
  const auto keep_from = [&](float min_logit) {
    Vec sums{};
    for (long i = 0; i < logits.size; i += kLanes) {
      const Vec weight = logits.at(i) >= min_logit ? load(weights + i) : Vec{};
      store(weights + i, weight);
      sums += weight;
    }
    return sum_of(sums);
  };
  const float scale = kLog2E / params.temperature;
  for (long i = 0; i < logits.size; i += kLanes) {
    const Vec weight = pow2((logits.at(i) - max) * scale);
    store(weights + i, weight >= params.min_p ? weight : Vec{});
  }
  const float total = keep_from(
      params.top_k ? find_threshold(logits, max, params.top_k, [](long) { return broadcast(1); }) : -kInfinity);
  if (params.top_p < 1)
    keep_from(find_threshold(logits, max, params.top_p * total, [&](long i) { return load(weights + i); }));
  return gumbel_max(weights, logits.size, params.noise);
}

// A row with no finite maximum gets the token -1.
void sample(ThreadPool& threads, const float* logits, long rows, long vocab_size, const SamplingRow* sampling_rows,
            int32_t* tokens) {
  const long stride = round_up(vocab_size, kCacheLine);
  float* const scratch = reinterpret_cast<float*>(threads.workspace(threads.threads() * stride * sizeof(float)));
  parallel_for(threads, rows, [&](long row, int thread) {
    tokens[row] = sample_token({logits + row * vocab_size, vocab_size}, sampling_rows[row], scratch + thread * stride);
  });
}

}  // namespace
}  // namespace baton
