// Dots with 4-bit weights, in 16-bit integers. Widening such codes to float32 costs more than
// reading them does.
//
// A lane holds 8 consecutive codes. It multiplies them by 8 values of the left operand that share a
// power-of-two scale, and so keep 15 bits of their largest. A second plane of integers can hold
// what the first one rounded off, which makes the product as exact as one in float32.
#pragma once

#include "kernels/dots.h"

namespace jmoe {
namespace {

constexpr Index kCodesPerLane = 8;
constexpr Index kStep = kCodesPerLane * kLanes;
// A step of a packed row is four vectors, of which the j-th pairs each lane's values j and j + 4,
// and then a vector of scales.
constexpr Index kPackedStep = 5 * kLanes;

// Twice each code, which is an integer. It goes into the high byte of 16 bits.
constexpr std::int8_t kE2m1Doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr std::int8_t kInt4Doubled[16] = {-16, -14, -12, -10, -8, -6, -4, -2,
                                          0,   2,   4,   6,   8,  10, 12, 14};
constexpr float kInt16Unit = 1.0f / 512;

// Packs one step of `values`, which needs room for a vector more.
inline void pack_int16_step(const float* values, Index planes, float* out, Index plane_stride) {
  Floats x[kCodesPerLane];
  Ints top = Ints(broadcast(0x1p-98f));  // The second plane's scale stays a normal number.
  for (int first = 0; first < kCodesPerLane; first += kLanes) {
    Ints square[kLanes];
    JMOE_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load<Ints>(values + i * kCodesPerLane + first);
    transpose(square);
    JMOE_UNROLL
    for (int j = 0; j < std::min<int>(kLanes, kCodesPerLane); ++j) {
      x[first + j] = Floats(square[j]);
      top = maximum(top, square[j] & 0x7F800000);
    }
  }
  Floats scale = infinity_as_nan(Floats(top)) * 0x1p-14f, inverse = 1 / scale;
  for (Index plane = 0; plane < planes; ++plane, out += plane_stride) {
    Words integers[kCodesPerLane];
    JMOE_UNROLL
    for (int j = 0; j < kCodesPerLane; ++j) {
      const Floats ratio = x[j] * inverse;
      // The sum's low bits are the nearest integer.
      const Floats shifted = (ratio > 32767 ? broadcast(32767) : ratio) + 0x1.8p23f;
      integers[j] = Words(shifted);
      x[j] = ratio - (shifted - 0x1.8p23f);
    }
    JMOE_UNROLL
    for (int j = 0; j < 4; ++j)
      store(out + j * kLanes, (integers[j] & 0xFFFF) | integers[j + 4] << 16);
    store(out + 4 * kLanes, scale);
    scale *= 0x1p-14f;
    inverse = broadcast(0x1p14f);
  }
}

template <Element kElement, int kRows>
JMOE_INLINE void add_int16_products(const float* lhs, Index lhs_stride, Words nibbles, Floats scale,
                                    Floats (&sums)[kRows]) {
  const auto* table = kElement == Element::kE2m1 ? kE2m1Doubled : kInt4Doubled;
  const auto even = HalfWords(lookup(table, Ints(nibbles & 0x0F0F0F0F)));
  const auto odd = HalfWords(lookup(table, Ints(nibbles >> 4 & 0x0F0F0F0F)));
  const HalfWords codes[4] = {even << 8, odd << 8, even & 0xFF00, odd & 0xFF00};
  JMOE_UNROLL
  for (int i = 0; i < kRows; ++i, lhs += lhs_stride) {
    Ints dot = {};
    JMOE_UNROLL
    for (int j = 0; j < 4; ++j)
      dot += multiply_pairs(Shorts(codes[j]), load<Shorts>(lhs + j * kLanes));
    sums[i] = multiply_add(to_floats(dot), scale * load(lhs + 4 * kLanes), sums[i]);
  }
}

template <Element kElement, int kRows>
void int16_dots(Dots& dots) {
  const Index depth = dots.depth, lhs_stride = dots.lhs_stride;
  const int shift = std::bit_width(static_cast<std::uint64_t>(dots.block_columns - 1));
  const Ints columns = lane_numbers() * kCodesPerLane, blocks = columns >> shift;
  Lookahead lookahead = dots.lookahead;
  for (Index row = 0; row < dots.num_columns; ++row) {
    const std::uint8_t* weights = dots.weights + row * dots.row_bytes;
    const float *lhs = dots.lhs, *scales = dots.scales[row];
    Floats sums[kRows] = {};
    Index k = 0;
    for (; k + kStep <= depth; k += kStep, lhs += kPackedStep, weights += kVectorBytes) {
      lookahead.advance<kStep, kVectorBytes>();
      const Floats scale = permute(load(scales + (k >> shift)), blocks);
      add_int16_products<kElement>(lhs, lhs_stride, load<Words>(weights), scale, sums);
    }
    if (k < depth) [[unlikely]] {
      std::uint8_t padded[kVectorBytes];
      copy_padded(weights, ceil_div(depth - k, 2), padded);
      // The scales past the row's end are another row's, and may be NaN.
      const Ints is_inside = columns < static_cast<int>(depth - k);
      const Floats scale = Floats(Ints(permute(load(scales + (k >> shift)), blocks)) & is_inside);
      add_int16_products<kElement>(lhs, lhs_stride, load<Words>(padded), scale, sums);
    }
    JMOE_UNROLL
    for (int i = 0; i < kRows; ++i) dots.sums[i][row] = sum(sums[i]);
  }
  dots.lookahead = lookahead;
}

}  // namespace
}  // namespace jmoe
