// The largest magnitude in each block of a matrix.
#pragma once

#include "kernels/read.h"

namespace jmoe {
namespace {

inline float largest_of(const float* magnitudes, Index count) {
  Ints most = {};
  for (Index i = 0; i < count; i += kLanes) {
    const Ints is_inside = lane_numbers() < static_cast<int>(std::min<Index>(count - i, kLanes));
    most = maximum(most, load<Ints>(magnitudes + i) & is_inside);
  }
  return std::bit_cast<float>(largest(most));
}

// Implements `Kernels::block_maxima`.
inline void block_maxima(const Matrix& matrix, const Format& format, float* maxima) {
  const Index columns = matrix.columns, room = round_up(columns, kDecoded) + kLanes;
  float* values = scratch(Scratch::kRow, room);
  float* by_column = scratch(Scratch::kSums, room);
  for (Index first = 0; first < matrix.rows; first += format.block_rows) {
    std::fill_n(by_column, room, 0.0f);
    for (Index row = first; row < std::min(first + format.block_rows, matrix.rows); ++row) {
      read_row(matrix, row, {0, columns}, values);
      for (Index i = 0; i < columns; i += kLanes) {
        store(by_column + i, maximum(load<Ints>(by_column + i), magnitude_bits(load(values + i))));
      }
    }
    if (format.block_columns == 1) {
      maxima = std::copy_n(by_column, columns, maxima);
      continue;
    }
    for (Index i = 0; i < columns; i += format.block_columns) {
      *maxima++ = largest_of(by_column + i, std::min(format.block_columns, columns - i));
    }
  }
}

}  // namespace
}  // namespace jmoe
