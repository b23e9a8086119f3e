// The ways in which `float_dots` reads a step of one row of weights, two vectors at a time.
//
// Taking even and odd columns apart needs no shuffle, which is the cheapest way where there is one.
// The left operand is then packed to match: a vector of even columns, and one of odd ones, in turn.
#pragma once

#include "kernels/elements.h"
#include "kernels/float32_dot.h"

namespace jmoe {
namespace {

template <Element kStored>
struct InOrder {
  using Dot = Float32Dot;
  static constexpr Element kElement = kStored;
  static constexpr int kParts = 1;

  JMOE_INLINE void read(const std::uint8_t* from, int, Floats (&out)[2]) {
    decode<kElement>(from, out);
  }
  bool has_missed_nan() const { return false; }
};

struct SplitBfloat16 {
  using Dot = Float32Dot;
  static constexpr Element kElement = Element::kBfloat16;
  static constexpr int kParts = 1;

  JMOE_INLINE void read(const std::uint8_t* from, int, Floats (&out)[2]) {
    const Words pairs = load<Words>(from);
    out[0] = Floats(pairs << 16);
    out[1] = Floats(pairs & 0xFFFF0000);
  }
  bool has_missed_nan() const { return false; }
};

// Part 0 is the even columns, and part 1 the odd ones. NaN reads as a number, and is noted.
struct SplitE4m3 {
  using Dot = Float32Dot;
  static constexpr Element kElement = Element::kE4m3;
  static constexpr int kParts = 2;

  JMOE_INLINE void read(const std::uint8_t* from, int part, Floats (&out)[2]) {
    HalfWords pairs = load<HalfWords>(from);
    if (part == 0) {
      const Bytes negative = Bytes(pairs) | 0x80;
      highest = highest > negative ? highest : negative;
      pairs <<= 8;
    }
    upcast_float16(Shorts(HalfWords(Shorts(pairs) >> 1) & 0xBF80), out);
  }
  bool has_missed_nan() const { return largest(Ints(Words(highest == 0xFF) >> 1)) != 0; }

  Bytes highest = {};  // Of the codes with their signs set. Only NaN reaches 0xFF.
};

// For a `Dot` that multiplies pairs of bfloat16, which holds every e4m3 code exactly.
template <class PairDot, Element kStored>
struct InPairs {
  using Dot = PairDot;
  static constexpr Element kElement = kStored;
  static constexpr int kParts = 1;

  JMOE_INLINE void read(const std::uint8_t* from, int, Floats (&out)[2]) {
    if constexpr (kElement == Element::kE4m3) {
      Dot::decode_e4m3(from, out);
    } else {
      out[0] = load(from);
      out[1] = load(from + kVectorBytes);
    }
  }
  bool has_missed_nan() const { return false; }
};

inline bool holds_e4m3_nan(const std::uint8_t* codes, Index count) {
  return std::memchr(codes, 0x7F, count) || std::memchr(codes, 0xFF, count);
}

// Puts a row, whose length is a multiple of `kDecoded`, in the order of the split decoders.
inline void split_even_and_odd(float* row, Index count) {
  const Ints lane = lane_numbers(), even = (2 * lane) & (kLanes - 1);
  for (Index i = 0; i < count; i += kDecoded) {
    const Floats first = load(row + i), second = load(row + i + kLanes);
    JMOE_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      store(row + i + odd * kLanes,
            lane < kLanes / 2 ? permute(first, even + odd) : permute(second, even + odd));
    }
  }
}

}  // namespace
}  // namespace jmoe
