// What the kernels for few rows have in common: they take dots with the weights where those lie.
#pragma once

#include "kernels/elements.h"

namespace jmoe {
namespace {

constexpr int kDotRows = 4;      // The most rows of the left operand that share a pass.
constexpr int kDotColumns = 32;  // The most rows of the weights in one call.

// Fetches the weights ahead of their use, at the pace at which they are used up.
struct Lookahead {
  std::uintptr_t address = 0;
  Index pace = 0;  // In sixteenths of a byte for each column of a weight row that is multiplied.

  // Moves on by `kColumns` columns, which take at most `kBytes` bytes.
  template <Index kColumns, Index kBytes>
  JMOE_INLINE void advance() {
    JMOE_UNROLL
    for (Index offset = 0; offset < kBytes; offset += kCacheLine) prefetch(address + offset);
    address += pace * kColumns / 16;
  }
};

// The dots of some packed rows with consecutive rows of the weights.
struct Dots {
  const float* lhs = nullptr;
  Index lhs_stride = 0;
  Index depth = 0;

  const std::uint8_t* weights = nullptr;
  Index row_bytes = 0;
  Index num_columns = 0;
  const float* scales[kDotColumns] = {};  // Each row's, with room for a vector after the last.
  Index block_columns = 0;

  Lookahead lookahead;
  alignas(kCacheLine) float sums[kDotRows][kDotColumns] = {};
};

using DotKernel = void (*)(Dots& dots);

}  // namespace
}  // namespace jmoe
