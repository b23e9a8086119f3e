// Converting vectors between float32 and the stored elements.
#pragma once

namespace jmoe {
namespace {

template <Element kElement>
using ElementTag = std::integral_constant<Element, kElement>;

// Calls `function` with an element as a compile-time constant.
template <class Function>
JMOE_INLINE void with_element(Element element, Function function) {
  switch (element) {
    case Element::kFloat32:
      return function(ElementTag<Element::kFloat32>{});
    case Element::kBfloat16:
      return function(ElementTag<Element::kBfloat16>{});
    case Element::kFloat16:
      return function(ElementTag<Element::kFloat16>{});
    case Element::kE4m3:
      return function(ElementTag<Element::kE4m3>{});
    case Element::kE5m2:
      return function(ElementTag<Element::kE5m2>{});
    case Element::kE2m1:
      return function(ElementTag<Element::kE2m1>{});
    case Element::kInt4:
      return function(ElementTag<Element::kInt4>{});
    case Element::kInt8:
      return function(ElementTag<Element::kInt8>{});
    case Element::kUint4:
      return function(ElementTag<Element::kUint4>{});
    case Element::kUint8:
      return function(ElementTag<Element::kUint8>{});
  }
}

// An e4m3 code is decoded to the float16 with the same bits. Its scale takes this factor, which
// undoes that.
constexpr float decoded_unit(Element element) { return element == Element::kE4m3 ? 256 : 1; }

// The high byte of each 4-bit code as a float16, whose low byte is zero.
constexpr std::uint8_t kE2m1Floats[16] = {0x00, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46,
                                          0x80, 0xB8, 0xBC, 0xBE, 0xC0, 0xC2, 0xC4, 0xC6};
constexpr std::uint8_t kInt4Floats[16] = {0xC8, 0xC7, 0xC6, 0xC5, 0xC4, 0xC2, 0xC0, 0xBC,
                                          0x00, 0x3C, 0x40, 0x42, 0x44, 0x45, 0x46, 0x47};

// An unsigned 4-bit code is decoded as INT4, which is this much less. Its zero point makes up for
// that.
constexpr float decoded_offset(Element element) { return element == Element::kUint4 ? 8 : 0; }

constexpr int kDecoded = 2 * kLanes;

// Decodes `kDecoded` consecutive elements.
template <Element kElement>
JMOE_INLINE void decode(const std::uint8_t* from, Floats (&out)[2]) {
  if constexpr (kElement == Element::kFloat32) {
    out[0] = load(from);
    out[1] = load(from + kVectorBytes);
  } else if constexpr (kElement == Element::kBfloat16) {
    out[0] = Floats(Words(load_shorts(from)) << 16);
    out[1] = Floats(Words(load_shorts(from + kVectorBytes / 2)) << 16);
  } else if constexpr (kElement == Element::kFloat16) {
    upcast_float16(load<Shorts>(from), out);
  } else if constexpr (kElement == Element::kE4m3) {
    // The shift repeats the sign in the top bit of float16's exponent. That bit must be clear,
    // except in NaN, the only code whose increment carries into it.
    const HalfWords shifted = HalfWords(load_signed_bytes(from)) << 7;
    upcast_float16(Shorts(shifted ^ ((shifted + 0x80) & 0x4000)), out);
  } else if constexpr (kElement == Element::kE5m2) {
    // An e5m2 code is the top byte of a float16. A stored infinity reads as NaN.
    const HalfWords bits = HalfWords(load_signed_bytes(from)) << 8;
    upcast_float16(Shorts(bits) | ((bits & 0x7C00) == 0x7C00), out);
  } else if constexpr (bits_of(kElement) == 8) {
    JMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Ints bytes = load_bytes(from + half * kLanes);
      out[half] = to_floats(kElement == Element::kInt8 ? (bytes ^ 0x80) - 0x80 : bytes);
    }
  } else {
    const Words pairs = Words(load_bytes(from));
    const Ints indices = Ints(((pairs << 8 | pairs << 20) & 0x0F000F00) | 0x00800080);
    const auto* table = kElement == Element::kE2m1 ? kE2m1Floats : kInt4Floats;
    upcast_float16(Shorts(lookup(table, indices)), out);
  }
}

// Rounds to bfloat16, to nearest with ties to even. The low 16 bits of each lane become zero.
JMOE_INLINE Floats round_to_bfloat16(Floats x) {
  const Words bits = Words(x);
  const Words rounded = x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
  return Floats(rounded & 0xFFFF0000);
}

// Stores one vector as float32, bfloat16 or float16.
JMOE_INLINE void store_as(Element element, void* to, Floats x) {
  if (element == Element::kFloat32) {
    store(to, x);
  } else if (element == Element::kBfloat16) {
    store_shorts(to, Ints(Words(round_to_bfloat16(x)) >> 16));
  } else {
    store_float16(to, x);
  }
}

// Rounds to the nearest code, with ties to even, and saturates.
JMOE_INLINE Floats round_to_code(Floats x, const CodeRange& range) {
  x = x < range.lowest ? broadcast(range.lowest) : x;
  x = x > range.highest ? broadcast(range.highest) : x;
  // Adding a number whose last bit is worth one step of the codes near x rounds x to such steps.
  const float binades = static_cast<float>(1 << range.mantissa_bits);
  const Ints power = maximum(Ints(x) & 0x7F800000, Ints(broadcast(range.step * binades)));
  const Floats large = Floats(power) * (0x1.8p23f / binades);
  return (x + large) - large;
}

JMOE_INLINE Floats infinity_as_nan(Floats x) {
  return Floats(Ints(x) | (magnitude_bits(x) == 0x7F800000));
}

// Converts `count` items, `kBits` each, in groups of `kDecoded`. It reads nothing past the last
// item, and writes whole groups, so `out` needs room for `count` rounded up to one.
template <Index kBits, class Convert>
JMOE_INLINE void convert_groups(const std::uint8_t* from, Index count, float* out,
                                Convert convert) {
  constexpr Index kGroupBytes = kDecoded * kBits / 8;
  Floats group[2];
  for (; count >= kDecoded; count -= kDecoded, from += kGroupBytes, out += kDecoded) {
    convert(from, group);
    store(out, group[0]);
    store(out + kLanes, group[1]);
  }
  if (count > 0) {
    std::uint8_t padded[kGroupBytes];
    convert(copy_padded(from, ceil_div(count * kBits, 8), padded), group);
    store(out, group[0]);
    store(out + kLanes, group[1]);
  }
}

// Decodes `count` elements, with the room that `convert_groups` needs.
inline void decode_run(Element element, const std::uint8_t* from, Index count, float* out) {
  with_element(element, [&](auto tag) {
    constexpr Element kElement = decltype(tag)::value;
    convert_groups<bits_of(kElement)>(from, count, out, decode<kElement>);
  });
}

}  // namespace
}  // namespace jmoe
