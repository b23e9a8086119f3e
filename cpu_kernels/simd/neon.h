// The operations that simd/vector.h lists, for AArch64's NEON.
#pragma once

namespace jmoe {
namespace {
constexpr int kLanes = 4;
constexpr int kTileRows = 6, kTileVectors = 4;
}  // namespace
}  // namespace jmoe

#include "simd/vector.h"

namespace jmoe {
namespace {

JMOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

JMOE_INLINE Ints multiply_pairs(Shorts a, Shorts b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

JMOE_INLINE Ints load_bytes(const void* from) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(from))))));
}

JMOE_INLINE Ints load_shorts(const void* from) { return Ints(vmovl_u16(load<uint16x4_t>(from))); }

JMOE_INLINE Shorts load_signed_bytes(const void* from) { return vmovl_s8(load<int8x8_t>(from)); }

JMOE_INLINE void upcast_float16(Shorts bits, Floats (&out)[2]) {
  out[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_s16(bits)));
  out[1] = vcvt_high_f32_f16(vreinterpretq_f16_s16(bits));
}

JMOE_INLINE void store_float16(void* to, Floats x) { store(to, vcvt_f16_f32(x)); }

JMOE_INLINE void store_shorts(void* to, Ints x) { store(to, vmovn_s32(x)); }

JMOE_INLINE Ints lookup(const void* table, Ints indices) {
  return Ints(vqtbl1q_s8(load<int8x16_t>(table), uint8x16_t(indices)));
}

JMOE_INLINE Floats permute(Floats x, Ints indices) {
  return Floats(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(indices * 0x04040404 + 0x03020100)));
}

JMOE_INLINE std::int32_t largest(Ints x) { return vmaxvq_s32(x); }

JMOE_INLINE void transpose(Ints (&rows)[kLanes]) {
  const int32x4x2_t even = vzipq_s32(rows[0], rows[2]), odd = vzipq_s32(rows[1], rows[3]);
  JMOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    rows[2 * half] = vzip1q_s32(even.val[half], odd.val[half]);
    rows[2 * half + 1] = vzip2q_s32(even.val[half], odd.val[half]);
  }
}

}  // namespace
}  // namespace jmoe
