// Dots with weights of 8 bits or more, which are widened to float32 in registers.
#pragma once

#include "kernels/decoders.h"
#include "kernels/dots.h"

namespace jmoe {
namespace {

constexpr int kWeightRows = kTileRows * kTileVectors > 12 ? 4 : 2;

template <class Decoder, int kRows>
JMOE_INLINE void add_products(Decoder& decoder, const float* lhs, Index lhs_stride,
                              const std::uint8_t* const (&weights)[kWeightRows], Index offset,
                              Floats (&sums)[kRows][kWeightRows]) {
  JMOE_UNROLL
  for (int part = 0; part < Decoder::kParts; ++part) {
    Floats wide[kWeightRows][2];
    JMOE_UNROLL
    for (int j = 0; j < kWeightRows; ++j) decoder.widen(weights[j] + offset, part, wide[j]);
    JMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* column = lhs + (half * Decoder::kParts + part) * kLanes;
      JMOE_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats x = in_register(load(column + i * lhs_stride));
        JMOE_UNROLL
        for (int j = 0; j < kWeightRows; ++j)
          sums[i][j] = multiply_add(x, wide[j][half], sums[i][j]);
      }
    }
  }
}

// Adds the products of some columns, which begin at a whole step.
template <class Decoder, int kRows>
JMOE_INLINE void add_block(Decoder& decoder, const Dots& dots,
                           const std::uint8_t* const (&weights)[kWeightRows], Range columns,
                           Lookahead& lookahead, Floats (&sums)[kRows][kWeightRows]) {
  constexpr Index kBytes = bits_of(Decoder::kElement) / 8, kColumns = Decoder::kParts * kDecoded;
  Index k = columns.begin;
  for (; k + kColumns <= columns.end; k += kColumns) {
    lookahead.advance<kWeightRows * kColumns, kWeightRows * kColumns * kBytes>();
    add_products(decoder, dots.lhs + k, dots.lhs_stride, weights, k * kBytes, sums);
  }
  if (k < columns.end) [[unlikely]] {
    std::uint8_t padded[kWeightRows][kColumns * kBytes];
    const std::uint8_t* last[kWeightRows];
    JMOE_UNROLL
    for (int j = 0; j < kWeightRows; ++j) {
      last[j] = copy_padded(weights[j] + k * kBytes, (columns.end - k) * kBytes, padded[j]);
    }
    add_products(decoder, dots.lhs + k, dots.lhs_stride, last, 0, sums);
  }
}

inline void restore_nan(Dots& dots) {
  for (Index j = 0; j < dots.num_columns; ++j) {
    if (!holds_e4m3_nan(dots.weights + j * dots.row_bytes, dots.depth)) continue;
    for (auto& sums : dots.sums) sums[j] = std::numeric_limits<float>::quiet_NaN();
  }
}

// A block's scale multiplies its sum, and not each weight. Plain floats are one block.
template <class Decoder, int kRows>
void float_dots(Dots& dots) {
  Decoder decoder;
  Lookahead lookahead = dots.lookahead;
  for (Index first = 0; first < dots.num_columns; first += kWeightRows) {
    const std::uint8_t* weights[kWeightRows];
    const float* scales[kWeightRows];
    JMOE_UNROLL
    for (int j = 0; j < kWeightRows; ++j) {
      const Index row = std::min(first + j, dots.num_columns - 1);
      weights[j] = dots.weights + row * dots.row_bytes;
      scales[j] = dots.scales[row];
    }
    Floats totals[kRows][kWeightRows] = {};
    for (Index k = 0, block = 0; k < dots.depth; k += dots.block_columns, ++block) {
      Floats sums[kRows][kWeightRows] = {};
      const Range columns = {k, std::min(k + dots.block_columns, dots.depth)};
      add_block(decoder, dots, weights, columns, lookahead, sums);
      JMOE_UNROLL
      for (int j = 0; j < kWeightRows; ++j) {
        const Floats scale = broadcast(scales[j][block]);
        JMOE_UNROLL
        for (int i = 0; i < kRows; ++i)
          totals[i][j] = multiply_add(sums[i][j], scale, totals[i][j]);
      }
    }
    JMOE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      JMOE_UNROLL
      for (int j = 0; j < kWeightRows; ++j) dots.sums[i][first + j] = sum(totals[i][j]);
    }
  }
  if (decoder.has_missed_nan()) restore_nan(dots);
  dots.lookahead = lookahead;
}

}  // namespace
}  // namespace jmoe
