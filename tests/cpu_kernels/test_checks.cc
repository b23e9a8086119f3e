// Arguments that would make a kernel read or write outside its arrays are refused.
#include <doctest/doctest.h>

#include <stdexcept>

#include "inputs.h"

namespace jmoe::test {
namespace {

// The arguments of valid calls, with 2 experts, 3 tokens and 5 rows.
struct Arguments : Inputs {
  Array sizes = integers({1, 3}), row_tokens = integers({0, 1, 2, 0, 3});
  Operand x = sample(kFp8Tile, {3, 40}).operand, rows = sample(kFloat32, {5, 40}).operand;
  Operand w = sample(kNvfp4, {2, 6, 40}).operand;
  Array by_row = blank({5, 6}, 4), by_token = blank({3, 6}, 4), gradient = blank({2, 40, 40}, 4);
  Array row_weights = blank({5}, 4), bias = blank({2, 6}, 4);
  Element element = Element::kFloat32;

  void run_all() {
    const Call call = {chosen_kernels(), {}, Groups(sizes, row_tokens)};
    gather_gemm(call, x, {{&w, 1}}, element, {&by_row, 1});
    gemm_combine(call, {&rows, 1}, {{&w, 1}}, row_weights, bias, by_token);
    wgrad(call, {rows, false}, {x, true}, element, gradient);
  }
};

void check_refused(const char* message, const std::function<void(Arguments&)>& spoil) {
  Arguments arguments;
  spoil(arguments);
  CHECK_THROWS_WITH_AS(arguments.run_all(), doctest::Contains(message), std::invalid_argument);
}

TEST_CASE("the unspoiled arguments are accepted") { CHECK_NOTHROW(Arguments().run_all()); }

TEST_CASE("indices") {
  check_refused("cannot have -1 rows", [](auto& a) { a.sizes = a.integers({-1, 3}); });
  check_refused("6 rows of 5", [](auto& a) { a.sizes = a.integers({3, 3}); });
  check_refused("4294967294 rows", [](auto& a) { a.sizes = a.integers({INT32_MAX, INT32_MAX}); });
  check_refused("no experts", [](auto& a) { a.sizes = a.integers({}); });
  check_refused("token 3 of 3", [](auto& a) { a.sizes = a.integers({2, 3}); });
  check_refused("token -1 of 3", [](auto& a) { set_bits(a.row_tokens, 0, -1); });
  check_refused("token 2 of 2", [](auto& a) { a.by_token = a.blank({2, 6}, 4); });
}

TEST_CASE("shapes and types") {
  check_refused("sizes must", [](auto& a) { a.sizes.item_bytes = 1; });
  check_refused("tokens must", [](auto& a) { a.row_tokens.shape = {5, 1}; });
  check_refused("hold 2 experts", [](auto& a) { a.sizes = a.integers({1, 1, 1}); });
  check_refused("needs 3 axes", [](auto& a) { a.w = a.x; });
  check_refused("values must", [](auto& a) { a.w.columns = 41; });
  check_refused("values must", [](auto& a) { a.rows.values.item_bytes = 2; });
  check_refused("0 columns", [](auto& a) { a.x.columns = 0; });
  check_refused("scales must", [](auto& a) { a.w.format.block_columns = 8; });
  check_refused("scales must", [](auto& a) { a.x.scales.item_bytes = 1; });
  check_refused("global scales must", [](auto& a) { a.w.global_scales.shape = {2, 3, 1}; });
  check_refused("zero points must", [](auto& a) { a.w.format.element = Element::kUint4; });
  check_refused("do not fit", [](auto& a) { a.x = a.sample(kFloat32, {3, 39}).operand; });
  check_refused("has 4 rows", [](auto& a) { a.rows = a.sample(kFloat32, {4, 40}).operand; });
  check_refused("a result must", [](auto& a) { a.by_row.shape = {4, 6}; });
  check_refused("a result must", [](auto& a) { a.gradient.shape = {1, 40, 40}; });
  check_refused("a result must", [](auto& a) { a.by_token.item_bytes = 2; });
  check_refused("result of 5 columns", [](auto& a) { a.by_token.shape = {3, 5}; });
  check_refused("row weights must", [](auto& a) { a.row_weights.shape = {4}; });
  check_refused("the bias must", [](auto& a) { a.bias.shape = {1, 6}; });
}

TEST_CASE("formats") {
  check_refused("must be float32", [](auto& a) { a.element = Element::kE4m3; });
  check_refused("codes need scales", [](auto& a) { a.x.format.scale = ScaleKind::kNone; });
  check_refused("cannot be 0 long", [](auto& a) { a.w.format.block_rows = 0; });
  check_refused("codes need scales", [](auto& a) { a.rows.rounding = Format{Element::kInt4}; });
  check_refused("chooses zero points", [](auto& a) { a.rows.rounding = kUint4; });
  force_instruction_set(instruction_sets().size());
  CHECK_THROWS_WITH(chosen_kernels(), doctest::Contains("this CPU lacks"));
  force_instruction_set(0);
}

}  // namespace
}  // namespace jmoe::test
