// Views of the matrices that one GEMM reads and writes. They own nothing, and check nothing.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "format.h"

namespace jmoe {

// A format that a matrix is rounded to as it is read, with the scales that were chosen for it.
struct Rounding {
  Format format;
  std::vector<float> scales;  // One for each block, row by row.
  Index scales_per_row = 0;
  float global_scale = 1;
};

// Some rows of a stored array: a run of them, or those that an index names.
struct Matrix {
  Format format;
  Index rows = 0;
  Index columns = 0;

  const std::uint8_t* values = nullptr;
  const std::uint8_t* scales = nullptr;
  const std::uint8_t* zero_points = nullptr;  // One for each scale.
  Index scales_per_row = 0;
  const float* global_scales = nullptr;
  bool has_global_scale_per_row = false;  // For each row of blocks, and not for the matrix.

  Index first_row = 0;
  const std::int32_t* row_index = nullptr;
  const Rounding* rounding = nullptr;

  Index stored_row(Index row) const {
    return row_index ? row_index[first_row + row] : first_row + row;
  }
  Index row_bytes() const { return bytes_of(format.element, columns); }
  const std::uint8_t* row_values(Index row) const { return values + stored_row(row) * row_bytes(); }

  // Whether the stored values are these floats, and are used as they are.
  bool is_plain(Element element) const { return format.element == element && !rounding; }
};

// Where the rows of a product go.
struct Output {
  Element element = Element::kFloat32;
  std::uint8_t* values = nullptr;
  Index columns = 0;

  // With `tokens`, row r is not stored at r. `weights[r] * (row + bias)` is added to the float32
  // row `tokens[r]`. The weights and the bias are optional.
  const std::int32_t* tokens = nullptr;
  const float* weights = nullptr;
  const float* bias = nullptr;

  std::uint8_t* at(Index row, Index column) const {
    return values + bytes_of(element, (tokens ? tokens[row] : row) * columns + column);
  }
};

// What a GEMM may do to its operands for speed. Sums are always float32.
enum class Precision {
  kFloat32,   // Nothing.
  kInt16,     // Round the left one to 16-bit integers, with a scale for every 8 values.
  kBfloat16,  // That, or round both to bfloat16.
};

struct Range {
  Index begin = 0;
  Index end = 0;
  Index size() const { return end - begin; }
};

struct Product {
  Matrix rhs;
  Output output;
};

// One thread's work: some rows and columns of `lhs [m, k] @ rhs [k, n]`, for one or more `rhs`.
// A result's bits depend on neither range, so tasks may be cut to suit any number of threads.
struct Gemm {
  Matrix lhs;
  std::span<const Product> products;
  bool is_lhs_transposed = false;  // Stored as [k, m].
  bool is_rhs_transposed = false;  // Stored as [n, k].
  Precision precision = Precision::kFloat32;
  Range rows;     // Begins at an even row if `lhs` is transposed.
  Range columns;  // Begins at an even column.
  // A right operand of the same shape that this thread will take next, if one is known.
  const Matrix* next_rhs = nullptr;

  Index all_rows() const { return is_lhs_transposed ? lhs.columns : lhs.rows; }
  Index depth() const { return is_lhs_transposed ? lhs.rows : lhs.columns; }
};

}  // namespace jmoe
