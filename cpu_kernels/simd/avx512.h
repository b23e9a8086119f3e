// The operations that simd/vector.h lists, for AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 mistakes the deliberately undefined vectors in its own intrinsics for faults.
#if !defined(__clang__) && __GNUC__ == 12
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace jmoe {
namespace {
constexpr int kLanes = 16;
constexpr int kTileRows = 12, kTileVectors = 2;
}  // namespace
}  // namespace jmoe

#include "simd/vector.h"

namespace jmoe {
namespace {

JMOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

JMOE_INLINE Ints multiply_pairs(Shorts a, Shorts b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

JMOE_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i_u*>(from))));
}

JMOE_INLINE Ints load_shorts(const void* from) {
  return Ints(_mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i_u*>(from))));
}

JMOE_INLINE Shorts load_signed_bytes(const void* from) {
  return Shorts(_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i_u*>(from))));
}

JMOE_INLINE void upcast_float16(Shorts bits, Floats (&out)[2]) {
  out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(bits)));
  out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(bits), 1));
}

JMOE_INLINE void store_float16(void* to, Floats x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

JMOE_INLINE void store_shorts(void* to, Ints x) { store(to, _mm512_cvtepi32_epi16(__m512i(x))); }

JMOE_INLINE Ints lookup(const void* table, Ints indices) {
  const __m512i repeated = _mm512_broadcast_i32x4(load<__m128i_u>(table));
  return Ints(_mm512_shuffle_epi8(repeated, __m512i(indices)));
}

JMOE_INLINE Floats permute(Floats x, Ints indices) {
  return _mm512_permutexvar_ps(__m512i(indices), x);
}

JMOE_INLINE std::int32_t largest(Ints x) { return _mm512_reduce_max_epi32(__m512i(x)); }

// Interleaving the first half of the rows with the second, four times over, transposes 16 rows.
JMOE_INLINE void transpose(Ints (&rows)[kLanes]) {
  const Ints low = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes;
  const Ints high = low + kLanes / 2;
  JMOE_UNROLL
  for (int round = 0; round < 4; ++round) {
    Ints mixed[kLanes];
    JMOE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const __m512i a = __m512i(rows[i / 2]), b = __m512i(rows[i / 2 + kLanes / 2]);
      mixed[i] = Ints(_mm512_permutex2var_epi32(a, __m512i(i % 2 ? high : low), b));
    }
    JMOE_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

}  // namespace
}  // namespace jmoe
