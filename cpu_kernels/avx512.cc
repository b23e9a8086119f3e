// The kernels for AVX-512, without and with its bfloat16 dot product.
#if defined(__x86_64__)
#include "simd/target.h"

JMOE_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "simd/avx512.h"
#include "simd/avx512_bf16.h"
// The kernels are written over the operations above.
#include "kernels/gemm.h"
#include "kernels/maxima.h"
JMOE_END_TARGET

const jmoe::Kernels jmoe::kAvx512 = {multiply<Float32Dot>, write_rows, block_maxima};
const jmoe::Kernels jmoe::kAvx512Bf16 = {multiply<Bfloat16Dot>, write_rows, block_maxima};
#endif
