#include "tasks.h"

#include <algorithm>
#include <cmath>

namespace jmoe {
namespace {

constexpr Index kMostRows = 384;              // Their sums share the L2 cache with the weights.
constexpr Index kMostPackedValues = 2 << 20;  // A task aims to pack no more than this.
constexpr Index kRowMultiple = 12;
constexpr Index kColumnMultiple = 32;
constexpr Index kWideMultiple = 128;  // The kernels pack so many columns at a time.
constexpr Index kTasksPerThread = 8;
constexpr Index kRowsPerRead = 8;  // Reading a weight takes as long as multiplying so many rows.

std::vector<Range> cut(Index size, Index count, Index multiple) {
  const Index step = round_up(ceil_div(size, count), multiple);
  std::vector<Range> parts;
  for (Index begin = 0; begin < size; begin += step) {
    parts.push_back({begin, std::min(begin + step, size)});
  }
  return parts;
}

double cost_of(Index rows, Index depth, Index columns) {
  return static_cast<double>(rows + kRowsPerRead) * depth * columns;
}

}  // namespace

std::vector<Range> row_blocks(Index rows, Index depth) {
  if (rows == 0 || depth == 0) return {};
  const Index most = std::clamp(kMostPackedValues / depth, 4 * kRowMultiple, kMostRows);
  return cut(rows, ceil_div(rows, most), kRowMultiple);
}

std::vector<Range> column_blocks(Index columns, Index num_threads) {
  const Index narrowest = ceil_div(columns, kTasksPerThread * num_threads);
  std::vector<Range> blocks;
  for (Index begin = 0; begin < columns; begin = blocks.back().end) {
    const Index width = std::max(narrowest, (columns - begin) / (2 * num_threads));
    const Index whole =
        round_up(width, width > kWideMultiple / 2 ? kWideMultiple : kColumnMultiple);
    blocks.push_back({begin, std::min(begin + whole, columns)});
  }
  return blocks;
}

std::vector<Task> make_tasks(std::span<const GemmShape> shapes, Index num_threads) {
  double total = 0;
  for (const GemmShape& shape : shapes) {
    if (shape.rows > 0) total += cost_of(shape.rows, shape.depth, shape.columns);
  }
  const double fair_share = total / static_cast<double>(kTasksPerThread * num_threads);

  std::vector<Task> tasks;
  for (Index expert = 0; expert < std::ssize(shapes); ++expert) {
    const GemmShape& shape = shapes[expert];
    for (Range rows : row_blocks(shape.rows, shape.depth)) {
      const double shares = cost_of(rows.size(), shape.depth, shape.columns) / fair_share;
      const auto count = static_cast<Index>(std::ceil(shares));
      for (Range columns : cut(shape.columns, count, kColumnMultiple)) {
        tasks.push_back({expert, rows, columns});
      }
    }
  }
  const auto cost = [&](const Task& task) {
    return cost_of(task.rows.size(), shapes[task.expert].depth, task.columns.size());
  };
  std::stable_sort(tasks.begin(), tasks.end(),
                   [&](const Task& a, const Task& b) { return cost(a) > cost(b); });
  return tasks;
}

}  // namespace jmoe
