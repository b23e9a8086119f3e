#include "grouped_gemms.h"

#include <cstring>
#include <memory>
#include <utility>

#include "pages.h"
#include "require.h"
#include "rounding.h"
#include "tasks.h"

namespace jmoe {
namespace {

// Up to so many products of rows fit the L2 cache, and may wait there to be added to their tokens.
constexpr Index kMostBufferedValues = 1 << 18;

// Each expert's part of an operand. It is rounded if that was asked, but only where it is used.
class Parts {
 public:
  explicit Parts(std::vector<Matrix> matrices) : matrices_(std::move(matrices)) {}
  Parts(Parts&&) = default;

  // Rounds the operands of one fused set, if there is a format to round them to.
  static void round(const Call& call, std::span<Parts> fused, const std::optional<Format>& format) {
    if (!format) return;
    for (Parts& parts : fused) parts.roundings_.resize(parts.matrices_.size());
    const auto round_expert = [&](Index expert) {
      if (call.groups.rows(expert).size() == 0) return;
      std::vector<Matrix> matrices;
      for (const Parts& parts : fused) matrices.push_back(parts[expert]);
      std::vector<Rounding> roundings = choose_roundings(call.kernels, matrices, *format);
      for (std::size_t i = 0; i < fused.size(); ++i) {
        fused[i].roundings_[expert] = std::move(roundings[i]);
        fused[i].matrices_[expert].rounding = &fused[i].roundings_[expert];
      }
    };
    (is_code(format->element) ? call.pool : ThreadPool{})
        .run(call.groups.num_experts(), round_expert);
  }

  const Matrix& operator[](Index expert) const { return matrices_[expert]; }
  Index columns() const { return matrices_[0].columns; }

 private:
  std::vector<Matrix> matrices_;
  std::vector<Rounding> roundings_;
};

Parts rows_by_expert(const Call& call, const Operand& operand, bool by_token) {
  Parts parts(rows_of(operand, call.groups, by_token));
  Parts::round(call, {&parts, 1}, operand.rounding);
  return parts;
}

std::vector<Parts> weights_by_expert(const Call& call, const Weights& weights) {
  require(!weights.stacks.empty(), "there are no weights");
  std::vector<Parts> parts;
  for (const Operand& stack : weights.stacks) {
    parts.emplace_back(matrices_of(stack, call.groups));
    if (!weights.share_scale) Parts::round(call, {&parts.back(), 1}, stack.rounding);
  }
  if (weights.share_scale) Parts::round(call, parts, weights.stacks[0].rounding);
  return parts;
}

// The columns of a product with some weights, which must fit its left operand.
Index width_of(const Parts& lhs, const Parts& rhs, bool is_transposed) {
  const auto [depth, width] = is_transposed ? std::pair(rhs[0].columns, rhs[0].rows)
                                            : std::pair(rhs[0].rows, rhs[0].columns);
  require(lhs.columns() == depth, "rows of ", lhs.columns(), " columns do not fit weights for ",
          depth);
  return width;
}

// Checks a result, and returns all of it as rows.
Output output_of(const Array& result, Element element, const std::vector<Index>& shape) {
  require(!is_code(element), "a result must be float32, bfloat16 or float16");
  result.require_shape("a result", shape, bytes_of(element, 1));
  prefer_huge_pages(result.data, result.size() * result.item_bytes);
  return {element, static_cast<std::uint8_t*>(result.data), shape.back()};
}

Output from_row(Output output, Index row) {
  output.values = output.at(row, 0);
  return output;
}

void clear(const Output& output, Range rows, Range columns) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    std::memset(output.at(row, columns.begin), 0, bytes_of(output.element, columns.size()));
  }
}

const float* optional_floats(const char* name, const Array& array, std::vector<Index> shape) {
  if (array.size() == 0) return nullptr;
  array.require_shape(name, shape, sizeof(float));
  return static_cast<const float*>(array.data);
}

// Sets each output's rows to their products with the expert's matrix of one of `rhs`.
void multiply_by_expert(const Call& call, const Parts& lhs, std::span<const Parts> rhs,
                        bool is_transposed, std::span<const Output> outputs) {
  std::vector<GemmShape> shapes;
  for (Index expert = 0; expert < call.groups.num_experts(); ++expert) {
    shapes.push_back({lhs[expert].rows, lhs.columns(), outputs[0].columns});
  }
  const std::vector<Task> tasks = make_tasks(shapes, call.pool.num_threads);
  call.pool.run(std::ssize(tasks), [&](Index index) {
    const auto& [expert, rows, columns] = tasks[index];
    std::vector<Product> products;
    for (std::size_t i = 0; i < rhs.size(); ++i) {
      products.push_back({rhs[i][expert], from_row(outputs[i], call.groups.rows(expert).begin)});
    }
    call.kernels.multiply({.lhs = lhs[expert],
                           .products = products,
                           .is_rhs_transposed = is_transposed,
                           .precision = call.precision,
                           .rows = rows,
                           .columns = columns});
  });
}

// Adds each row's product to its token. A number gets its terms in the same order in both ways.
struct Combine {
  const Call& call;
  const Parts& lhs;
  const Parts& rhs;
  bool is_transposed;
  Output total;  // Its bias is that of the first expert.

  Output output_for(Index expert) const {
    Output output = total;
    output.tokens += call.groups.rows(expert).begin;
    if (output.weights) output.weights += call.groups.rows(expert).begin;
    if (output.bias) output.bias += expert * total.columns;
    return output;
  }

