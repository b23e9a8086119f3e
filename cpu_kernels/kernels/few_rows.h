// The GEMM for few rows, which is bound by memory. It reads weights [n, k] once, and packs none.
#pragma once

#include "kernels/dot_methods.h"
#include "kernels/write.h"

namespace jmoe {
namespace {

constexpr Index kLookaheadBytes = 1536;
constexpr Index kCopiedRows = 2;  // Of each stream, so that the copies stay in the L1 cache.

// The rows of the weights that each stream has in one call.
using Chunk = Range[kStreams];

inline void point_at_copy(const Matrix& weights, const Chunk& chunk, Dots& dots) {
  const Index stride = round_up(dots.depth, kDecoded);
  float* copy = scratch(Scratch::kRhs, kStreams * dots.num_columns * stride);
  for (int s = 0; s < kStreams; ++s) {
    dots.streams[s].weights = reinterpret_cast<const std::uint8_t*>(copy);
    for (Index row = chunk[s].begin; row < chunk[s].end; ++row, copy += stride) {
      read_row(weights, row, {0, dots.depth}, copy);
    }
  }
  dots.row_bytes = 4 * stride;
}

inline void point_at_scales(const Matrix& weights, const Chunk& chunk, Dots& dots) {
  const Index block_rows = weights.format.block_rows, per_row = weights.scales_per_row;
  const Index room = dots.num_columns * per_row + kDecoded + kLanes;
  dots.zero_points_offset = weights.zero_points ? kStreams * room : 0;
  float* decoded = scratch(Scratch::kScales, kStreams * room + dots.zero_points_offset);
  for (int s = 0; s < kStreams; ++s, decoded += room) {
    const Range blocks = blocks_of(chunk[s], block_rows);
    decode_scales(weights, blocks.begin * per_row, blocks.size() * per_row, 1, decoded);
    prefetch_scales(weights, blocks.end * per_row, blocks.size() * per_row);
    if (weights.zero_points) {
      decode_zero_points(weights, blocks.begin * per_row, blocks.size() * per_row,
                         decoded + dots.zero_points_offset,
                         [&](Ints zero_points) { return Floats(Words(zero_points) * 0x01010101); });
      prefetch_bytes(weights.zero_points + blocks.end * per_row, blocks.size() * per_row);
    }
    const float* scales = decoded;
    for (Index i = 0, within = chunk[s].begin - blocks.begin * block_rows; i < dots.num_columns;
         ++i) {
      dots.streams[s].scales[i] = scales;
      if (++within == block_rows) within = 0, scales += per_row;
    }
  }
  dots.block_columns = weights.format.block_columns;
}

inline void point_at_weights(const Matrix& weights, const Chunk& chunk, Dots& dots) {
  for (int s = 0; s < kStreams; ++s) dots.streams[s].weights = weights.row_values(chunk[s].begin);
  dots.row_bytes = weights.row_bytes();
  if (is_code(weights.format.element)) point_at_scales(weights, chunk, dots);
}

// Sets a factor for each of some rows of the weights, which the kernels leave out of their scales.
inline void find_factors(const Matrix& weights, Method method, Range rows, float* factors) {
  const bool has_scales = method != Method::kCopy;
  const float unit = unit_of(method, weights.format.element);
  std::fill_n(factors, kStreamRows, has_scales ? unit * global_scale(weights, rows.begin) : 1);
  if (!has_scales || !weights.has_global_scale_per_row) return;
  for (Index j = 1; j < rows.size(); ++j) factors[j] = unit * global_scale(weights, rows.begin + j);
}

// Adds up the planes and the lanes of one stream's dots.
inline void finish_dots(const Dots& dots, int stream, Index num_rows, Index planes,
                        const float* factors, float (*out)[kStreamRows]) {
  for (Index i = 0; i < num_rows; ++i) {
    for (Index first = 0; first < dots.num_columns; first += kLanes) {
      Floats total = sum_each(&dots.sums[i * planes][stream][first]);
      if (planes == 2) total += sum_each(&dots.sums[i * planes + 1][stream][first]);
      store(&out[i][first], total * load(factors + first));
    }
  }
}

template <class Dot>
void take_dots(const Gemm& gemm, const PackedRows& lhs, const Product& product) {
  const Matrix& weights = product.rhs;
  const bool is_copied = lhs.method == Method::kCopy;
  const Element element = is_copied ? Element::kFloat32 : weights.format.element;
  const Index passes = ceil_div(gemm.rows.size() * lhs.planes, kDotRows);
  const Index height = ceil_div(gemm.rows.size(), passes);
  const Index length = ceil_div(gemm.columns.size(), kStreams);
  const Index width = is_copied ? kCopiedRows : kStreamRows;
  // Where these rows of the weights are used again, or were copied, the next ones arrive meanwhile.
  const Index lookahead = passes > 1 || is_copied ? width * weights.row_bytes() : kLookaheadBytes;

  Floats sums[kDotRows][kStreams][kStreamRows];
  if (length % width != 0 || is_copied) std::memset(sums, 0, sizeof sums);
  Dots dots;
  dots.sums = sums;
  dots.depth = gemm.depth();
  dots.lhs_stride = lhs.stride;
  dots.pace = ceil_div(2 * bits_of(weights.format.element), passes);
  for (Index first = 0; first < length; first += width) {
    dots.num_columns = std::min(width, length - first);
    Chunk chunk;
    alignas(kCacheLine) float factors[kStreams][kStreamRows];
    for (int s = 0; s < kStreams; ++s) {
      // All streams are equally long, so the last ones may repeat rows of those before them.
      const Index begin = std::min(gemm.columns.begin + s * length, gemm.columns.end - length);
      chunk[s] = {begin + first, begin + first + dots.num_columns};
      dots.streams[s].ahead = address_of(weights.row_values(chunk[s].begin)) + lookahead;
      find_factors(weights, lhs.method, chunk[s], factors[s]);
    }
    (is_copied ? point_at_copy : point_at_weights)(weights, chunk, dots);

    for (Index row = gemm.rows.begin; row < gemm.rows.end; row += height) {
      const Range rows = {row, std::min(row + height, gemm.rows.end)};
      dots.lhs = lhs.values + (row - gemm.rows.begin) * lhs.planes * lhs.stride;
      with_constant<kDotRows>(rows.size() * lhs.planes, [&](auto count) {
        dot_kernel<Dot, decltype(count)::value>(lhs.method, element)(dots);
      });
      for (int s = 0; s < kStreams; ++s) {
        dots.streams[s].ahead += dots.num_columns * dots.depth * dots.pace / 16;
        const Range own = {std::max(chunk[s].begin, gemm.columns.begin + s * length), chunk[s].end};
        if (own.size() <= 0) continue;
        // One row more is room for the vectors of a range that begins inside the first row.
        alignas(kCacheLine) float results[kDotRows + 1][kStreamRows];
        finish_dots(dots, s, rows.size(), lhs.planes, factors[s], results);
        write_rows(product.output, rows, own, results[0] + (own.begin - chunk[s].begin),
                   kStreamRows);
      }
    }
  }
}

template <class Dot>
void multiply_few_rows(const Gemm& gemm) {
  PackedRows lhs;
  for (const Product& product : gemm.products) {
    const Method method = method_for<Dot>(product.rhs);
    if (!lhs.values || lhs.method != method) lhs = pack_rows<Dot>(gemm, method);
    take_dots<Dot>(gemm, lhs, product);
  }
}

}  // namespace
}  // namespace jmoe
