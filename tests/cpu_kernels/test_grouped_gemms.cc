// The three GEMMs against the oracle, on every instruction set that this CPU has.
#include <doctest/doctest.h>

#include <numeric>

#include "inputs.h"

namespace jmoe::test {
namespace {

constexpr Index kTokens = 21, kPadding = 2;

struct Case {
  std::vector<int> sizes;
  Index depth, width;
  Format lhs, rhs;
  Precision precision = Precision::kFloat32;
  bool is_transposed = true;
  std::optional<Format> rounding = std::nullopt;
  Element result = Element::kFloat32;
};

// Random rows for a case's sizes, and the check that every GEMM shares.
struct Trial : Case, Inputs {
  explicit Trial(const Case& chosen) : Case(chosen) {
    row_tokens.resize(num_rows, kTokens);  // Padding names a token past the end.
  }

  Sample weights() {
    Sample made =
        sample(rhs, {num_experts, is_transposed ? width : depth, is_transposed ? depth : width});
    made.operand.rounding = rounding;
    for (Table& matrix : made.matrices) {
      if (rounding) matrix = rounded(matrix, *rounding);
      if (!is_transposed) matrix = transposed(matrix);
    }
    return made;
  }

  Index start(Index expert) const { return std::accumulate(&sizes[0], &sizes[expert], 0); }

  Table rows_for(Index expert, const Sample& operand, bool by_token) const {
    Table rows;
    for (Index row = start(expert); row < start(expert) + sizes[expert]; ++row) {
      rows.push_back(operand.matrices[0][by_token ? row_tokens[row] : row]);
    }
    return rows;
  }

  // `run(call)` returns a new result, which must be right and the same for any number of threads.
  void check(const Table& expected, const std::function<Array(const Call&)>& run) {
    const bool is_exact = precision == Precision::kFloat32 && result == Element::kFloat32;
    const bool is_coarse = precision == Precision::kBfloat16 || result == Element::kBfloat16;
    const Groups groups(integers(sizes), integers(row_tokens));
    for (const InstructionSet& set : instruction_sets()) {
      INFO(doctest::String(set.name), ": element ", rhs.element, " in blocks of ",
           rhs.block_columns, ", depth ", depth, ", precision ", precision, ", transposed ",
           is_transposed);
      Threads threads;
      const Array alone = run({*set.kernels, threads.pool(1), groups, precision});
      CHECK(worst_error(rows_in(alone, result), expected) < (is_exact    ? 2e-6
                                                             : is_coarse ? 1e-2
                                                                         : 1e-3));
      const Array together = run({*set.kernels, threads.pool(5), groups, precision});
      CHECK(std::memcmp(alone.data, together.data, alone.size() * alone.item_bytes) == 0);
    }
  }

