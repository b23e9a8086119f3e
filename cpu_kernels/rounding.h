// Choosing the scales of a matrix that is quantized as it is read.
#pragma once

#include <span>
#include <vector>

#include "instruction_sets.h"
#include "matrix.h"

namespace jmoe {

// Chooses the same scales as jmoe/quant/scales.py and fused.py do, from the values that the
// matrices read as. They are one fused set, and so share any scale that covers a whole matrix.
std::vector<Rounding> choose_roundings(const Kernels& kernels, std::span<const Matrix> fused,
                                       const Format& format);

}  // namespace jmoe
