// The grouped GEMMs. Each checks its arguments, cuts the work into tasks, and runs them.
//
// No two tasks write the same number, and the order of every sum is fixed, so a result has the same
// bits for any number of threads.
#pragma once

#include <span>

#include "instruction_sets.h"
#include "operand.h"
#include "thread_pool.h"

namespace jmoe {

// The arguments that every grouped GEMM takes.
struct Call {
  const Kernels& kernels;
  ThreadPool pool;
  Groups groups;
  Precision precision = Precision::kFloat32;
};

// Stacked weights [E, N, K], or [E, K, N] unless `is_transposed`.
struct Weights {
  std::span<const Operand> stacks;
  bool is_transposed = true;
  bool share_scale = false;  // Whether the stacks are rounded to one format as a fused set.
};

// Sets each result [M, N] to `x[token] @ w[expert]` for one of the weights. Padding becomes zero.
void gather_gemm(const Call& call, const Operand& x, const Weights& weights, Element element,
                 std::span<const Array> results);

// Sets the float32 result [T, N] to each token's sum of `row_weight * (row @ w[expert] + bias)`,
// over its rows and over all pairs of rows [M, K] and weights. The float32 `row_weights [M]` and
// `bias [E, N]` may be left out. With `adds`, the sums are added to what the result holds.
void gemm_combine(const Call& call, std::span<const Operand> rows, const Weights& weights,
                  const Array& row_weights, const Array& bias, const Array& result,
                  bool adds = false);

// An operand of a weight gradient, with a row for each token or for each row.
struct WgradOperand {
  const Operand& operand;
  bool by_token = false;
};

// Sets the result [E, N, K] to each expert's `cotangent.T @ activation`.
void wgrad(const Call& call, const WgradOperand& cotangent, const WgradOperand& activation,
           Element element, const Array& result);

}  // namespace jmoe
