// The kernels for AVX-512, without and with its bfloat16 dot product.
#if defined(__x86_64__)
#include "simd/target.h"

JMOE_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "simd/avx512.h"
// The kernels are written over the operations above.
#include "kernels/gemm.h"
#include "kernels/maxima.h"

namespace jmoe {
namespace {

// The one instruction is written in assembly, so that the compiler is never allowed the BF16
// extension, and both instruction sets can share all other code.
struct Bfloat16Dot {
  static constexpr int kPerWord = 2;
  static JMOE_INLINE Floats accumulate(Floats a, Floats b, Floats sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

}  // namespace
}  // namespace jmoe
JMOE_END_TARGET

const jmoe::Kernels jmoe::kAvx512 = {multiply<Float32Dot>, block_maxima};
const jmoe::Kernels jmoe::kAvx512Bf16 = {multiply<Bfloat16Dot>, block_maxima};
#endif
