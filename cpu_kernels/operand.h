// The arguments of a grouped GEMM, as they arrive, and the checks that make them safe to read.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "matrix.h"

namespace jmoe {

// A dense, row-major array. One that was left out has no elements.
struct Array {
  void* data = nullptr;
  Index item_bytes = 0;
  std::vector<Index> shape;

  Index size() const;
  // Throws unless the array has this shape, and items of this size.
  void require_shape(const char* name, const std::vector<Index>& wanted, Index wanted_bytes) const;
};

// A matrix [rows, columns], or one for each expert, in the layout of jmoe's `QuantizedArray`.
struct Operand {
  Array values, scales, global_scales;
  Format format;
  Index columns = 0;
  std::optional<Format> rounding;  // A format to round each expert's part to, as it is read.
  Array zero_points = {};
};

// The rows of a grouped GEMM, sorted by expert.
class Groups {
 public:
  // `sizes [E]` counts each expert's rows, and `tokens [M]` names the token of each. Rows after
  // the last expert's are padding.
  Groups(const Array& sizes, const Array& tokens);

  Index num_experts() const { return static_cast<Index>(starts_.size()) - 1; }
  Index num_rows() const { return num_rows_; }
  Index num_filled() const { return starts_.back(); }
  Range rows(Index expert) const { return {starts_[expert], starts_[expert + 1]}; }
  // Throws unless every expert's row names one of `num_tokens` tokens.
  const std::int32_t* tokens(Index num_tokens) const;

 private:
  std::vector<Index> starts_;
  const std::int32_t* tokens_;
  Index num_rows_;
};

// Each expert's matrix of stacked weights [E, rows, columns].
std::vector<Matrix> matrices_of(const Operand& weights, const Groups& groups);

// Each expert's rows of an operand that has one for each row or, if `by_token`, for each token.
std::vector<Matrix> rows_of(const Operand& operand, const Groups& groups, bool by_token);

}  // namespace jmoe
