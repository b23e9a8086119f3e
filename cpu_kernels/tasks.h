// Cutting each expert's product into rectangles that fit the caches and keep all threads busy.
#pragma once

#include <span>
#include <vector>

#include "matrix.h"

namespace jmoe {

// The sizes of `[rows, depth] @ [depth, columns]`.
struct GemmShape {
  Index rows = 0;
  Index depth = 0;
  Index columns = 0;
};

struct Task {
  Index expert = 0;
  Range rows;
  Range columns;
};

// Runs of nearly equal height, of which the kernels pack one at a time.
std::vector<Range> row_blocks(Index rows, Index depth);

// Runs that get narrower, so that they are few and yet all threads finish together.
std::vector<Range> column_blocks(Index columns, Index num_threads);

// Tasks that cover one product for each expert, the longest first.
std::vector<Task> make_tasks(std::span<const GemmShape> shapes, Index num_threads);

}  // namespace jmoe
