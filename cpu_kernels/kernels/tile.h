// The innermost loop of the GEMM for many rows: one tile of sums, which fills the registers.
#pragma once

#include "kernels/float32_dot.h"
#include "kernels/pack.h"

namespace jmoe {
namespace {

constexpr int kUnrolled = 4;  // The words in one step of a tile.

// The cache lines of the block that is packed next. They are spread evenly between the
// products, because a burst would stall those.
struct Wanted {
  const std::uintptr_t* next = nullptr;
  const std::uintptr_t* end = nullptr;
  Index per_step = 0;
};

template <class Dot, int kRows>
JMOE_INLINE void add_outer_product(const float* lhs, const float* panel,
                                   Floats (&tile)[kRows][kTileVectors]) {
  Floats right[kTileVectors];
  JMOE_UNROLL
  for (int j = 0; j < kTileVectors; ++j) right[j] = in_register(load(panel + j * kLanes));
  JMOE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const Floats left = broadcast_word(lhs + i * kBlockWords);
    JMOE_UNROLL
    for (int j = 0; j < kTileVectors; ++j) tile[i][j] = Dot::accumulate(left, right[j], tile[i][j]);
  }
}

// Multiplies `kRows` packed rows by a panel. It sets `sums`, or adds to them. If this were inlined
// into its callers' loops, GCC would keep some of the tile on the stack.
template <class Dot, int kRows>
[[gnu::noinline]] void multiply_tile(const float* lhs, const float* panel, Index num_words,
                                     bool adds, float* sums, Wanted& wanted) {
  Floats tile[kRows][kTileVectors] = {};
  const std::uintptr_t* line = wanted.next;
  const std::uintptr_t* const last_line = wanted.end;
  const Index per_step = wanted.per_step;
  for (; num_words >= kUnrolled; num_words -= kUnrolled) {
    for (Index i = 0; i < per_step && line != last_line; ++i) prefetch(*line++);
    JMOE_UNROLL
    for (int i = 0; i < kUnrolled; ++i, ++lhs, panel += kPanel)
      add_outer_product<Dot>(lhs, panel, tile);
  }
  for (; num_words > 0; --num_words, ++lhs, panel += kPanel)
    add_outer_product<Dot>(lhs, panel, tile);
  wanted.next = line;
  JMOE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JMOE_UNROLL
    for (int j = 0; j < kTileVectors; ++j) {
      float* to = sums + i * kBlockColumns + j * kLanes;
      store(to, adds ? load(to) + tile[i][j] : tile[i][j]);
    }
  }
}

}  // namespace
}  // namespace jmoe
