// The kernels for AVX2.
#if defined(__x86_64__)
#include "simd/target.h"

JMOE_BEGIN_TARGET("avx2,fma,f16c")
#include "simd/avx2.h"
// The kernels are written over the operations above.
#include "kernels/gemm.h"
#include "kernels/maxima.h"
JMOE_END_TARGET

const jmoe::Kernels jmoe::kAvx2 = {multiply<Float32Dot>, write_rows, block_maxima};
#endif
