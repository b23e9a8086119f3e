// Seeded operands. Each array is allocated at its exact size, so the sanitizer sees any overrun.
#pragma once

#include <bit>
#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "grouped_gemms.h"
#include "oracle.h"

namespace jmoe::test {

constexpr Index kWhole = Index{1} << 30;
constexpr Format kFloat32 = {Element::kFloat32}, kBfloat16 = {Element::kBfloat16};
constexpr Format kFloat16 = {Element::kFloat16};
constexpr Format kFp8Block = {Element::kE4m3, ScaleKind::kFloat32, 16, 128};
constexpr Format kFp8Tile = {Element::kE4m3, ScaleKind::kFloat32, 1, 128};
constexpr Format kMxfp4 = {Element::kE2m1, ScaleKind::kUe8m0, 1, 32};
constexpr Format kNvfp4 = {Element::kE2m1, ScaleKind::kE4m3, 1, 16};
constexpr Format kInt8Rows = {Element::kInt8, ScaleKind::kFloat32, 1, kWhole};
constexpr Format kCodeFormats[] = {
    kFp8Block,
    kMxfp4,
    kNvfp4,
    {Element::kE4m3, ScaleKind::kUe8m0Floor, 1, 32},
    {Element::kE4m3, ScaleKind::kFloat32, 32, 1},
    {Element::kE4m3, ScaleKind::kE4m3, 3, 7},
    {Element::kE5m2, ScaleKind::kFloat32, kWhole, kWhole},
    {Element::kInt4, ScaleKind::kFloat32, 1, 128},
    {Element::kInt4, ScaleKind::kFloat32, 2, kWhole},
    {Element::kInt4, ScaleKind::kFloat32, 1, 24},
    {Element::kInt8, ScaleKind::kFloat32, 1, 64},
};
constexpr Format kUint4 = {Element::kUint4, ScaleKind::kFloat32, 1, 32};
constexpr Format kZeroPointFormats[] = {
    kUint4,
    {Element::kUint4, ScaleKind::kFloat32, 2, kWhole},
    {Element::kUint4, ScaleKind::kFloat32, 1, 24},
    {Element::kUint8, ScaleKind::kFloat32, 1, 128},
};

// An operand, and the numbers that each of its matrices stands for.
struct Sample {
  Operand operand;
  std::vector<Table> matrices;
};

inline std::uint32_t get_bits(const Array& array, Index index) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, static_cast<char*>(array.data) + index * array.item_bytes, array.item_bytes);
  return bits;
}

inline void set_bits(const Array& array, Index index, std::uint32_t bits) {
  std::memcpy(static_cast<char*>(array.data) + index * array.item_bytes, &bits, array.item_bytes);
}

// All rows of a result.
inline Table rows_in(const Array& array, Element element) {
  const Index columns = array.shape.back();
  Table rows(array.size() / columns);
  for (Index i = 0; i < array.size(); ++i) {
    rows[i / columns].push_back(value_of(element, get_bits(array, i)));
  }
  return rows;
}

class Inputs {
 public:
  // Its bits are all set, which is NaN.
  Array blank(std::vector<Index> shape, Index item_bytes) {
    Array array = {nullptr, item_bytes, shape};
    array.data = memory_.emplace_back(array.size() * item_bytes, 0xFF).data();
    return array;
  }

  Array integers(const std::vector<int>& values) {
    const Array array = blank({std::ssize(values)}, 4);
    for (Index i = 0; i < array.size(); ++i) set_bits(array, i, values[i]);
    return array;
  }

  // The token of each of some rows.
  std::vector<int> tokens(Index num_rows, Index num_tokens) {
    std::vector<int> chosen(num_rows);
    for (int& token : chosen) token = random_() % num_tokens;
    return chosen;
  }

