// The kernels, compiled once for each instruction set, and the choice among them.
#pragma once

#include <cstdint>
#include <string_view>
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

// The kernels of one of those, or of the first if `name` is empty. Throws if there are none.
const Kernels& kernels_for(std::string_view name);

extern const Kernels kAvx2, kAvx512, kAvx512Bf16, kNeon;

}  // namespace jmoe
