#include "rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace jmoe {
namespace {

constexpr float kSmallestScale = 0x1p-126f;
constexpr float kSmallestE4m3Scale = 0x1p-6f;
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
  constexpr int kDropped = kMantissaBits - range_of(Element::kE4m3).mantissa_bits;
  const int bits = std::bit_cast<int>(
      std::clamp(float32_scale(maximum, target), kSmallestE4m3Scale, kLargestE4m3Scale));
  const int half_to_even = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  return std::bit_cast<float>((bits + half_to_even) >> kDropped << kDropped);
}

float global_scale(const std::vector<float>& maxima, float target) {
  float largest = 0;
  for (float maximum : maxima) {
    if (std::isfinite(maximum)) largest = std::max(largest, maximum);
  }
  return std::max(largest * (1 / (target * kLargestE4m3Scale)),
                  kSmallestScale / kSmallestE4m3Scale);
}

}  // namespace

Rounding choose_rounding(const Kernels& kernels, const Matrix& matrix, const Format& format) {
  Rounding rounding;
  rounding.format = format;
  if (format.scale == ScaleKind::kNone) return rounding;

  rounding.scales_per_row = ceil_div(matrix.columns, format.block_columns);
  rounding.scales.resize(ceil_div(matrix.rows, format.block_rows) * rounding.scales_per_row);
  kernels.block_maxima(matrix, format, rounding.scales.data());

  const float target = range_of(format.element).target;
  if (format.scale == ScaleKind::kE4m3) {
    rounding.global_scale = global_scale(rounding.scales, target);
  }
  const float over_global = 1 / rounding.global_scale;
  for (float& scale : rounding.scales) {
    const float maximum = scale;
    if (!std::isfinite(maximum)) {
      scale = std::numeric_limits<float>::quiet_NaN();
    } else if (format.scale == ScaleKind::kFloat32) {
      scale = float32_scale(maximum, target);
    } else if (format.scale == ScaleKind::kE4m3) {
      scale = e4m3_scale(maximum * over_global, target);
    } else {
      scale = power_of_two_scale(maximum, target, format.scale == ScaleKind::kUe8m0);
    }
  }
  return rounding;
}

}  // namespace jmoe
