// Log-softmax and token sampling. One thread takes a whole row, so sums keep their order.
#pragma once

#include "simd.h"

namespace baton {
namespace {

struct Logits {
  const float* values;
  long size;

  Vec at(long i) const { return load_some(values + i, size - i, -kInfinity); }

  // NaN if the row holds one.
  float max() const {
    Vec maxima = splat(-kInfinity);
    Ints broken{};
    for (long i = 0; i < size; i += kLanes) {
      const Vec value = at(i);
      maxima = maximum(value, maxima);
      broken |= value != value;
    }
    return any_of(broken) ? __builtin_nanf("") : max_of(maxima);
  }

  long index_of(float value) const {
    long i = 0;
    while (!any_of(at(i) == value)) i += kLanes;
    while (values[i] != value) i++;
    return i;
  }
};

void log_softmax(ThreadPool& threads, const float* logits, long rows, long vocab, float* out) {
  parallel_for(threads, rows, [&](long row, int) {
    const Logits line{logits + row * vocab, vocab};
    const float max = line.max();
    Vec sums{};
    for (long i = 0; i < vocab; i += kLanes) sums += pow2((line.at(i) - max) * kLog2E);
    const float log_sum = __builtin_log(sum_of(sums));
    for (long i = 0; i < vocab; i += kLanes) store_some(out + row * vocab + i, line.at(i) - max - log_sum, vocab - i);
  });
}

// Maps floats to integers of the same order, and back.
constexpr int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// The highest logit such that it and those above it have a total `mass` of `target` or more.
// Bisecting the floats takes at most 32 passes, and no sort.
template <class Mass>
float cutoff(const Logits& logits, float max, float target, const Mass& mass) {
  const auto value_of = [](long rank) { return __builtin_bit_cast(float, ordered(rank)); };
  long low = ordered(__builtin_bit_cast(int32_t, -kInfinity)), high = ordered(__builtin_bit_cast(int32_t, max));
  while (low < high) {
    const long middle = low + (high - low + 1) / 2;
    const Vec floor = splat(value_of(middle));
    Vec sums{};
    for (long i = 0; i < logits.size; i += kLanes) sums += logits.at(i) >= floor ? mass(i) : Vec{};
    if (sum_of(sums) >= target)
      low = middle;
    else
      high = middle - 1;
  }
  return value_of(low);
}

ALWAYS_INLINE Bits scramble(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// In (0, 1), and a function of the key and the token alone. `reference.py` has the same one.
ALWAYS_INLINE Vec uniform_noise(const uint32_t (&key)[2], long first_token) {
  const Bits hash = scramble(scramble(Bits(lane_numbers() + int32_t(first_token)) ^ key[0]) + key[1]);
  return (__builtin_convertvector(Ints(hash >> 1), Vec) + 0.5f) * 0x1.fffffep-32f;
}

// Each token draws an exponential waiting time, divided by its weight, and the first to arrive wins.
long race(const float* weights, long size, const uint32_t (&key)[2]) {
  long winner = -1;
  float best = 0;
  for (long i = 0; i < size; i += kLanes) {
    const Vec weight = load(weights + i), noise = uniform_noise(key, i);
    // The time is at least the noise, so nearly all tokens lose without a logarithm.
    const Ints contenders = weight > noise * best;
    if (!any_of(contenders)) continue;
    for (int lane = 0; lane < kLanes; lane++) {
      const float speed = contenders[lane] ? weight[lane] / -__builtin_log1pf(-noise[lane]) : 0;
      if (speed > best) best = speed, winner = i + lane;
    }
  }
  return winner;
}

long draw_token(const Logits& logits, const Draw& draw, float* weights) {
  const float max = logits.max();
  if (!__builtin_isfinite(max)) return -1;
  if (draw.temperature == 0) return logits.index_of(max);

  // Drops the tokens whose logit is below `floor`, and returns the weight that is left.
  const auto keep_from = [&](float floor) {
    Vec sums{};
    for (long i = 0; i < logits.size; i += kLanes) {
      const Vec weight = logits.at(i) >= floor ? load(weights + i) : Vec{};
      store(weights + i, weight);
      sums += weight;
    }
    return sum_of(sums);
  };
  const float scale = kLog2E / draw.temperature;
  for (long i = 0; i < logits.size; i += kLanes) {
    const Vec weight = pow2((logits.at(i) - max) * scale);
    store(weights + i, weight >= draw.min_p ? weight : Vec{});
  }
  const float total =
      keep_from(draw.top_k ? cutoff(logits, max, draw.top_k, [](long) { return splat(1); }) : -kInfinity);
  if (draw.top_p < 1) keep_from(cutoff(logits, max, draw.top_p * total, [&](long i) { return load(weights + i); }));
  return race(weights, logits.size, draw.noise);
}

// A row with no finite maximum gets the token -1.
void sample(ThreadPool& threads, const float* logits, long rows, long vocab, const Draw* draws, int32_t* tokens) {
  const long stride = round_up(vocab, kCacheLine);
  float* const scratch = reinterpret_cast<float*>(threads.workspace(threads.threads() * stride * sizeof(float)));
  parallel_for(threads, rows, [&](long row, int thread) {
    tokens[row] = draw_token({logits + row * vocab, vocab}, draws[row], scratch + thread * stride);
  });
}

}  // namespace
}  // namespace baton
