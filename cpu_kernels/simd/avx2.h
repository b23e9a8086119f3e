// The operations that simd/vector.h lists, for AVX2 with FMA and F16C.
#pragma once

namespace jmoe {
namespace {
constexpr int kLanes = 8;
constexpr int kTileRows = 6, kTileVectors = 2;
}  // namespace
}  // namespace jmoe

#include "simd/vector.h"

namespace jmoe {
namespace {

JMOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

JMOE_INLINE Ints multiply_pairs(Shorts a, Shorts b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

JMOE_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<long long>(from))));
}

JMOE_INLINE Ints load_shorts(const void* from) {
  return Ints(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i_u*>(from))));
}

JMOE_INLINE Shorts load_signed_bytes(const void* from) {
  return Shorts(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i_u*>(from))));
}

JMOE_INLINE void upcast_float16(Shorts bits, Floats (&out)[2]) {
  out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(bits)));
  out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(bits), 1));
}

JMOE_INLINE void store_float16(void* to, Floats x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

JMOE_INLINE void store_shorts(void* to, Ints x) {
  const __m128i high = _mm256_extracti128_si256(__m256i(x), 1);
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), high));
}

JMOE_INLINE Ints lookup(const void* table, Ints indices) {
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i_u>(table));
  return Ints(_mm256_shuffle_epi8(twice, __m256i(indices)));
}

JMOE_INLINE Floats permute(Floats x, Ints indices) {
  return _mm256_permutevar8x32_ps(x, __m256i(indices));
}

JMOE_INLINE std::int32_t largest(Ints x) {
  __m128i half = _mm256_extracti128_si256(__m256i(x), 1);
  half = _mm_max_epi32(half, _mm256_castsi256_si128(__m256i(x)));
  half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0b1110));
  return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 1)));
}

JMOE_INLINE void transpose(Ints (&rows)[kLanes]) {
  __m256i pairs[kLanes], fours[kLanes];
  JMOE_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32(__m256i(rows[i]), __m256i(rows[i + 1]));
    pairs[i + 1] = _mm256_unpackhi_epi32(__m256i(rows[i]), __m256i(rows[i + 1]));
  }
  JMOE_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const int first = i / 4 * 4 + i % 4 / 2;
    fours[i] = _mm256_unpacklo_epi64(pairs[first], pairs[first + 2]);
    fours[i + 1] = _mm256_unpackhi_epi64(pairs[first], pairs[first + 2]);
  }
  JMOE_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = Ints(_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20));
    rows[i + 4] = Ints(_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31));
  }
}

}  // namespace
}  // namespace jmoe
