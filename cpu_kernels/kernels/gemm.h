// The choice between the two forms of a GEMM.
#pragma once

#include "kernels/few_rows.h"
#include "kernels/many_rows.h"

namespace jmoe {
namespace {

// Up to so many rows, decoding the weights again for each pass is cheaper than packing them, as
// measured with AVX2 and with AVX-512 BF16.
template <class Dot>
Index most_few_rows(const Gemm& gemm) {
  constexpr bool kHasPairs = Dot::kPerWord == 2;
  const Matrix& weights = gemm.products[0].rhs;
  const Method method = method_for<Dot>(weights);
  const bool is_one_plane = method == Method::kInt16 && gemm.precision != Precision::kFloat32;
  if (is_one_plane || method == Method::kNibblePairs) return 48;
  if (method == Method::kPairs) return 20;
  return kHasPairs || bits_of(weights.format.element) == 8 ? 12 : 20;
}

// The form follows from all of an expert's rows, and not from the task's share of them.
template <class Dot>
void multiply_with(const Gemm& gemm) {
  const bool has_dots = gemm.is_rhs_transposed && !gemm.is_lhs_transposed;
  const bool is_few = has_dots && gemm.all_rows() <= most_few_rows<Dot>(gemm);
  is_few ? multiply_few_rows<Dot>(gemm) : multiply_many_rows<Dot>(gemm);
}

// Implements `Kernels::multiply`. `NarrowDot` is for operands that may be rounded to bfloat16.
template <class NarrowDot>
void multiply(const Gemm& gemm) {
  const bool is_narrow = gemm.precision == Precision::kBfloat16;
  is_narrow ? multiply_with<NarrowDot>(gemm) : multiply_with<Float32Dot>(gemm);
}

}  // namespace
}  // namespace jmoe
