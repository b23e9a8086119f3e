// The arithmetic that every instruction set has.
//
// The kernels are templates over a `Dot`, which multiplies vectors of 32-bit words. A word holds
// `kPerWord` numbers that are neighbours along the contraction. simd/avx512_bf16.h has the other.
#pragma once

namespace jmoe {
namespace {

struct Float32Dot {
  static constexpr int kPerWord = 1;
  static JMOE_INLINE Floats accumulate(Floats a, Floats b, Floats sums) {
    return multiply_add(a, b, sums);
  }
};

}  // namespace
}  // namespace jmoe
