// The format of `--quantization int4`: groups of 32 weights from 0 to 15, each with one 16-bit word. That holds a scale
// with six bits of exponent and six of mantissa, and below them the zero point. A weight thus takes 4.5 bits.
#pragma once

#include <cstdint>

#include "thread_pool.h"

namespace baton {

constexpr long kW4A8GroupSize = 32;

// Rounds [rows, columns] floats into this format, with the columns a whole number of groups. `nibbles` gets two weights
// a byte. `scales` gets a float for each group, with the zero point in its lowest bits. Returns false if a weight is
// not finite or too large.
bool round_to_w4a8(ThreadPool&, const float* weights, long rows, long columns, uint8_t* nibbles, uint32_t* scales);

namespace {

constexpr int kW4A8DroppedMantissaBits = 17;
constexpr uint32_t kW4A8SmallestScaleBits = (127 - 47) << 23;  // 2^-47
constexpr uint32_t kW4A8NumScales = 1 << 12;

// Returns the bits of a word's scale as a float. It takes one word or a vector of them.
template <class Words>
constexpr Words w4a8_scale_bits(Words words) {
  return (words >> 4 << kW4A8DroppedMantissaBits) + kW4A8SmallestScaleBits;
}

// Returns the word for one of the floats that `round_to_w4a8` writes.
constexpr uint16_t w4a8_word(uint32_t scale_bits) {
  return (scale_bits - kW4A8SmallestScaleBits) >> kW4A8DroppedMantissaBits << 4 | (scale_bits & 15);
}

}  // namespace
}  // namespace baton