  Sample sample(const Format& format, const std::vector<Index>& shape) {
    const Index rank = std::ssize(shape), rows = shape[rank - 2], columns = shape[rank - 1];
    const Index count = rank == 3 ? shape[0] : 1, item_bytes = bytes_of(format.element, 1);
    const Index down = ceil_div(rows, format.block_rows);
    const Index across = ceil_div(columns, format.block_columns);
    const auto shaped = [&](Index a, Index b) {
      return rank == 3 ? std::vector{count, a, b} : std::vector{a, b};
    };
    Operand operand = {{}, {}, {}, format, columns, std::nullopt};
    operand.values =
        blank(shaped(rows, bytes_of(format.element, columns) / item_bytes), item_bytes);
    std::vector<double> scales(count * down * across, 1), globals(count * down, 1);
    if (is_code(format.element)) {
      operand.scales = blank(shaped(down, across), format.scale == ScaleKind::kFloat32 ? 4 : 1);
      scales = fill_scales(operand.scales, format.scale);
    }
    if (format.scale == ScaleKind::kE4m3) {
      operand.global_scales = blank(shaped(down, 1), 4);
      globals = fill_scales(operand.global_scales, ScaleKind::kFloat32);
    }
    std::vector<double> zero_points(scales.size());
    if (has_zero_point(format.element)) {
      operand.zero_points = blank(shaped(down, across), 1);
      zero_points = fill_codes(operand.zero_points, format.element);
    }
    std::vector<Table> matrices(count, Table(rows));
    for (Index row = 0; row < count * rows; ++row) {
      const Index block = row / rows * down + row % rows / format.block_rows;
      for (Index j = 0; j < columns; ++j) {
        const Index index = block * across + j / format.block_columns;
        const double code = fill_value(operand, row, j) - zero_points[index];
        matrices[row / rows][row % rows].push_back(code * scales[index] * globals[block]);
      }
    }
    return {operand, matrices};
  }

 private:
  // A float is between 1/8 and 2 in size. A code is any but NaN.
  std::uint32_t random_bits(Element element) {
    const std::uint32_t bits = random_();
    if (element == Element::kFloat32) return (bits & 0x81FFFFFF) | 0x3E000000;
    if (element == Element::kBfloat16) return (bits & 0x81FF) | 0x3E00;
    if (element == Element::kFloat16) return (bits & 0x8FFF) | 0x3000;
    const std::uint32_t code = bits % (1u << bits_of(element));
    return std::isnan(value_of(element, code)) ? 0 : code;
  }

  double fill_value(const Operand& operand, Index row, Index column) {
    const Array& values = operand.values;
    const std::uint32_t bits = random_bits(operand.format.element);
    if (bits_of(operand.format.element) == 4) {
      const Index index = row * values.shape.back() + column / 2;
      set_bits(values, index, column % 2 ? get_bits(values, index) % 16 + 16 * bits : 0xF0 + bits);
    } else {
      set_bits(values, row * operand.columns + column, bits);
    }
    return value_of(operand.format.element, bits);
  }

  std::vector<double> fill_codes(const Array& array, Element element) {
    std::vector<double> codes;
    for (Index i = 0; i < array.size(); ++i) {
      set_bits(array, i, random_bits(element));
      codes.push_back(get_bits(array, i));
    }
    return codes;
  }

  std::vector<double> fill_scales(const Array& array, ScaleKind kind) {
    std::vector<double> scales;
    for (Index i = 0; i < array.size(); ++i) {
      if (kind == ScaleKind::kFloat32) {
        set_bits(array, i, random_bits(Element::kFloat32) & 0x7FFFFFFF);
        scales.push_back(value_of(Element::kFloat32, get_bits(array, i)));
      } else if (kind == ScaleKind::kE4m3) {
        set_bits(array, i, 0x28 + random_() % 32);
        scales.push_back(value_of(Element::kE4m3, get_bits(array, i)));
      } else {
        set_bits(array, i, 124 + random_() % 4);
        scales.push_back(std::exp2(get_bits(array, i) - 127.0));
      }
    }
    return scales;
  }

  std::mt19937 random_;
  std::deque<std::vector<std::uint8_t>> memory_;
};

// A pool that starts a thread for each job, and joins them all at its end.
class Threads {
 public:
  ThreadPool pool(Index count) {
    return {count, [this](std::function<void()> job) { threads_.emplace_back(std::move(job)); }};
  }

 private:
  std::vector<std::jthread> threads_;
};

}  // namespace jmoe::test
