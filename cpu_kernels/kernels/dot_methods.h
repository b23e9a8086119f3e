// Which dot kernel reads a matrix of weights, and the left operand in the form that it takes.
#pragma once

#include "kernels/float_dots.h"
#include "kernels/nibble_dots.h"
#include "kernels/read.h"

namespace jmoe {
namespace {

enum class Method {
  kInOrder,      // As float32.
  kSplit,        // As float32, the even columns apart from the odd ones.
  kPairs,        // As pairs of bfloat16.
  kInt16,        // 4-bit codes as integers.
  kNibblePairs,  // 4-bit codes as pairs of bfloat16.
  kCopy,         // No kernel reads the weights in place, so a few rows at a time are upcast first.
};

template <class Dot>
Method method_for(const Matrix& weights) {
  const Element element = weights.format.element;
  const Index block = weights.format.block_columns;
  const bool is_one_block = !is_code(element) || block >= weights.columns;
  if (weights.rounding) return Method::kCopy;
  if (bits_of(element) == 4) {
    const bool fits = is_one_block || std::has_single_bit(static_cast<std::uint64_t>(block));
    if (!fits || block < kCodesPerLane) return Method::kCopy;
    const bool has_pairs = Dot::kPerWord == 2 && !has_zero_point(element);
    return has_pairs ? Method::kNibblePairs : Method::kInt16;
  }
  if (has_zero_point(element)) return Method::kCopy;
  const bool has_split = element == Element::kBfloat16 || element == Element::kE4m3;
  if (has_split && (is_one_block || block % (2 * kDecoded) == 0)) {
    return Dot::kPerWord == 2 ? Method::kPairs : Method::kSplit;
  }
  return is_one_block || block % kDecoded == 0 ? Method::kInOrder : Method::kCopy;
}

// What a kernel's sums must be multiplied by.
inline float unit_of(Method method, Element element) {
  if (method == Method::kInt16) return int16_unit(element);
  return method == Method::kPairs ? 1 : decoded_unit(element);
}

template <class Dot, int kRows>
DotKernel dot_kernel(Method method, Element element) {
  if constexpr (Dot::kPerWord == 2) {
    if (method == Method::kPairs) {
      if (element == Element::kE4m3) return float_dots<InPairs<Dot, Element::kE4m3>, kRows>;
      return float_dots<InPairs<Dot, Element::kBfloat16>, kRows>;
    }
    if (method == Method::kNibblePairs) {
      if (element == Element::kE2m1)
        return nibble_dots<Bfloat16Products<Dot, Element::kE2m1>, kRows>;
      return nibble_dots<Bfloat16Products<Dot, Element::kInt4>, kRows>;
    }
  }
  switch (element) {
    case Element::kFloat32:
      return float_dots<InOrder<Element::kFloat32>, kRows>;
    case Element::kBfloat16:
      return float_dots<SplitBfloat16, kRows>;
    case Element::kFloat16:
      return float_dots<InOrder<Element::kFloat16>, kRows>;
    case Element::kE4m3:
      if (method == Method::kSplit) return float_dots<SplitE4m3, kRows>;
      return float_dots<InOrder<Element::kE4m3>, kRows>;
    case Element::kE5m2:
      return float_dots<InOrder<Element::kE5m2>, kRows>;
    case Element::kInt8:
      return float_dots<InOrder<Element::kInt8>, kRows>;
    case Element::kUint4:
      return nibble_dots<Int16Products<Element::kUint4>, kRows>;
    case Element::kE2m1:
      return nibble_dots<Int16Products<Element::kE2m1>, kRows>;
    default:
      return nibble_dots<Int16Products<Element::kInt4>, kRows>;
  }
}

// The left operand as a dot kernel reads it. Each row is one or two consecutive planes.
struct PackedRows {
  Method method = Method::kInOrder;
  const float* values = nullptr;
  Index stride = 0;
  Index planes = 1;
};

template <class Dot>
PackedRows pack_float_rows(const Gemm& gemm, Method method) {
  // One more line keeps the rows from competing for the same cache sets.
  const Index length = round_up(gemm.depth(), 2 * kDecoded) / Dot::kPerWord;
  const Index stride = length + kCacheLine / 4;
  float* packed = scratch(Scratch::kLhs, gemm.rows.size() * stride);
  for (Index i = 0; i < gemm.rows.size(); ++i) {
    float* row = packed + i * stride;
    read_words<Dot>(gemm.lhs, gemm.rows.begin + i, {0, gemm.depth()}, row);
    std::fill(row + ceil_div(gemm.depth(), Dot::kPerWord), row + length, 0.0f);
    if (method == Method::kSplit) split_even_and_odd(row, length);
  }
  return {method, packed, stride};
}

inline PackedRows pack_nibble_rows(const Gemm& gemm, Method method) {
  const Index planes = gemm.precision == Precision::kFloat32 ? 2 : 1;
  const Index steps = ceil_div(gemm.depth(), kStep), stride = steps * kPackedStep;
  float* packed = scratch(Scratch::kLhs, gemm.rows.size() * planes * stride);
  float* row = scratch(Scratch::kRow, steps * kStep + kLanes);
  std::fill(row + gemm.depth(), row + steps * kStep + kLanes, 0.0f);
  for (Index i = 0; i < gemm.rows.size(); ++i) {
    read_row(gemm.lhs, gemm.rows.begin + i, {0, gemm.depth()}, row);
    for (Index step = 0; step < steps; ++step) {
      const float* values = row + step * kStep;
      float* out = packed + i * planes * stride + step * kPackedStep;
      method == Method::kInt16 ? pack_int16_step(values, planes, out, stride)
                               : pack_bfloat16_step(values, out);
    }
  }
  return {method, packed, stride, planes};
}

template <class Dot>
PackedRows pack_rows(const Gemm& gemm, Method method) {
  if (method == Method::kInt16 || method == Method::kNibblePairs)
    return pack_nibble_rows(gemm, method);
  if (method == Method::kPairs) return pack_float_rows<Dot>(gemm, method);
  return pack_float_rows<Float32Dot>(gemm, method);
}

}  // namespace
}  // namespace jmoe
