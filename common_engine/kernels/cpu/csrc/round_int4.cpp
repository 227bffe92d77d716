// Rounds weights to four bits. Rounding to nearest spends the 16 levels on a group's whole range, which one outlier can
// stretch. This tries many scales and zero points for each group, and keeps those with the least squared error.
//
// It is compiled once, for the baseline instruction set, so every machine gets the same bytes.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "simd.h"
#include "w4a8.h"

namespace baton {
namespace {

constexpr float kMaxLevel = 15;
// The search starts a little above the scale that covers the range, and ends at about 0.8 of it.
constexpr int kScalesAbove = 6;
constexpr int kScalesBelow = 20;
constexpr int kScaleStep = 2;

struct Grid {
  uint32_t scale_bits;
  float zero_point;

  float scale() const { return std::bit_cast<float>(scale_bits); }
};

// Returns the nearest level of each weight, less the zero point.
ALWAYS_INLINE Vec nearest_levels(Vec scaled, Grid grid) {
  const Vec rounder = broadcast(12582912.f);
  const Vec above_lowest = maximum(scaled, broadcast(-grid.zero_point));
  const Vec highest = broadcast(kMaxLevel - grid.zero_point);
  return (above_lowest < highest ? above_lowest : highest) + rounder - rounder;
}

float squared_error(const float* group, Grid grid) {
  const float inverse_scale = 1 / grid.scale();
  Vec errors[2] = {};
  UNROLL for (long i = 0; i < kW4A8GroupSize; i += kLanes) {
    const Vec scaled = load(group + i) * inverse_scale;
    const Vec error = scaled - nearest_levels(scaled, grid);
    errors[i / kLanes % 2] += error * error;
  }
  return sum_of(errors[0] + errors[1]) * grid.scale() * grid.scale();
}

// Returns false if no scale can hold the group.
bool choose_grid(const float* group, Grid& best) {
  if (!std::all_of(group, group + kW4A8GroupSize, [](float weight) { return std::isfinite(weight); })) return false;
  // A zero point is one of the levels, so the range must include 0.
  const float low = std::min(*std::min_element(group, group + kW4A8GroupSize), 0.f);
  const float high = std::max(*std::max_element(group, group + kW4A8GroupSize), 0.f);
  const uint32_t covering_bits = std::max(std::bit_cast<uint32_t>((high - low) / kMaxLevel), kW4A8SmallestScaleBits);
  const long covering = (covering_bits - kW4A8SmallestScaleBits) >> kW4A8DroppedMantissaBits;
  if (covering + kScalesAbove >= kW4A8NumScales) return false;
  float least_error = kInfinity;
  for (long index = covering + kScalesAbove; index >= std::max(covering - kScalesBelow, 0L); index -= kScaleStep) {
    Grid grid{w4a8_scale_bits(uint32_t(index) << 4), 0};
    const float centred = kMaxLevel / 2 - (low + high) / 2 / grid.scale();
    const int below = std::clamp(centred, 0.f, kMaxLevel - 1);
    for (const int zero_point : {below, below + 1}) {
      grid.zero_point = zero_point;
      const float error = squared_error(group, grid);
      if (error >= least_error) continue;
      least_error = error;
      best = grid;
    }
  }
  return true;
}

void write_levels(const float* group, Grid grid, uint8_t* nibbles) {
  for (long i = 0; i < kW4A8GroupSize; i += kLanes) {
    const Vec levels = nearest_levels(load(group + i) * (1 / grid.scale()), grid) + grid.zero_point;
    for (int lane = 0; lane < kLanes; lane += 2) nibbles[(i + lane) / 2] = levels[lane] + 16 * levels[lane + 1];
  }
}

}  // namespace

bool round_to_w4a8(ThreadPool& threads, const float* weights, long rows, long columns, uint8_t* nibbles,
                   uint32_t* scales) {
  const long groups_per_row = columns / kW4A8GroupSize;
  std::atomic<bool> is_in_range = true;
  parallel_for(threads, rows, [&](long row, int) {
    for (long index = row * groups_per_row; index < (row + 1) * groups_per_row; index++) {
      const float* const group = weights + index * kW4A8GroupSize;
      Grid grid{};
      if (!choose_grid(group, grid)) {
        is_in_range = false;
        return;
      }
      write_levels(group, grid, nibbles + index * kW4A8GroupSize / 2);
      scales[index] = grid.scale_bits | uint32_t(grid.zero_point);
    }
  });
  return is_in_range;
}

}  // namespace baton
