// The number formats from their definitions, one number at a time. It shares no arithmetic with
// the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "format.h"

namespace jmoe::test {

using Table = std::vector<std::vector<double>>;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline double small_float(std::uint32_t bits, int exponent_bits, int mantissa_bits) {
  const int mantissa = bits % (1u << mantissa_bits);
  const int exponent = (bits >> mantissa_bits) % (1u << exponent_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::ldexp(exponent ? mantissa + (1 << mantissa_bits) : mantissa,
                                 std::max(exponent, 1) - bias - mantissa_bits);
  return bits >> (exponent_bits + mantissa_bits) ? -size : size;
}

// The number that some bits stand for. An infinity counts as NaN.
inline double value_of(Element element, std::uint32_t bits) {
  switch (element) {
    case Element::kFloat32:
      return (bits >> 23) % 256 == 255 ? kNan : small_float(bits, 8, 23);
    case Element::kBfloat16:
      return (bits >> 7) % 256 == 255 ? kNan : small_float(bits, 8, 7);
    case Element::kFloat16:
      return (bits >> 10) % 32 == 31 ? kNan : small_float(bits, 5, 10);
    case Element::kE4m3:
      return bits % 128 == 127 ? kNan : small_float(bits, 4, 3);
    case Element::kE5m2:
      return (bits >> 2) % 32 == 31 ? kNan : small_float(bits, 5, 2);
    case Element::kE2m1:
      return small_float(bits, 2, 1);
    case Element::kInt4:
      return static_cast<double>(bits) - 8;
    case Element::kInt8:
      return static_cast<std::int8_t>(bits);
    default:
      return bits;
  }
}

// The nearest code or 16-bit float, with ties to even, by bisection over its positive bits.
inline double nearest(Element element, double x) {
  if (element == Element::kInt4) return std::clamp(std::nearbyint(x), -8.0, 7.0);
  if (element == Element::kInt8) return std::clamp(std::nearbyint(x), -128.0, 127.0);
  std::uint32_t low = 0, high = (1u << (bits_of(element) - 1)) - 1;
  while (high - low > 1) {
    const std::uint32_t middle = (low + high) / 2;
    (value_of(element, middle) <= std::abs(x) ? low : high) = middle;
  }
  const double below = value_of(element, low), above = value_of(element, high);
  const double halfway = (below + above) / 2;
  const bool goes_up = std::abs(x) > halfway || (std::abs(x) == halfway && low % 2 == 1);
  return std::copysign(goes_up ? above : below, x);
}

inline double largest_in(const Table& x, Index row, Index rows, Index column, Index columns) {
  double most = 0;
  for (Index i = row; i < std::min(row + rows, std::ssize(x)); ++i) {
    for (Index j = column; j < std::min(column + columns, std::ssize(x[i])); ++j) {
      most = std::max(most, std::abs(x[i][j]));
    }
  }
  return most;
}

inline double scale_for(ScaleKind kind, double maximum, double target, double global) {
  switch (kind) {
    case ScaleKind::kFloat32:
      return maximum / target;
    case ScaleKind::kUe8m0:
      return std::exp2(std::ceil(std::log2(maximum / target)));
    case ScaleKind::kUe8m0Floor:
      return std::exp2(std::ilogb(maximum) - std::ilogb(target));
    case ScaleKind::kE4m3:
      return global * nearest(Element::kE4m3, std::max(maximum / target / global, 0x1p-9));
    default:
      return 1;
  }
}

// What a matrix reads as after it has been quantized.
inline Table rounded(const Table& x, const Format& format) {
  if (x.empty()) return x;
  const Index rows = std::ssize(x), columns = std::ssize(x[0]);
  const double target = range_of(format.element).target;
  const double global = largest_in(x, 0, rows, 0, columns) / (target * 448);
  Table result = x;
  for (Index top = 0; top < rows; top += format.block_rows) {
    for (Index left = 0; left < columns; left += format.block_columns) {
      const double maximum = largest_in(x, top, format.block_rows, left, format.block_columns);
      const double scale = scale_for(format.scale, maximum, target, global);
      for (Index i = top; i < std::min(top + format.block_rows, rows); ++i) {
        for (Index j = left; j < std::min(left + format.block_columns, columns); ++j) {
          result[i][j] = scale * nearest(format.element, x[i][j] / scale);
        }
      }
    }
  }
  return result;
}

inline Table transposed(const Table& x) {
  Table result(x[0].size());
  for (const auto& row : x) {
    for (std::size_t j = 0; j < row.size(); ++j) result[j].push_back(row[j]);
  }
  return result;
}

// `a @ b.T`.
inline Table dots(const Table& a, const Table& b) {
  Table result(a.size(), std::vector<double>(b.size()));
  for (std::size_t i = 0; i < a.size(); ++i) {
    for (std::size_t j = 0; j < b.size(); ++j) {
      const double *left = a[i].data(), *right = b[j].data();
      double total = 0;
      for (std::size_t k = 0, depth = a[i].size(); k < depth; ++k) total += left[k] * right[k];
      result[i][j] = total;
    }
  }
  return result;
}

// The relative L2 error of the worst row. It is NaN if a value is.
inline double worst_error(const Table& actual, const Table& expected) {
  if (actual.size() != expected.size()) return kNan;
  double worst = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    double error = 0, size = 1e-300;
    for (std::size_t j = 0; j < expected[i].size(); ++j) {
      error += std::pow(actual[i].at(j) - expected[i][j], 2);
      size += std::pow(expected[i][j], 2);
    }
    if (std::isnan(error)) return kNan;
    worst = std::max(worst, std::sqrt(error / size));
  }
  return worst;
}

}  // namespace jmoe::test