  Index num_experts = std::ssize(sizes);
  Index num_rows = std::accumulate(sizes.begin(), sizes.end(), kPadding);
  std::vector<int> row_tokens = tokens(num_rows - kPadding, kTokens);
};

void check_gather_gemm(const Case& chosen) {
  Trial trial(chosen);
  const Sample x = trial.sample(trial.lhs, {kTokens, trial.depth});
  const Sample first = trial.weights(), second = trial.weights();
  Table expected;
  for (const Sample* weights : {&first, &second}) {
    for (Index expert = 0; expert < trial.num_experts; ++expert) {
      const Table rows = dots(trial.rows_for(expert, x, true), weights->matrices[expert]);
      expected.insert(expected.end(), rows.begin(), rows.end());
    }
    expected.insert(expected.end(), kPadding, std::vector<double>(trial.width));
  }
  trial.check(expected, [&](const Call& call) {
    const Array both = trial.blank({2 * trial.num_rows, trial.width}, bytes_of(trial.result, 1));
    Array halves[2] = {both, both};
    halves[0].shape[0] = halves[1].shape[0] = trial.num_rows;
    halves[1].data = static_cast<char*>(both.data) + halves[0].size() * both.item_bytes;
    const Operand stacks[] = {first.operand, second.operand};
    gather_gemm(call, x.operand, {stacks, trial.is_transposed}, trial.result, halves);
    return both;
  });
}

void check_gemm_combine(const Case& chosen, Index num_pairs, bool has_epilogue) {
  Trial trial(chosen);
  const Sample factors = trial.sample(kFloat32, {1, trial.num_rows});
  const Sample bias = trial.sample(kFloat32, {trial.num_experts, trial.width});
  std::vector<Operand> rows, stacks;
  Table expected(kTokens, std::vector<double>(trial.width));
  for (Index pair = 0; pair < num_pairs; ++pair) {
    const Sample x = trial.sample(trial.lhs, {trial.num_rows, trial.depth}), w = trial.weights();
    rows.push_back(x.operand);
    stacks.push_back(w.operand);
    for (Index expert = 0, row = 0; expert < trial.num_experts; ++expert) {
      for (const auto& product : dots(trial.rows_for(expert, x, false), w.matrices[expert])) {
        for (Index j = 0; j < trial.width; ++j) {
          const double biased = product[j] + (pair == 0 ? bias.matrices[0][expert][j] : 0);
          expected[trial.row_tokens[row]][j] +=
              has_epilogue ? factors.matrices[0][0][row] * biased : product[j];
        }
        ++row;
      }
    }
  }
  trial.check(expected, [&](const Call& call) {
    const Array result = trial.blank({kTokens, trial.width}, 4), none = {nullptr, 4, {0}};
    const Array row_weights = {factors.operand.values.data, 4, {trial.num_rows}};
    gemm_combine(call, rows, {stacks, trial.is_transposed}, has_epilogue ? row_weights : none,
                 has_epilogue ? bias.operand.values : none, result);
    return result;
  });
}

void check_wgrad(const Case& chosen, bool is_cotangent_by_token) {
  Trial trial(chosen);
  const auto factor = [&](const Format& format, Index columns, bool by_token) {
    Sample made = trial.sample(format, {by_token ? kTokens : trial.num_rows, columns});
    made.operand.rounding = trial.rounding;
    return made;
  };
  const Sample cotangent = factor(trial.lhs, trial.depth, is_cotangent_by_token);
  const Sample activation = factor(trial.rhs, trial.width, !is_cotangent_by_token);
  Table expected;
  for (Index expert = 0; expert < trial.num_experts; ++expert) {
    const auto columns_of = [&](const Sample& operand, bool by_token) {
      Table rows = trial.rows_for(expert, operand, by_token);
      if (trial.rounding) rows = rounded(rows, *trial.rounding);
      return rows.empty() ? Table(operand.operand.columns) : transposed(rows);
    };
    const Table gradient = dots(columns_of(cotangent, is_cotangent_by_token),
                                columns_of(activation, !is_cotangent_by_token));
    expected.insert(expected.end(), gradient.begin(), gradient.end());
  }
  trial.check(expected, [&](const Call& call) {
    const Array result =
        trial.blank({trial.num_experts, trial.depth, trial.width}, bytes_of(trial.result, 1));
    wgrad(call, {cotangent.operand, is_cotangent_by_token},
          {activation.operand, !is_cotangent_by_token}, trial.result, result);
    return result;
  });
}

TEST_CASE("every number of rows, in both forms") {
  std::vector<int> sizes(27);
  std::iota(sizes.begin(), sizes.end(), 0);
  sizes.insert(sizes.end(), {48, 49});
  for (Precision precision : {Precision::kFloat32, Precision::kInt16, Precision::kBfloat16}) {
    for (const Format& format : {kBfloat16, kFp8Block, kMxfp4}) {
      check_gather_gemm({sizes, 64, 35, kBfloat16, format, precision});
    }
  }
}

TEST_CASE("weights in every format, along either axis") {
  std::vector<Format> formats = {kFloat32, kBfloat16, kFloat16};
  formats.insert(formats.end(), std::begin(kCodeFormats), std::end(kCodeFormats));
  formats.insert(formats.end(), std::begin(kZeroPointFormats), std::end(kZeroPointFormats));
  for (const Format& format : formats) {
    for (bool is_transposed : {true, false}) {
      check_gather_gemm(
          {{3, 0, 51}, 275, 37, kFloat32, format, Precision::kFloat32, is_transposed});
      check_gather_gemm(
          {{1, 6, 51}, 200, 34, kBfloat16, format, Precision::kBfloat16, is_transposed});
    }
  }
}

TEST_CASE("every width at which the streams of weights overlap") {
  for (Index width = 1; width < 72; width += width < 10 ? 1 : 7) {
    check_gemm_combine({{1, 6}, 70, width, kFloat32, kNvfp4}, 1, true);
  }
}

TEST_CASE("zero points in every pass of the dot kernel") {
  for (Precision precision : {Precision::kFloat32, Precision::kInt16}) {
    check_gemm_combine({{1, 2, 3, 4, 9}, 420, 70, kFloat32, kUint4, precision}, 1, true);
  }
}

TEST_CASE("quantized rows") {
  for (const Format& format : {kFp8Tile, kMxfp4, kNvfp4, kInt8Rows}) {
    check_gather_gemm({{2, 51}, 147, 20, format, format});
    check_gemm_combine({{2, 51}, 147, 20, format, kFp8Block, Precision::kBfloat16}, 1, true);
  }
}

TEST_CASE("sizes around those of the vectors and the blocks") {
  for (auto [depth, width] :
       {std::pair{1, 1}, {7, 129}, {33, 300}, {385, 16}, {1601, 17}, {832, 32}}) {
    for (bool is_transposed : {true, false}) {
      // One sum of few terms can cancel, which would make its relative error anything.
      const Precision precision = depth < 33 ? Precision::kFloat32 : Precision::kBfloat16;
      check_gather_gemm({{2, 51}, depth, width, kBfloat16, kBfloat16, precision, is_transposed});
    }
    check_gather_gemm({{2}, depth, width, kBfloat16, kMxfp4});
  }
  check_gather_gemm({{0, 800}, 9, 40, kFloat32, kFloat32});
  check_gather_gemm({{0, 0}, 9, 40, kFloat32, kFloat32});
}

TEST_CASE("results in 16 bits") {
  for (Element element : {Element::kBfloat16, Element::kFloat16}) {
    const Case chosen = {{2, 51}, 40, 45, kFloat16, kFloat16, Precision::kInt16, true, {}, element};
    check_gather_gemm(chosen);
    check_wgrad(chosen, true);
  }
}

TEST_CASE("master weights are rounded as they are read") {
  std::vector<Format> formats = {kBfloat16, kFloat16};
  formats.insert(formats.end(), std::begin(kCodeFormats), std::end(kCodeFormats));
  for (Format format : formats) {
    // A block's largest magnitude scales to 7.5 or 127.5, a tie that the scale's last bit decides.
    const bool is_integer = format.element == Element::kInt4 || format.element == Element::kInt8;
    if (is_integer) format.scale = ScaleKind::kUe8m0;
    for (bool is_transposed : {true, false}) {
      check_gather_gemm(
          {{2, 0, 51}, 141, 35, kFloat32, kFloat32, Precision::kFloat32, is_transposed, format});
    }
  }
}

TEST_CASE("sums into tokens") {
  check_gemm_combine({{1, 0, 5, 30}, 70, 167, kFloat32, kFloat32}, 1, true);
  check_gemm_combine({{1, 0, 5, 30}, 70, 167, kBfloat16, kNvfp4, Precision::kInt16}, 1, true);
  check_gemm_combine({{3, 400}, 20, 41, kFloat32, kBfloat16, Precision::kFloat32, false}, 2, false);
  check_gemm_combine({{51}, 400, 41, kFloat32, kFloat32, Precision::kFloat32, false}, 2, true);
  check_gemm_combine({{0, 0}, 20, 41, kFloat32, kFloat32}, 1, true);
  // Products that are too many to wait in a buffer are added by columns.
  check_gemm_combine({{2, 0, 60, 440}, 9, 530, kFloat32, kFloat32}, 2, true);
}

TEST_CASE("weight gradients") {
  for (bool by_token : {true, false}) {
    check_wgrad({{1, 0, 33}, 141, 150, kFloat32, kFloat32}, by_token);
    check_wgrad({{5, 801}, 19, 33, kBfloat16, kFp8Tile, Precision::kBfloat16}, by_token);
  }
  check_wgrad({{7}, 401, 20, kMxfp4, kBfloat16}, true);
  check_wgrad({{7, 0}, 1, 20, kFloat32, kBfloat16}, false);
  for (auto [rows, columns] : {std::pair{Index{32}, Index{1}}, {kWhole, 1}, {kWhole, kWhole}}) {
    const Format format = {Element::kE4m3, ScaleKind::kUe8m0, rows, columns};
    check_wgrad({{3, 0, 70}, 21, 35, kFloat32, kFloat32, Precision::kFloat32, false, format}, true);
  }
}

}  // namespace
}  // namespace jmoe::test
