#include "operand.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>

#include "require.h"

namespace jmoe {
namespace {

constexpr Index kLongestAxis = Index{1} << 30;

std::string spelled(const std::vector<Index>& shape) {
  std::string text;
  for (Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void check_format(const Format& format) {
  require(is_code(format.element) == (format.scale != ScaleKind::kNone),
          "codes need scales, and floats take none");
  for (Index extent : {format.block_rows, format.block_columns}) {
    require(extent > 0 && extent <= kLongestAxis, "a block cannot be ", extent, " long");
  }
}

Index scale_bytes(const Format& format) { return format.scale == ScaleKind::kFloat32 ? 4 : 1; }

// Checks an operand of some rank, and returns its first matrix.
Matrix first_matrix(const Operand& operand, Index rank) {
  const Format& format = operand.format;
  check_format(format);
  if (operand.rounding) {
    check_format(*operand.rounding);
    require(!has_zero_point(operand.rounding->element), "no kernel chooses zero points");
  }
  std::vector<Index> shape = operand.values.shape;
  require(std::ssize(shape) == rank, "an operand of shape ", spelled(shape), " needs ", rank,
          " axes");
  const Index rows = shape[rank - 2], columns = operand.columns;
  require(rows <= kLongestAxis && columns > 0 && columns <= kLongestAxis, "an operand cannot have ",
          rows, " rows of ", columns, " columns");
  const Index item_bytes = bytes_of(format.element, 1);
  shape.back() = bytes_of(format.element, columns) / item_bytes;
  operand.values.require_shape("values", shape, item_bytes);

  Matrix matrix;
  matrix.format = format;
  matrix.rows = rows;
  matrix.columns = columns;
  matrix.values = static_cast<const std::uint8_t*>(operand.values.data);
  if (!is_code(format.element)) return matrix;

  shape[rank - 2] = ceil_div(rows, format.block_rows);
  shape.back() = matrix.scales_per_row = ceil_div(columns, format.block_columns);
  operand.scales.require_shape("scales", shape, scale_bytes(format));
  matrix.scales = static_cast<const std::uint8_t*>(operand.scales.data);
  if (has_zero_point(format.element)) {
    operand.zero_points.require_shape("zero points", shape, 1);
    matrix.zero_points = static_cast<const std::uint8_t*>(operand.zero_points.data);
  }
  if (format.scale != ScaleKind::kE4m3) return matrix;

  // There is one global scale for the matrix, or one for each row of blocks.
  const std::vector<Index>& found = operand.global_scales.shape;
  matrix.has_global_scale_per_row = std::ssize(found) == rank && found[rank - 2] != 1;
  if (!matrix.has_global_scale_per_row) shape[rank - 2] = 1;
  shape.back() = 1;
  operand.global_scales.require_shape("global scales", shape, 4);
  matrix.global_scales = static_cast<const float*>(operand.global_scales.data);
  return matrix;
}

}  // namespace

Index Array::size() const {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies());
}

void Array::require_shape(const char* name, const std::vector<Index>& wanted,
                          Index wanted_bytes) const {
  if (shape == wanted && item_bytes == wanted_bytes) return;
  refuse(name, " must have shape ", spelled(wanted), " and items of ", wanted_bytes, " bytes, not ",
         spelled(shape), " and ", item_bytes);
}

Groups::Groups(const Array& sizes, const Array& tokens)
    : starts_(1), tokens_(static_cast<const std::int32_t*>(tokens.data)), num_rows_(tokens.size()) {
  sizes.require_shape("sizes", {sizes.size()}, 4);
  tokens.require_shape("tokens", {num_rows_}, 4);
  for (Index size : std::span(static_cast<const std::int32_t*>(sizes.data), sizes.size())) {
    require(size >= 0, "an expert cannot have ", size, " rows");
    starts_.push_back(starts_.back() + size);
  }
  require(num_experts() > 0, "there are no experts");
  require(num_filled() <= num_rows_, "the experts have ", num_filled(), " rows of ", num_rows_);
}

const std::int32_t* Groups::tokens(Index num_tokens) const {
  for (Index token : std::span(tokens_, num_filled())) {
    require(token >= 0 && token < num_tokens, "a row names token ", token, " of ", num_tokens);
  }
  return tokens_;
}

std::vector<Matrix> matrices_of(const Operand& weights, const Groups& groups) {
  const Matrix first = first_matrix(weights, 3);
  require(first.rows > 0, "the weights have no rows");
  require(weights.values.shape[0] == groups.num_experts(), "the weights hold ",
          weights.values.shape[0], " experts, but the sizes are for ", groups.num_experts());
  const Index block_rows = ceil_div(first.rows, first.format.block_rows);
  std::vector<Matrix> matrices(groups.num_experts(), first);
  for (Index expert = 0; Matrix& matrix : matrices) {
    matrix.values += expert * first.rows * first.row_bytes();
    matrix.scales += expert * block_rows * first.scales_per_row * scale_bytes(first.format);
    if (first.zero_points) matrix.zero_points += expert * block_rows * first.scales_per_row;
    if (first.global_scales) {
      matrix.global_scales += expert * (first.has_global_scale_per_row ? block_rows : 1);
    }
    ++expert;
  }
  return matrices;
}

std::vector<Matrix> rows_of(const Operand& operand, const Groups& groups, bool by_token) {
  Matrix all = first_matrix(operand, 2);
  if (by_token) {
    all.row_index = groups.tokens(all.rows);
  } else {
    require(all.rows == groups.num_rows(), "an operand has ", all.rows, " rows, and not ",
            groups.num_rows());
  }
  std::vector<Matrix> matrices(groups.num_experts(), all);
  for (Index expert = 0; expert < groups.num_experts(); ++expert) {
    matrices[expert].first_row = groups.rows(expert).begin;
    matrices[expert].rows = groups.rows(expert).size();
  }
  return matrices;
}

}  // namespace jmoe
