// The kernels, compiled once for each instruction set, and the choice among them.
#pragma once

#include <cstddef>
#include <vector>

#include "matrix.h"

namespace jmoe {

struct Kernels {
  void (*multiply)(const Gemm& gemm);
  // Writes a rectangle of a product, whose rows lie `stride` apart in `sums`. A vector of floats
  // must be readable at each of those, unless the output has `tokens`.
  void (*write)(const Output& output, Range rows, Range columns, const float* sums, Index stride);
  // Writes the largest magnitude in each block of `format`, row by row. It is NaN if any value is.
  void (*block_maxima)(const Matrix& matrix, const Format& format, float* maxima);
};

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// The instruction sets that this CPU has kernels for, the fastest first.
const std::vector<InstructionSet>& instruction_sets();

// The kernels of the fastest of those, unless another was forced. Throws if there are none.
const Kernels& chosen_kernels();

// Makes every later call in the process use `instruction_sets()[index]`. It is for tests, which can
// then run one compiled program on each instruction set.
void force_instruction_set(std::size_t index);

extern const Kernels kAvx2, kAvx512, kAvx512Bf16, kNeon;

}  // namespace jmoe
