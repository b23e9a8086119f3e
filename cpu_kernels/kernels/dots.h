// What the kernels for few rows have in common: they take dots with the weights where those lie.
//
// A core reads memory fastest when it follows a few long runs at once, because its prefetcher
// works on each. So a task's rows of the weights are cut into streams, which are read side by side.
#pragma once

#include "kernels/elements.h"

namespace jmoe {
namespace {

constexpr int kDotRows = 4;  // The most rows of the left operand that share a pass.
constexpr int kStreams = 4;
constexpr int kStreamRows = 16;  // The most rows of each stream in one call.

// Consecutive rows of the weights.
struct Stream {
  const std::uint8_t* weights = nullptr;
  const float* scales[kStreamRows] = {};  // Each row's, with room for a vector after the last.
  std::uintptr_t ahead = 0;               // The next address to prefetch.
};

// The dots of some packed rows with the next `num_columns` rows of every stream.
struct Dots {
  const float* lhs = nullptr;
  Index lhs_stride = 0;
  Index depth = 0;

  Stream streams[kStreams];
  Index row_bytes = 0;
  Index num_columns = 0;
  Index block_columns = 0;
  Index pace = 0;  // How far to prefetch for each weight that is multiplied, in 1/16 bytes.

  // The lanes of each vector add up to one dot.
  Floats (*sums)[kStreams][kStreamRows] = nullptr;

  // How far a row's zero points lie after its scales. Each fills the four bytes of a word.
  Index zero_points_offset = 0;
};

using DotKernel = void (*)(Dots& dots);

// How many streams a kernel takes at once, so that its sums fit the registers.
template <int kRows>
constexpr int kStreamsAtOnce = (kTileRows * kTileVectors > 12) || kRows <= 2 ? kStreams : 2;

// One row of each of some streams.
template <int kCount>
struct WeightRows {
  JMOE_INLINE WeightRows(const Dots& dots, int first_stream, Index row)
      : offset(row * dots.depth * dots.pace / 16), pace(dots.pace) {
    JMOE_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const Stream& stream = dots.streams[first_stream + j];
      weights[j] = stream.weights + row * dots.row_bytes;
      scales[j] = stream.scales[row];
      ahead[j] = stream.ahead;
    }
  }

  // Fetches later weights, at the pace at which `kColumns` columns of `kBytes` bytes are used up.
  template <Index kColumns, Index kBytes>
  JMOE_INLINE void prefetch_step() {
    JMOE_UNROLL
    for (int j = 0; j < kCount; ++j) {
      JMOE_UNROLL
      for (Index line = 0; line < kBytes; line += kCacheLine) prefetch(ahead[j] + offset + line);
    }
    offset += pace * kColumns / 16;
  }

  const std::uint8_t* weights[kCount];
  const float* scales[kCount];
  std::uintptr_t ahead[kCount];
  Index offset, pace;
};

// Returns a vector whose lane i is the sum of the lanes of `vectors[i]`.
inline Floats sum_each(const Floats* vectors) {
  Ints square[kLanes];
  JMOE_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = Ints(vectors[i]);
  transpose(square);
  JMOE_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    JMOE_UNROLL
    for (int i = 0; i < half; ++i) square[i] = Ints(Floats(square[i]) + Floats(square[i + half]));
  }
  return Floats(square[0]);
}

template <int kRows, int kCount>
JMOE_INLINE void store_sums(const Floats (&sums)[kRows][kCount], int first_stream, Index row,
                            Dots& dots) {
  JMOE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JMOE_UNROLL
    for (int j = 0; j < kCount; ++j) dots.sums[i][first_stream + j][row] = sums[i][j];
  }
}

}  // namespace
}  // namespace jmoe
