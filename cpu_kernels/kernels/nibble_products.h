// Two ways to multiply 4-bit codes in 16 bits. Upcasting them to float32 costs more than reading
// them does.
//
// A lane holds 8 consecutive codes, and a step is one vector of them. A step of a packed row of the
// left operand is four vectors, of which the j-th pairs each lane's values j and j + 4, and then
// room for a vector of scales.
#pragma once

#include "kernels/elements.h"

namespace jmoe {
namespace {

constexpr Index kCodesPerLane = 8;
constexpr Index kStep = kCodesPerLane * kLanes;
constexpr Index kPackedStep = 5 * kLanes;

// One step of a row of the weights, with the scale and any zero point of each lane's codes.
struct NibbleStep {
  Words nibbles;
  Floats scale;
  Bytes zero_points = {};
};

// Sets `x[j]` to value j of each lane. `values` is one step, with room for a vector more.
JMOE_INLINE void load_by_lane(const float* values, Floats (&x)[kCodesPerLane]) {
  for (int first = 0; first < kCodesPerLane; first += kLanes) {
    Ints square[kLanes];
    JMOE_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load<Ints>(values + i * kCodesPerLane + first);
    transpose(square);
    JMOE_UNROLL
    for (int j = 0; j < std::min<int>(kLanes, kCodesPerLane); ++j) x[first + j] = Floats(square[j]);
  }
}

// In 16-bit integers. A lane's 8 values share a power-of-two scale, and so keep 15 bits of their
// largest. A second plane of integers can hold what the first one rounded off, which makes the
// product as exact as one in float32, for values between about 1e-29 and 1e35.

// Twice each code, which is an integer. It goes into the high byte of 16 bits.
constexpr std::int8_t kE2m1Doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr std::int8_t kInt4Doubled[16] = {-16, -14, -12, -10, -8, -6, -4, -2,
                                          0,   2,   4,   6,   8,  10, 12, 14};

// What one step of those 16 bits is worth. Codes with a zero point are not doubled.
constexpr float int16_unit(Element element) { return has_zero_point(element) ? 0x1p-8f : 0x1p-9f; }

inline void pack_int16_step(const float* values, Index planes, float* out, Index plane_stride) {
  Floats x[kCodesPerLane];
  load_by_lane(values, x);
  Ints top = Ints(broadcast(0x1p-98f));  // The second plane's scale stays a normal number.
  JMOE_UNROLL
  for (int j = 0; j < kCodesPerLane; ++j) top = maximum(top, Ints(x[j]) & 0x7F800000);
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

template <Element kElement>
struct Int16Products {
  static constexpr bool kHasZeroPoints = has_zero_point(kElement);

  // Turns the low four bits of each byte into a signed byte.
  static JMOE_INLINE HalfWords integers(Words nibbles, Bytes zero_points) {
    if constexpr (kHasZeroPoints) {
      return HalfWords(Bytes(nibbles & 0x0F0F0F0F) - zero_points);
    } else {
      const auto* table = kElement == Element::kE2m1 ? kE2m1Doubled : kInt4Doubled;
      return HalfWords(lookup(table, Ints(nibbles & 0x0F0F0F0F)));
    }
  }

  // Adds the products of one step of one stream.
  template <int kRows, int kCount>
  static JMOE_INLINE void add(const float* lhs, Index lhs_stride, const NibbleStep& step,
                              int stream, Floats (&sums)[kRows][kCount]) {
    const HalfWords even = integers(step.nibbles, step.zero_points);
    const HalfWords odd = integers(step.nibbles >> 4, step.zero_points);
    const HalfWords codes[4] = {even << 8, odd << 8, even & 0xFF00, odd & 0xFF00};
    JMOE_UNROLL
    for (int i = 0; i < kRows; ++i, lhs += lhs_stride) {
      Ints dot = {};
      JMOE_UNROLL
      for (int j = 0; j < 4; ++j) {
        dot += multiply_pairs(Shorts(codes[j]), load<Shorts>(lhs + j * kLanes));
      }
      const Floats both_scales = step.scale * load(lhs + 4 * kLanes);
      sums[i][stream] = multiply_add(to_floats(dot), both_scales, sums[i][stream]);
    }
  }
};

// In pairs of bfloat16, where a `Dot` has those and the left operand may be rounded to them.

constexpr std::uint16_t kE2m1Bfloats[16] = {0x0000, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040,
                                            0x4080, 0x40C0, 0x8000, 0xBF00, 0xBF80, 0xBFC0,
                                            0xC000, 0xC040, 0xC080, 0xC0C0};
constexpr std::uint16_t kInt4Bfloats[16] = {0xC100, 0xC0E0, 0xC0C0, 0xC0A0, 0xC080, 0xC040,
                                            0xC000, 0xBF80, 0x0000, 0x3F80, 0x4000, 0x4040,
                                            0x4080, 0x40A0, 0x40C0, 0x40E0};

inline void pack_bfloat16_step(const float* values, float* out) {
  Floats x[kCodesPerLane];
  load_by_lane(values, x);
  JMOE_UNROLL
  for (int j = 0; j < 4; ++j) {
    const Words low = Words(round_to_bfloat16(x[j])), high = Words(round_to_bfloat16(x[j + 4]));
    store(out + j * kLanes, low >> 16 | high);
  }
}

template <class Dot, Element kElement>
struct Bfloat16Products {
  static constexpr bool kHasZeroPoints = false;

  template <int kRows, int kCount>
  static JMOE_INLINE void add(const float* lhs, Index lhs_stride, const NibbleStep& step,
                              int stream, Floats (&sums)[kRows][kCount]) {
    const auto* table = kElement == Element::kE2m1 ? kE2m1Bfloats : kInt4Bfloats;
    Floats codes[4];
    JMOE_UNROLL
    for (int j = 0; j < 4; ++j) codes[j] = Dot::lookup_nibbles(table, step.nibbles >> 4 * j);
    JMOE_UNROLL
    for (int i = 0; i < kRows; ++i, lhs += lhs_stride) {
      Floats dot = {};
      JMOE_UNROLL
      for (int j = 0; j < 4; ++j) dot = Dot::accumulate(codes[j], load(lhs + j * kLanes), dot);
      sums[i][stream] = multiply_add(dot, step.scale, sums[i][stream]);
    }
  }
};

}  // namespace
}  // namespace jmoe