  // For few rows. A task reads a long run of one expert's weights, and one thread adds up.
  void by_expert() const {
    const Index width = total.columns;
    const std::unique_ptr<float[]> rows(new float[call.groups.num_filled() * width]);
    const Output products = {Element::kFloat32, reinterpret_cast<std::uint8_t*>(rows.get()), width};
    multiply_by_expert(call, lhs, {&rhs, 1}, is_transposed, {&products, 1});
    call.pool.run(1, [&](Index) {
      for (Index expert = 0; expert < call.groups.num_experts(); ++expert) {
        const Range own = call.groups.rows(expert);
        call.kernels.write(output_for(expert), {0, own.size()}, {0, width},
                           rows.get() + own.begin * width, width);
      }
    });
  }

  // A task owns some columns of all tokens and takes the experts in order, so it needs no atomics.
  void by_columns(Range columns) const {
    const Index num_experts = call.groups.num_experts();
    for (Index expert = 0; expert < num_experts; ++expert) {
      const Product product = {rhs[expert], output_for(expert)};
      const bool has_next = expert + 1 < num_experts && lhs[expert + 1].rows > 0;
      for (Range rows : row_blocks(lhs[expert].rows, lhs.columns())) {
        call.kernels.multiply({.lhs = lhs[expert],
                               .products = {&product, 1},
                               .is_rhs_transposed = is_transposed,
                               .precision = call.precision,
                               .rows = rows,
                               .columns = columns,
                               .next_rhs = has_next ? &rhs[expert + 1] : nullptr});
      }
    }
  }
};

}  // namespace

void gather_gemm(const Call& call, const Operand& x, const Weights& weights, Element element,
                 std::span<const Array> results) {
  const Groups& groups = call.groups;
  require(results.size() == weights.stacks.size(), "each of the weights needs one result");
  const Parts lhs = rows_by_expert(call, x, true);
  const std::vector<Parts> rhs = weights_by_expert(call, weights);
  const Index width = width_of(lhs, rhs[0], weights.is_transposed);
  std::vector<Output> outputs;
  for (std::size_t i = 0; i < rhs.size(); ++i) {
    require(width_of(lhs, rhs[i], weights.is_transposed) == width, "the weights differ in shape");
    outputs.push_back(output_of(results[i], element, {groups.num_rows(), width}));
    clear(outputs[i], {groups.num_filled(), groups.num_rows()}, {0, width});
  }
  multiply_by_expert(call, lhs, rhs, weights.is_transposed, outputs);
}

void gemm_combine(const Call& call, std::span<const Operand> rows, const Weights& weights,
                  const Array& row_weights, const Array& bias, const Array& result, bool adds) {
  const Groups& groups = call.groups;
  require(rows.size() == weights.stacks.size(), "each of the weights needs one operand of rows");
  require(result.shape.size() == 2, "the result needs 2 axes");
  const Index num_tokens = result.shape[0], width = result.shape[1];
  const std::vector<Parts> rhs = weights_by_expert(call, weights);
  std::vector<Parts> lhs;
  for (std::size_t i = 0; i < rhs.size(); ++i) {
    lhs.push_back(rows_by_expert(call, rows[i], false));
    require(width_of(lhs[i], rhs[i], weights.is_transposed) == width,
            "the weights do not give a result of ", width, " columns");
  }
  Output total = output_of(result, Element::kFloat32, result.shape);
  const Output by_token = total;
  total.tokens = groups.tokens(num_tokens);
  total.weights = optional_floats("row weights", row_weights, {groups.num_rows()});
  total.bias = optional_floats("the bias", bias, {groups.num_experts(), width});
  std::vector<Combine> terms;
  for (std::size_t i = 0; i < rhs.size(); ++i, total.bias = nullptr) {
    terms.push_back({call, lhs[i], rhs[i], weights.is_transposed, total});
  }

  if (groups.num_filled() * width <= kMostBufferedValues) {
    if (!adds) clear(by_token, {0, num_tokens}, {0, width});
    for (const Combine& term : terms) term.by_expert();
    return;
  }
  const std::vector<Range> tasks = column_blocks(width, call.pool.num_threads);
  call.pool.run(std::ssize(tasks), [&](Index index) {
    if (!adds) clear(by_token, {0, num_tokens}, tasks[index]);
    for (const Combine& term : terms) term.by_columns(tasks[index]);
  });
}

void wgrad(const Call& call, const WgradOperand& cotangent, const WgradOperand& activation,
           Element element, const Array& result) {
  const Index num_experts = call.groups.num_experts();
  const Parts lhs = rows_by_expert(call, cotangent.operand, cotangent.by_token);
  const Parts rhs = rows_by_expert(call, activation.operand, activation.by_token);
  const Index height = lhs.columns(), width = rhs.columns();
  const Output output = output_of(result, element, {num_experts, height, width});

  std::vector<GemmShape> shapes;
  for (Index expert = 0; expert < num_experts; ++expert) {
    // An expert with no rows gets tasks too, which write its zeros.
    shapes.push_back({height, std::max<Index>(lhs[expert].rows, 1), width});
  }
  const std::vector<Task> tasks = make_tasks(shapes, call.pool.num_threads);
  call.pool.run(std::ssize(tasks), [&](Index index) {
    const auto& [expert, rows, columns] = tasks[index];
    const Product product = {rhs[expert], from_row(output, expert * height)};
    if (lhs[expert].rows == 0) return clear(product.output, rows, columns);
    call.kernels.multiply({.lhs = lhs[expert],
                           .products = {&product, 1},
                           .is_lhs_transposed = true,
                           .precision = call.precision,
                           .rows = rows,
                           .columns = columns});
  });
}

}  // namespace jmoe
