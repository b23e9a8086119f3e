// The GEMM for few rows, which is bound by memory. It reads weights [n, k] once, and packs none.
#pragma once

#include "kernels/dot_methods.h"
#include "kernels/write.h"

namespace jmoe {
namespace {

constexpr Index kLookaheadBytes = 2048;

inline void point_at_floats(const void* values, Index row_bytes, Dots& dots) {
  static constexpr float kOne = 1;
  dots.weights = static_cast<const std::uint8_t*>(values);
  dots.row_bytes = row_bytes;
  dots.block_columns = dots.depth;
  std::fill_n(dots.scales, kDotColumns, &kOne);
}

inline void point_at_copy(const Matrix& weights, Range rows, Dots& dots) {
  const Index stride = round_up(dots.depth, kDecoded);
  float* copy = scratch(Scratch::kRhs, rows.size() * stride);
  for (Index i = 0; i < rows.size(); ++i) {
    read_row(weights, rows.begin + i, {0, dots.depth}, copy + i * stride);
  }
  point_at_floats(copy, 4 * stride, dots);
}

inline void point_at_codes(const Matrix& weights, Range rows, Dots& dots) {
  const Index block_rows = weights.format.block_rows, per_row = weights.scales_per_row;
  const Range blocks = blocks_of(rows, block_rows);
  float* scales = scratch(Scratch::kScales, blocks.size() * per_row + kDecoded + kLanes);
  decode_scales(weights, blocks.begin * per_row, blocks.size() * per_row, 1, scales);
  for (Index i = 0, within = rows.begin % block_rows; i < rows.size(); ++i) {
    dots.scales[i] = scales;
    if (++within == block_rows) within = 0, scales += per_row;
  }
  dots.weights = weights.row_values(rows.begin);
  dots.row_bytes = weights.row_bytes();
  dots.block_columns = weights.format.block_columns;
}

// Adds up each row's planes, and applies what the kernels leave out of the scales.
inline void finish_dots(Dots& dots, Index num_rows, Index planes, const float* factors) {
  for (Index i = 0; i < num_rows; ++i) {
    for (Index j = 0; j < dots.num_columns; j += kLanes) {
      Floats total = load(&dots.sums[i * planes][j]);
      if (planes == 2) total += load(&dots.sums[i * planes + 1][j]);
      store(&dots.sums[i][j], total * load(factors + j));
    }
  }
}

inline void take_dots(const Gemm& gemm, const PackedRows& lhs, const Product& product) {
  const bool is_in_place = lhs.method != Method::kCopy;
  const Matrix& weights = product.rhs;
  const Element element = is_in_place ? weights.format.element : Element::kFloat32;
  const float unit = lhs.method == Method::kInt16 ? kInt16Unit : decoded_unit(element);
  const Index passes = ceil_div(gemm.rows.size() * lhs.planes, kDotRows);
  const Index height = ceil_div(gemm.rows.size(), passes);
  const Index width = is_in_place ? kDotColumns : kWeightRows;
  // With several passes, the next rows of the weights arrive while these are used again.
  const Index distance = (passes > 1 ? width : kWeightRows) * weights.row_bytes();

  Dots dots;
  dots.depth = gemm.depth();
  dots.lhs_stride = lhs.stride;
  dots.lookahead.pace = ceil_div(2 * bits_of(weights.format.element), passes);
  alignas(kCacheLine) float factors[kDotColumns] = {};
  for (Index first = gemm.columns.begin; first < gemm.columns.end; first += width) {
    const Range columns = {first, std::min(first + width, gemm.columns.end)};
    dots.num_columns = columns.size();
    dots.lookahead.address = address_of(weights.row_values(first)) + distance + kLookaheadBytes;
    if (!is_in_place) {
      point_at_copy(weights, columns, dots);
    } else if (is_code(element)) {
      point_at_codes(weights, columns, dots);
    } else {
      point_at_floats(weights.row_values(first), weights.row_bytes(), dots);
    }
    for (Index j = 0; j < columns.size(); ++j) {
      factors[j] = is_in_place ? unit * global_scale(weights, first + j) : 1;
    }
    for (Index row = gemm.rows.begin; row < gemm.rows.end; row += height) {
      const Range rows = {row, std::min(row + height, gemm.rows.end)};
      dots.lhs = lhs.values + (row - gemm.rows.begin) * lhs.planes * lhs.stride;
      with_constant<kDotRows>(rows.size() * lhs.planes, [&](auto count) {
        dot_kernel<decltype(count)::value>(lhs.method, element)(dots);
      });
      finish_dots(dots, rows.size(), lhs.planes, factors);
      write_rows(product.output, rows, columns, dots.sums[0], kDotColumns);
    }
  }
}

inline void multiply_few_rows(const Gemm& gemm) {
  PackedRows lhs;
  for (const Product& product : gemm.products) {
    const Method method = method_for(product.rhs);
    if (!lhs.values || lhs.method != method) lhs = pack_rows(gemm, method);
    take_dots(gemm, lhs, product);
  }
}

}  // namespace
}  // namespace jmoe
