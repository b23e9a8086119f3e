// Reading part of a row as float32, from any format and through any rounding.
#pragma once

#include "kernels/elements.h"
#include "kernels/scales.h"

namespace jmoe {
namespace {

inline void apply_scales(const Matrix& matrix, Index row, Range columns, float* values) {
  const Format& format = matrix.format;
  const Range blocks = blocks_of(columns, format.block_columns);
  const Index first = block_of(matrix.stored_row(row), format.block_rows) * matrix.scales_per_row;
  alignas(kCacheLine) float scales[kRunRoom];
  if (matrix.zero_points) {
    const float offset = decoded_offset(format.element);
    decode_zero_points(matrix, first + blocks.begin, blocks.size(), scales,
                       [=](Ints zero_points) { return to_floats(zero_points) - offset; });
    map_with_scales(values, columns, scales, format.block_columns,
                    [&](Floats codes, Floats zero_point) { return codes - zero_point; });
  }
  decode_scales(matrix, first + blocks.begin, blocks.size(),
                decoded_unit(format.element) * global_scale(matrix, row), scales);
  map_with_scales(values, columns, scales, format.block_columns,
                  [&](Floats codes, Floats scale) { return codes * scale; });
}

inline void round_to_floats(Element element, Index count, float* values) {
  if (element == Element::kBfloat16) {
    for (Index i = 0; i < count; i += kLanes)
      store(values + i, round_to_bfloat16(load(values + i)));
  } else if (element == Element::kFloat16) {
    alignas(kCacheLine) std::uint8_t narrow[2 * kRunRoom];
    for (Index i = 0; i < count; i += kLanes) store_float16(narrow + 2 * i, load(values + i));
    decode_run(element, narrow, count, values);
  }
}

// The order of the operations is that of jmoe/quant/rounding.py, so the codes are the same.
inline void round_to_codes(const Rounding& rounding, Index row, Range columns, float* values) {
  const Format& format = rounding.format;
  const float* scales = rounding.scales.data() +
                        block_of(row, format.block_rows) * rounding.scales_per_row +
                        block_of(columns.begin, format.block_columns);
  const CodeRange range = range_of(format.element);
  const float global = rounding.global_scale, over_global = 1 / global;
  map_with_scales(values, columns, scales, format.block_columns, [=](Floats x, Floats scale) {
    return round_to_code(x * over_global * (1 / scale), range) * scale * global;
  });
}

// Reads some columns of a row, from an even one on. Zeros follow, up to a multiple of `kDecoded`.
inline void read_row(const Matrix& matrix, Index row, Range columns, float* out) {
  const Element element = matrix.format.element;
  const std::uint8_t* stored = matrix.row_values(row);
  for (Index begin = columns.begin; begin < columns.end; begin += kRun) {
    const Range run = {begin, std::min(begin + kRun, columns.end)};
    float* values = out + (begin - columns.begin);
    decode_run(element, stored + bytes_of(element, begin), run.size(), values);
    if (is_code(element)) apply_scales(matrix, row, run, values);
    if (matrix.rounding && is_code(matrix.rounding->format.element)) {
      round_to_codes(*matrix.rounding, row, run, values);
    } else if (matrix.rounding) {
      round_to_floats(matrix.rounding->format.element, run.size(), values);
    }
  }
  std::fill(out + columns.size(), out + round_up(columns.size(), kDecoded), 0.0f);
}

// Reads some columns of a row as the words of a `Dot`, with zeros up to a multiple of `kLanes`.
template <class Dot>
void read_words(const Matrix& matrix, Index row, Range columns, float* out) {
  if constexpr (Dot::kPerWord == 1) {
    read_row(matrix, row, columns, out);
  } else if (matrix.is_plain(Element::kBfloat16) && columns.size() % kDecoded == 0) {
    const std::uint8_t* stored = matrix.row_values(row);
    for (Index i = columns.begin; i < columns.end; i += kDecoded, out += kLanes) {
      store(out, load(stored + 2 * i));
    }
  } else {
    alignas(kCacheLine) float values[kRun];
    for (Index begin = columns.begin; begin < columns.end; begin += kRun) {
      const Range run = {begin, std::min(begin + kRun, columns.end)};
      read_row(matrix, row, run, values);
      for (Index i = 0; i < run.size(); i += kDecoded, out += kLanes) {
        store(out, Dot::to_words(load(values + i), load(values + i + kLanes)));
      }
    }
  }
}

inline void prefetch_row(const Matrix& matrix, Index row, Range columns) {
  const Element element = matrix.format.element;
  prefetch_bytes(matrix.row_values(row) + bytes_of(element, columns.begin),
                 bytes_of(element, columns.size()));
}

}  // namespace
}  // namespace jmoe
