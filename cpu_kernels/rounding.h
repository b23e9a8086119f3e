// Choosing the scales of a matrix that is quantized as it is read.
#pragma once

#include "instruction_sets.h"
#include "matrix.h"

namespace jmoe {

// Chooses the same scales as jmoe/quant/scales.py does, from the values that `matrix` reads as.
Rounding choose_rounding(const Kernels& kernels, const Matrix& matrix, const Format& format);

}  // namespace jmoe
