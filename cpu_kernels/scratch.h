// Working memory for the kernels.
#pragma once

#include "format.h"

namespace jmoe {

enum class Scratch { kLhs, kRhs, kRow, kScales, kSums, kLines, kCount };

void* scratch_bytes(Scratch use, Index size);

// Returns room for `count` items, aligned to a cache line. Each thread keeps its own between
// calls, because touching fresh pages costs more than decoding a token does. The room is valid
// until this thread asks again for the same use.
template <class Item = float>
Item* scratch(Scratch use, Index count) {
  return static_cast<Item*>(scratch_bytes(use, count * sizeof(Item)));
}

// Gives back room of this thread that is too large to keep, as a gradient over very many rows
// needs.
void trim_scratch();

}  // namespace jmoe
