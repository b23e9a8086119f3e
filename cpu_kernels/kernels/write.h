// Writing float32 sums to a product's output.
#pragma once

#include "kernels/elements.h"

namespace jmoe {
namespace {

inline void store_row(Element element, const float* sums, Index count, std::uint8_t* to) {
  const Index step = bytes_of(element, kLanes);
  for (; count >= kLanes; count -= kLanes, sums += kLanes, to += step) {
    store_as(element, to, load(sums));
  }
  if (count > 0) {
    std::uint8_t last[kVectorBytes];
    store_as(element, last, load(sums));
    std::memcpy(to, last, bytes_of(element, count));
  }
}

inline void add_row(const float* sums, const float* bias, float weight, Index count, float* to) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats row = bias ? load(sums + i) + load(bias + i) : load(sums + i);
    store(to + i, load(to + i) + weight * row);
  }
  for (; i < count; ++i) to[i] += weight * (bias ? sums[i] + bias[i] : sums[i]);
}

inline void prefetch_rows(const Output& output, Range rows, Range columns) {
  const Index bytes = bytes_of(output.element, columns.size());
  for (Index row = rows.begin; row < rows.end; ++row) {
    prefetch_bytes(output.at(row, columns.begin), bytes);
  }
}

// Implements `Kernels::write`.
inline void write_rows(const Output& output, Range rows, Range columns, const float* sums,
                       Index stride) {
  for (Index row = rows.begin; row < rows.end; ++row, sums += stride) {
    std::uint8_t* to = output.at(row, columns.begin);
    if (output.tokens) {
      add_row(sums, output.bias ? output.bias + columns.begin : nullptr,
              output.weights ? output.weights[row] : 1, columns.size(),
              reinterpret_cast<float*>(to));
    } else {
      store_row(output.element, sums, columns.size(), to);
    }
  }
}

}  // namespace
}  // namespace jmoe
