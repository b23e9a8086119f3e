// The kernels for NEON, which every AArch64 CPU has.
#if defined(__aarch64__)
#include "simd/target.h"
// The vector operations need the macros above.
#include "simd/neon.h"
// The kernels are written over the operations above.
#include "kernels/gemm.h"
#include "kernels/maxima.h"

const jmoe::Kernels jmoe::kNeon = {multiply<Float32Dot>, write_rows, block_maxima};
#endif
