// Dots with 4-bit weights. `Products` is one of the ways in kernels/nibble_products.h.
#pragma once

#include "kernels/dots.h"
#include "kernels/nibble_products.h"

namespace jmoe {
namespace {

// `blocks` says which of the `scales` each lane has.
template <class Products>
JMOE_INLINE NibbleStep load_step(const Dots& dots, const std::uint8_t* codes, const float* scales,
                                 Ints blocks) {
  NibbleStep step = {load<Words>(codes), permute(load(scales), blocks)};
  if constexpr (Products::kHasZeroPoints) {
    step.zero_points = Bytes(permute(load(scales + dots.zero_points_offset), blocks));
  }
  return step;
}

template <class Products, int kRows, int kCount>
JMOE_INLINE void add_nibble_rows(const Dots& dots, WeightRows<kCount>& rows,
                                 Floats (&sums)[kRows][kCount]) {
  const Index depth = dots.depth, lhs_stride = dots.lhs_stride;
  const int shift = std::bit_width(static_cast<std::uint64_t>(dots.block_columns - 1));
  const Ints columns = lane_numbers() * kCodesPerLane, blocks = columns >> shift;
  const float* lhs = dots.lhs;
  Index k = 0;
  for (; k + kStep <= depth; k += kStep, lhs += kPackedStep) {
    rows.template prefetch_step<kStep, kVectorBytes>();
    JMOE_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const NibbleStep step = load_step<Products>(dots, rows.weights[j] + (k >> 1),
                                                  rows.scales[j] + (k >> shift), blocks);
      Products::add(lhs, lhs_stride, step, j, sums);
    }
  }
  if (k < depth) [[unlikely]] {
    // The scales past the row's end are another row's, and may be NaN.
    const Ints is_inside = columns < static_cast<int>(depth - k);
    std::uint8_t padded[kCount][kVectorBytes];
    for (int j = 0; j < kCount; ++j) {
      copy_padded(rows.weights[j] + (k >> 1), ceil_div(depth - k, 2), padded[j]);
    }
    JMOE_UNROLL
    for (int j = 0; j < kCount; ++j) {
      NibbleStep step = load_step<Products>(dots, padded[j], rows.scales[j] + (k >> shift), blocks);
      step.scale = Floats(Ints(step.scale) & is_inside);
      Products::add(lhs, lhs_stride, step, j, sums);
    }
  }
}

template <class Products, int kRows>
void nibble_dots(Dots& dots) {
  constexpr int kCount = kStreamsAtOnce<kRows>;
  for (Index row = 0; row < dots.num_columns; ++row) {
    for (int first = 0; first < kStreams; first += kCount) {
      WeightRows<kCount> rows(dots, first, row);
      Floats sums[kRows][kCount] = {};
      add_nibble_rows<Products>(dots, rows, sums);
      store_sums(sums, first, row, dots);
    }
  }
}

}  // namespace
}  // namespace jmoe
