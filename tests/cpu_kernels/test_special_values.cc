// Every code, and what NaN and infinity may and may not spoil.
#include <doctest/doctest.h>

#include "inputs.h"

namespace jmoe::test {
namespace {

// The product of all of `x` with one expert's weights.
Table multiply(const InstructionSet& set, const Operand& x, const Operand& w, Precision precision) {
  Inputs inputs;
  const int rows = static_cast<int>(x.values.shape[0]);
  std::vector<int> tokens;
  for (int token = 0; token < rows; ++token) tokens.push_back(token);
  const Array result = inputs.blank({rows, w.values.shape[1]}, 4);
  const Groups groups(inputs.integers({rows}), inputs.integers(tokens));
  gather_gemm({*set.kernels, {}, groups, precision}, x, {{&w, 1}}, Element::kFloat32, {&result, 1});
  return rows_in(result, Element::kFloat32);
}

TEST_CASE("every code reads as its exact value") {
  for (Element element :
       {Element::kE4m3, Element::kE5m2, Element::kE2m1, Element::kInt4, Element::kInt8}) {
    Inputs inputs;
    const Index count = Index{1} << bits_of(element);
    const Operand w =
        inputs.sample({element, ScaleKind::kFloat32, kWhole, kWhole}, {1, count, 1}).operand;
    set_bits(w.scales, 0, std::bit_cast<std::uint32_t>(1.0f));
    for (Index code = 0; code < count; ++code) set_bits(w.values, code, code);
    for (auto [rows, precision] : {std::pair{1, Precision::kFloat32},
                                   {1, Precision::kBfloat16},
                                   {51, Precision::kFloat32},
                                   {51, Precision::kBfloat16}}) {
      const Operand x = inputs.sample(kFloat32, {rows, 1}).operand;
      set_bits(x.values, 0, std::bit_cast<std::uint32_t>(1.0f));
      for (const InstructionSet& set : instruction_sets()) {
        const std::vector<double> read = multiply(set, x, w, precision)[0];
        for (Index code = 0; code < count; ++code) {
          INFO(doctest::String(set.name), ": code ", code, " of element ", element);
          const double expected = value_of(element, code);
          CHECK((std::isnan(expected) ? std::isnan(read[code]) : read[code] == expected));
        }
      }
    }
  }
}

TEST_CASE("a bad token spoils its row alone, and a bad scale its column") {
  constexpr Index kDepth = 200, kBadRow = 1, kBadColumn = 4;
  for (const Format& format : {kFp8Tile, kMxfp4, kNvfp4, kUint4}) {
    for (Index rows : {3, 51}) {
      for (std::uint32_t bad_token : {0x7F800000u, 0x7F800001u}) {
        Inputs inputs;
        const Operand x = inputs.sample(kFloat32, {rows, kDepth}).operand;
        const Operand w = inputs.sample(format, {1, 9, kDepth}).operand;
        set_bits(x.values, kBadRow * kDepth, bad_token);
        set_bits(w.scales, kBadColumn * w.scales.shape[2], 0x7F8000FF);
        for (const InstructionSet& set : instruction_sets()) {
          INFO(doctest::String(set.name), ": ", rows, " rows by element ", format.element);
          const Table y = multiply(set, x, w, Precision::kBfloat16);
          Index wrong = 0;
          for (Index i = 0; i < rows; ++i) {
            for (Index j = 0; j < 9; ++j) {
              wrong += std::isnan(y[i][j]) != (i == kBadRow || j == kBadColumn);
            }
          }
          CHECK(wrong == 0);
        }
      }
    }
  }
}

}  // namespace
}  // namespace jmoe::test
