// The vector types, and what the compiler can do with them on any instruction set.
//
// The header of an instruction set defines `kLanes`, includes this one, and adds:
//
//   kTileRows, kTileVectors       The tile of sums that fills the registers.
//   multiply_add(a, b, c)         a * b + c, rounded once. It is volatile assembly, because GCC
//                                 reorders intrinsics until the sums no longer fit the registers.
//   multiply_pairs(a, b)          The sum of each two neighbouring products of 16-bit integers.
//   load_bytes(p), load_shorts(p) Unsigned integers of 8 or 16 bits, as Ints.
//   load_signed_bytes(p)          Twice as many signed 8-bit integers, as Shorts.
//   upcast_float16(bits, out)      Shorts that hold float16 numbers, as two vectors.
//   store_float16(p, x)           Rounds to nearest.
//   store_shorts(p, x)            Ints from 0 to 65535, as 16 bits each.
//   lookup(table, indices)        Each byte of `indices` replaced from 16 bytes. 0x80 gives zero.
//   permute(x, indices)           The lanes of `x` that `indices` names.
//   largest(x)                    Across the lanes of Ints.
//   transpose(rows)               A square of Ints, in place.
#pragma once

namespace jmoe {
namespace {

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = std::int32_t __attribute__((vector_size(kVectorBytes)));
using Words = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = std::int16_t __attribute__((vector_size(kVectorBytes)));
using HalfWords = std::uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = std::uint8_t __attribute__((vector_size(kVectorBytes)));

// A cast between two of these types keeps the bits, as in `Floats(ints)`. This one keeps the value.
JMOE_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

template <class Vector = Floats>
JMOE_INLINE Vector load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
JMOE_INLINE void store(void* to, Vector x) {
  std::memcpy(to, &x, sizeof x);
}

JMOE_INLINE Floats broadcast(float x) { return x - Floats{}; }

// Repeats 32 bits, which may be any pattern.
JMOE_INLINE Floats broadcast_word(const void* from) {
  return Floats(load<std::int32_t>(from) + Ints{});
}

// Keeps the compiler from loading a vector again for each of its uses.
JMOE_INLINE Floats in_register(Floats x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

// An address to prefetch may lie outside every array, which a pointer may not.
JMOE_INLINE std::uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

JMOE_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

JMOE_INLINE void prefetch_bytes(const void* from, Index count) {
  for (Index offset = 0; offset < count; offset += kCacheLine) prefetch(address_of(from) + offset);
}

// Copies the end of an array to where a whole vector can be read, with zeros after it.
template <std::size_t kSize>
JMOE_INLINE const std::uint8_t* copy_padded(const std::uint8_t* from, Index count,
                                            std::uint8_t (&to)[kSize]) {
  std::memset(to, 0, kSize);
  std::memcpy(to, from, count);
  return to;
}

JMOE_INLINE Ints lane_numbers() {
  static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

JMOE_INLINE Ints maximum(Ints a, Ints b) { return a > b ? a : b; }

// Magnitudes order as these integers do, with NaN above infinity.
JMOE_INLINE Ints magnitude_bits(Floats x) { return Ints(x) & 0x7FFFFFFF; }

// Calls `function` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Function>
JMOE_INLINE void with_constant(Index count, Function function) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, function);
  }
  function(std::integral_constant<int, kMost>{});
}

}  // namespace
}  // namespace jmoe
