// The choice between the two forms of a GEMM.
#pragma once

#include "kernels/few_rows.h"
#include "kernels/many_rows.h"

namespace jmoe {
namespace {

// Up to so many rows, widening the weights again for each pass is cheaper than packing them, as
// measured with AVX2. Tiles of bfloat16 pairs multiply twice as much, so they take over soonest.
constexpr Index kMostFp8Rows = 12, kMostFloatRows = 20, kMostInt16Rows = 48;

inline Index most_few_rows(const Gemm& gemm, bool has_narrow_tiles) {
  const Matrix& weights = gemm.products[0].rhs;
  if (has_narrow_tiles || bits_of(weights.format.element) == 8) return kMostFp8Rows;
  const bool is_one_plane =
      method_for(weights) == Method::kInt16 && gemm.precision != Precision::kFloat32;
  return is_one_plane ? kMostInt16Rows : kMostFloatRows;
}

// Implements `Kernels::multiply`. `NarrowDot` is for operands that may be rounded to bfloat16.
//
// The form follows from all of an expert's rows, and not from the task's share of them.
template <class NarrowDot>
void multiply(const Gemm& gemm) {
  const bool is_narrow = gemm.precision == Precision::kBfloat16 && NarrowDot::kPerWord == 2;
  const bool has_dots = gemm.is_rhs_transposed && !gemm.is_lhs_transposed;
  if (has_dots && gemm.all_rows() <= most_few_rows(gemm, is_narrow)) return multiply_few_rows(gemm);
  is_narrow ? multiply_many_rows<NarrowDot>(gemm) : multiply_many_rows<Float32Dot>(gemm);
}

}  // namespace
}  // namespace jmoe
