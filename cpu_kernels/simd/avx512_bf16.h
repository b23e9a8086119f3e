// The `Dot` whose words are pairs of bfloat16 numbers, for AVX-512 with BF16 and VBMI.
//
// Their instructions are written in assembly, so that the compiler is never allowed those two
// extensions, and CPUs with and without them can share all other code.
#pragma once

namespace jmoe {
namespace {

// The low and the high byte of each e4m3 code without its sign, as bfloat16.
struct E4m3Bytes {
  constexpr E4m3Bytes() {
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> 3, mantissa = code & 7;
      const int steps = exponent == 0 ? mantissa : (8 + mantissa) << (exponent - 1);
      const float value = code == 127 ? std::numeric_limits<float>::quiet_NaN() : steps * 0x1p-9f;
      low[code] = std::bit_cast<std::uint32_t>(value) >> 16 & 0xFF;
      high[code] = std::bit_cast<std::uint32_t>(value) >> 24;
    }
  }
  alignas(kCacheLine) std::uint8_t low[128] = {}, high[128] = {};
};
constexpr E4m3Bytes kE4m3Bytes;

// Replaces each byte by the entry of 128 that its low 7 bits name.
JMOE_INLINE __m512i lookup_128(const std::uint8_t* table, __m512i indices) {
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(load(table)), "v"(load(table + kVectorBytes)));
  return indices;
}

struct Bfloat16Dot {
  static constexpr int kPerWord = 2;

  static JMOE_INLINE Floats accumulate(Floats a, Floats b, Floats sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }

  // Rounds two consecutive vectors of float32 to one of words.
  static JMOE_INLINE Floats to_words(Floats first, Floats second) {
    Floats words;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(first), "v"(second));
    return words;
  }

  // Replaces each 16 bits by the entry of 16 that their low 4 bits name.
  static JMOE_INLINE Floats lookup_nibbles(const std::uint16_t* table, Words indices) {
    const __m512i twice = _mm512_broadcast_i64x4(load<__m256i_u>(table));
    return Floats(_mm512_permutexvar_epi16(__m512i(indices), twice));
  }

  // Decodes one vector of e4m3 codes, exactly, to two vectors of words.
  static JMOE_INLINE void decode_e4m3(const std::uint8_t* from, Floats (&out)[2]) {
    // Unpacking works within each 16 bytes, and this order undoes that.
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    const __m512i codes = _mm512_permutexvar_epi64(order, _mm512_loadu_si512(from));
    const __m512i low = lookup_128(kE4m3Bytes.low, codes);
    const __m512i high = lookup_128(kE4m3Bytes.high, codes) | __m512i(Words(codes) & 0x80808080);
    out[0] = Floats(_mm512_unpacklo_epi8(low, high));
    out[1] = Floats(_mm512_unpackhi_epi8(low, high));
  }
};

}  // namespace
}  // namespace jmoe
