// Dots with weights of 8 bits or more, which are decoded to the words of a `Dot` in registers.
#pragma once

#include "kernels/decoders.h"
#include "kernels/dots.h"

namespace jmoe {
namespace {

template <class Decoder, int kRows, int kCount>
JMOE_INLINE void add_products(Decoder& decoder, const float* lhs, Index lhs_stride,
                              const std::uint8_t* const (&weights)[kCount], Index offset,
                              Floats (&sums)[kRows][kCount]) {
  JMOE_UNROLL
  for (int part = 0; part < Decoder::kParts; ++part) {
    Floats words[kCount][2];
    JMOE_UNROLL
    for (int j = 0; j < kCount; ++j) decoder.read(weights[j] + offset, part, words[j]);
    JMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* column = lhs + (half * Decoder::kParts + part) * kLanes;
      JMOE_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats x = in_register(load(column + i * lhs_stride));
        JMOE_UNROLL
        for (int j = 0; j < kCount; ++j) {
          sums[i][j] = Decoder::Dot::accumulate(x, words[j][half], sums[i][j]);
        }
      }
    }
  }
}

// Adds the products of some columns, which begin at a whole step.
template <class Decoder, int kRows, int kCount>
JMOE_INLINE void add_block(Decoder& decoder, const Dots& dots, WeightRows<kCount>& rows,
                           Range columns, Floats (&sums)[kRows][kCount]) {
  constexpr Index kBytes = bits_of(Decoder::kElement) / 8, kWords = Decoder::kParts * kDecoded;
  constexpr Index kColumns = kWords * Decoder::Dot::kPerWord;
  const float* lhs = dots.lhs + columns.begin / Decoder::Dot::kPerWord;
  Index k = columns.begin;
  for (; k + kColumns <= columns.end; k += kColumns, lhs += kWords) {
    rows.template prefetch_step<kColumns, kColumns * kBytes>();
    add_products(decoder, lhs, dots.lhs_stride, rows.weights, k * kBytes, sums);
  }
  if (k < columns.end) [[unlikely]] {
    std::uint8_t padded[kCount][kColumns * kBytes];
    const std::uint8_t* last[kCount];
    JMOE_UNROLL
    for (int j = 0; j < kCount; ++j) {
      last[j] = copy_padded(rows.weights[j] + k * kBytes, (columns.end - k) * kBytes, padded[j]);
    }
    add_products(decoder, lhs, dots.lhs_stride, last, 0, sums);
  }
}

// A block's scale multiplies its sum, and not each weight.
template <class Decoder, int kRows, int kCount>
JMOE_INLINE void add_scaled_blocks(Decoder& decoder, const Dots& dots, WeightRows<kCount>& rows,
                                   Floats (&totals)[kRows][kCount]) {
  for (Index k = 0, block = 0; k < dots.depth; k += dots.block_columns, ++block) {
    Floats sums[kRows][kCount] = {};
    add_block(decoder, dots, rows, {k, std::min(k + dots.block_columns, dots.depth)}, sums);
    JMOE_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const Floats scale = broadcast(rows.scales[j][block]);
      JMOE_UNROLL
      for (int i = 0; i < kRows; ++i) totals[i][j] = multiply_add(sums[i][j], scale, totals[i][j]);
    }
  }
}

inline void restore_nan(Dots& dots) {
  for (int stream = 0; stream < kStreams; ++stream) {
    for (Index j = 0; j < dots.num_columns; ++j) {
      if (!holds_e4m3_nan(dots.streams[stream].weights + j * dots.row_bytes, dots.depth)) continue;
      for (int i = 0; i < kDotRows; ++i) {
        dots.sums[i][stream][j] = broadcast(std::numeric_limits<float>::quiet_NaN());
      }
    }
  }
}

template <class Decoder, int kRows>
void float_dots(Dots& dots) {
  constexpr int kCount = kStreamsAtOnce<kRows>;
  Decoder decoder;
  for (Index row = 0; row < dots.num_columns; ++row) {
    for (int first = 0; first < kStreams; first += kCount) {
      WeightRows<kCount> rows(dots, first, row);
      Floats sums[kRows][kCount] = {};
      if constexpr (is_code(Decoder::kElement)) {
        add_scaled_blocks(decoder, dots, rows, sums);
      } else {
        add_block(decoder, dots, rows, {0, dots.depth}, sums);
      }
      store_sums(sums, first, row, dots);
    }
  }
  if (decoder.has_missed_nan()) restore_nan(dots);
}

}  // namespace
}  // namespace jmoe
