// What an instruction set's source file includes first.
//
// Such a file turns its instructions on with JMOE_BEGIN_TARGET, and not with a compiler flag. The
// headers below come before that, so their inline functions stay plain. Otherwise the linker could
// pick an AVX-512 copy of one for the whole library.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "instruction_sets.h"
#include "matrix.h"
#include "scratch.h"

#define JMOE_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define JMOE_BEGIN_TARGET(features) \
  JMOE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JMOE_END_TARGET JMOE_PRAGMA(clang attribute pop)
#else
#define JMOE_BEGIN_TARGET(features) JMOE_PRAGMA(GCC push_options) JMOE_PRAGMA(GCC target(features))
#define JMOE_END_TARGET JMOE_PRAGMA(GCC pop_options)
#endif

// Arrays of vectors stay in registers only if their loops are unrolled and their functions inlined.
#define JMOE_UNROLL JMOE_PRAGMA(GCC unroll 16)
#define JMOE_INLINE inline __attribute__((always_inline))
