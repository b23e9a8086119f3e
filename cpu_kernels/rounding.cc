#include "rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace jmoe {
namespace {

constexpr float kSmallestScale = 0x1p-126f;
constexpr float kSmallestE4m3Scale = range_of(Element::kE4m3).step;
constexpr float kLargestE4m3Scale = range_of(Element::kE4m3).highest;
constexpr int kMantissaBits = 23;

float float32_scale(float maximum, float target) {
  return std::max(maximum * (1 / target), kSmallestScale);
}

// The smallest UE8M0 scale is subnormal, so the next one stands in for it.
float power_of_two_scale(float maximum, float target, bool rounds_up) {
  constexpr int kMantissa = (1 << kMantissaBits) - 1;
  const int bits = std::bit_cast<int>(maximum), target_bits = std::bit_cast<int>(target);
  int exponent = (bits >> kMantissaBits) - (target_bits >> kMantissaBits) + 127;
  if (rounds_up && (bits & kMantissa) > (target_bits & kMantissa)) ++exponent;
  return std::bit_cast<float>(std::max(exponent, 1) << kMantissaBits);
}

float e4m3_scale(float maximum, float target) {
  constexpr int kBits = range_of(Element::kE4m3).mantissa_bits;
  const float scale =
      std::clamp(float32_scale(maximum, target), kSmallestE4m3Scale, kLargestE4m3Scale);
  const float binade = std::bit_cast<float>(std::bit_cast<int>(scale) & 0x7F800000);
  const float step = std::max(binade / (1 << kBits), kSmallestE4m3Scale);
  // Adding a number whose last bit is worth one step rounds to such steps, with ties to even.
  const float large = step * 0x1.8p23f;
  return (scale + large) - large;
}

// Returns the largest of the blocks' maxima, which `roundings` hold in place of their scales.
float largest_finite(const std::vector<Rounding>& roundings) {
  float largest = 0;
  for (const Rounding& rounding : roundings) {
    for (float maximum : rounding.scales) {
      if (std::isfinite(maximum)) largest = std::max(largest, maximum);
    }
  }
  return largest;
}

// It is rounded as a checkpoint that stores its reciprocal would round it.
float global_scale(float largest, float target) {
  const float scale =
      std::max(largest * (1 / (target * kLargestE4m3Scale)), kSmallestScale / kSmallestE4m3Scale);
  return 1 / (1 / scale);
}

float block_scale(float maximum, const Rounding& rounding) {
  const Format& format = rounding.format;
  const float target = range_of(format.element).target;
  if (!std::isfinite(maximum)) return std::numeric_limits<float>::quiet_NaN();
  if (format.scale == ScaleKind::kFloat32) return float32_scale(maximum, target);
  if (format.scale == ScaleKind::kE4m3) {
    return e4m3_scale(maximum * (1 / rounding.global_scale), target);
  }
  return power_of_two_scale(maximum, target, format.scale == ScaleKind::kUe8m0);
}

}  // namespace

std::vector<Rounding> choose_roundings(const Kernels& kernels, std::span<const Matrix> fused,
                                       const Format& format) {
  std::vector<Rounding> roundings(fused.size());
  for (std::size_t i = 0; i < fused.size(); ++i) {
    Rounding& rounding = roundings[i];
    rounding.format = format;
    if (format.scale == ScaleKind::kNone) continue;
    rounding.scales_per_row = ceil_div(fused[i].columns, format.block_columns);
    rounding.scales.resize(ceil_div(fused[i].rows, format.block_rows) * rounding.scales_per_row);
    kernels.block_maxima(fused[i], format, rounding.scales.data());
  }

  const bool has_global_scale = format.scale == ScaleKind::kE4m3;
  const float largest = has_global_scale || fused.size() > 1 ? largest_finite(roundings) : 0;
  for (Rounding& rounding : roundings) {
    if (has_global_scale) {
      rounding.global_scale = global_scale(largest, range_of(format.element).target);
    } else if (rounding.scales.size() == 1 && std::isfinite(rounding.scales[0])) {
      rounding.scales[0] = std::max(rounding.scales[0], largest);
    }
    for (float& scale : rounding.scales) scale = block_scale(scale, rounding);
  }
  return roundings;
}

}  // namespace jmoe
