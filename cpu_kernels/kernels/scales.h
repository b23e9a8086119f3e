// Reading the stored scales and zero points of a matrix.
#pragma once

#include "kernels/elements.h"

namespace jmoe {
namespace {

constexpr Index kRun = 384;  // The most columns that are read at once.
constexpr Index kRunRoom = kRun + kDecoded;

// Decodes `count` of a matrix's scales from the `first` on, times `factor`, with the room that
// `convert_groups` needs. The smallest UE8M0 scale is subnormal, and so reads as zero.
inline void decode_scales(const Matrix& matrix, Index first, Index count, float factor,
                          float* out) {
  if (matrix.format.scale == ScaleKind::kFloat32) {
    const auto convert = [=](const std::uint8_t* from, Floats(&scales)[2]) {
      scales[0] = infinity_as_nan(load(from)) * factor;
      scales[1] = infinity_as_nan(load(from + kVectorBytes)) * factor;
    };
    convert_groups<32>(matrix.scales + 4 * first, count, out, convert);
  } else if (matrix.format.scale == ScaleKind::kE4m3) {
    const auto convert = [=](const std::uint8_t* from, Floats(&scales)[2]) {
      decode<Element::kE4m3>(from, scales);
      scales[0] = scales[0] * decoded_unit(Element::kE4m3) * factor;
      scales[1] = scales[1] * decoded_unit(Element::kE4m3) * factor;
    };
    convert_groups<8>(matrix.scales + first, count, out, convert);
  } else {
    const auto convert = [=](const std::uint8_t* from, Floats(&scales)[2]) {
      scales[0] = infinity_as_nan(Floats(load_bytes(from) << 23)) * factor;
      scales[1] = infinity_as_nan(Floats(load_bytes(from + kLanes) << 23)) * factor;
    };
    convert_groups<8>(matrix.scales + first, count, out, convert);
  }
}

// Writes `convert(zero points)` for `count` of a matrix's from the `first` on, with the room that
// `convert_groups` needs.
template <class Convert>
void decode_zero_points(const Matrix& matrix, Index first, Index count, float* out,
                        Convert convert) {
  const auto convert_group = [=](const std::uint8_t* from, Floats(&group)[2]) {
    group[0] = convert(load_bytes(from));
    group[1] = convert(load_bytes(from + kLanes));
  };
  convert_groups<8>(matrix.zero_points + first, count, out, convert_group);
}

// Fetches `count` of a matrix's scales from the `first` on. They may reach past its last.
inline void prefetch_scales(const Matrix& matrix, Index first, Index count) {
  const Index size = matrix.format.scale == ScaleKind::kFloat32 ? 4 : 1;
  prefetch_bytes(matrix.scales + first * size, count * size);
}

// A division takes as long as decoding dozens of codes, and nearly all sizes are powers of two.
JMOE_INLINE Index block_of(Index position, Index block_size) {
  const auto size = static_cast<std::uint64_t>(block_size);
  return (size & (size - 1)) == 0 ? position >> std::countr_zero(size) : position / block_size;
}

inline float global_scale(const Matrix& matrix, Index row) {
  if (!matrix.global_scales) return 1;
  const Index block = block_of(matrix.stored_row(row), matrix.format.block_rows);
  const float scale = matrix.global_scales[matrix.has_global_scale_per_row ? block : 0];
  return std::isinf(scale) ? std::numeric_limits<float>::quiet_NaN() : scale;
}

// The blocks that some rows or columns fall in.
inline Range blocks_of(Range range, Index block_size) {
  return {block_of(range.begin, block_size), block_of(range.end - 1, block_size) + 1};
}

// Replaces each vector of some columns by `function(vector, scales)`. `scales` begins with that of
// the first column's block.
template <class Function>
JMOE_INLINE void map_with_scales(float* values, Range columns, const float* scales,
                                 Index block_columns, Function function) {
  const Index count = columns.size();
  Index end = (block_of(columns.begin, block_columns) + 1) * block_columns - columns.begin;
  if (end >= count || (end % kLanes == 0 && block_columns % kLanes == 0)) {
    for (Index i = 0; i < count; end += block_columns) {
      const Floats scale = broadcast(*scales++);
      for (; i < std::min(end, count); i += kLanes)
        store(values + i, function(load(values + i), scale));
    }
    return;
  }
  alignas(kCacheLine) float spread[kRunRoom];
  if (block_columns == 1) {
    std::memcpy(spread, scales, count * sizeof(float));
  } else {
    for (Index begin = 0; begin < count; begin = end, end += block_columns) {
      const Floats scale = broadcast(*scales++);
      for (Index i = begin; i < std::min(end, count); i += kLanes) store(spread + i, scale);
    }
  }
  for (Index i = 0; i < count; i += kLanes) {
    store(values + i, function(load(values + i), load(spread + i)));
  }
}

}  // namespace
}  // namespace jmoe
