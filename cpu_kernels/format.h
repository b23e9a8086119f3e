// The number formats of jmoe.quant, and the plain floats.
#pragma once

#include <cstdint>

namespace jmoe {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

enum class Element {
  kFloat32,
  kBfloat16,
  kFloat16,
  kE4m3,
  kE5m2,
  kE2m1,
  kInt4,
  kInt8,
  kUint4,
  kUint8,
};
enum class ScaleKind { kNone, kFloat32, kUe8m0, kUe8m0Floor, kE4m3 };

constexpr Index bits_of(Element element) {
  switch (element) {
    case Element::kFloat32:
      return 32;
    case Element::kBfloat16:
    case Element::kFloat16:
      return 16;
    case Element::kE4m3:
    case Element::kE5m2:
    case Element::kInt8:
    case Element::kUint8:
      return 8;
    default:
      return 4;
  }
}

// Whether an element is a code, which means something only beside a scale.
constexpr bool is_code(Element element) { return bits_of(element) <= 8; }

// Whether each block has a zero point, a byte that is subtracted from its codes.
constexpr bool has_zero_point(Element element) {
  return element == Element::kUint4 || element == Element::kUint8;
}

constexpr Index bytes_of(Element element, Index count) {
  return ceil_div(count * bits_of(element), 8);
}

// A value is its code, less any zero point, times the scale of its block. Floats have no scale.
struct Format {
  Element element = Element::kFloat32;
  ScaleKind scale = ScaleKind::kNone;
  Index block_rows = 1;  // A block may reach past the matrix.
  Index block_columns = 1;
};

// The numbers that a code can be. The fields are those of `Element` in jmoe/quant/elements.py.
// They serve rounding, and nothing is rounded here to codes that have a zero point.
struct CodeRange {
  float lowest, highest, target, step;
  int mantissa_bits;
};

constexpr CodeRange range_of(Element element) {
  switch (element) {
    case Element::kE4m3:
      return {-448, 448, 448, 0x1p-9f, 3};
    case Element::kE5m2:
      return {-57344, 57344, 57344, 0x1p-16f, 2};
    case Element::kE2m1:
      return {-6, 6, 6, 0.5f, 1};
    case Element::kInt8:
      return {-128, 127, 127.5f, 1, 7};
    default:
      return {-8, 7, 7.5f, 1, 4};
  }
}

}  // namespace jmoe
