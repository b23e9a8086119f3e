// The GEMM for many rows, which is bound by arithmetic.
//
// The left operand is packed once. The right one is packed a block at a time, which stays in the
// L2 cache while each tile of rows passes over it from L1.
#pragma once

#include "kernels/tile.h"
#include "kernels/write.h"

namespace jmoe {
namespace {

// Part of a right operand, in the product's own axes.
struct Block {
  Range depth;
  Range columns;
};

// Lists the cache lines in which a block is stored.
inline Wanted lines_of(const Gemm& gemm, const Matrix& rhs, const Block& block) {
  const Range rows = gemm.is_rhs_transposed ? block.columns : block.depth;
  const Range columns = gemm.is_rhs_transposed ? block.depth : block.columns;
  const Index offset = bytes_of(rhs.format.element, columns.begin);
  const Index bytes = bytes_of(rhs.format.element, columns.size());
  auto* lines = scratch<std::uintptr_t>(Scratch::kLines, rows.size() * (bytes / kCacheLine + 2));
  std::uintptr_t* end = lines;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const std::uintptr_t begin = address_of(rhs.row_values(row) + offset);
    for (auto line = begin - begin % kCacheLine; line < begin + bytes; line += kCacheLine) {
      *end++ = line;
    }
  }
  return {lines, end};
}

template <class Dot>
void multiply_block(const Gemm& gemm, const Output& output, const Block& block, const float* lhs,
                    const float* rhs, float* sums, Wanted wanted) {
  const Index num_words = ceil_div(block.depth.size(), Dot::kPerWord);
  const bool is_first = block.depth.begin == 0, is_last = block.depth.end == gemm.depth();
  Index tiles_left = ceil_div(gemm.rows.size(), kTileRows);
  const Index steps = tiles_left * ceil_div(block.columns.size(), kPanel) * (num_words / kUnrolled);
  wanted.per_step = ceil_div(wanted.end - wanted.next, std::max<Index>(steps, 1));
  for (Index row = gemm.rows.begin; row < gemm.rows.end; --tiles_left) {
    // The tiles are of even height, because a low one cannot keep the multipliers busy.
    const Range rows = {row, row + ceil_div(gemm.rows.end - row, tiles_left)};
    if (is_last) prefetch_rows(output, rows, block.columns);
    with_constant<kTileRows>(rows.size(), [&](auto height) {
      for (Index first = 0; first < block.columns.size(); first += kPanel) {
        multiply_tile<Dot, decltype(height)::value>(lhs, rhs + first * kPanelWords, num_words,
                                                    !is_first, sums + first, wanted);
      }
    });
    if (is_last) write_rows(output, rows, block.columns, sums, kBlockColumns);
    if (!is_first || !is_last) sums += rows.size() * kBlockColumns;
    lhs += rows.size() * kBlockWords;
    row = rows.end;
  }
}

template <class Dot>
void multiply_many_rows(const Gemm& gemm) {
  const Index depth = gemm.depth(), num_blocks = ceil_div(depth, kBlockWords * Dot::kPerWord);
  const Index block_depth = round_up(ceil_div(depth, num_blocks), 2 * kDecoded);
  const auto block_at = [&](Index k, Index column) {
    return Block{{k, std::min(k + block_depth, depth)},
                 {column, std::min(column + kBlockColumns, gemm.columns.end)}};
  };

  const Index lhs_size = round_up(gemm.rows.size(), kLanes) * kBlockWords;
  float* lhs = scratch(Scratch::kLhs, num_blocks * lhs_size);
  float* rhs = scratch(Scratch::kRhs, kPanelWords * kBlockColumns);
  float* sums = scratch(Scratch::kSums, gemm.rows.size() * kBlockColumns);
  for (Index k = 0; k < depth; k += block_depth) {
    pack_lhs<Dot>(gemm, block_at(k, 0).depth, lhs + k / block_depth * lhs_size);
  }

  const auto pack = gemm.is_rhs_transposed ? pack_transposed_rhs<Dot> : pack_rhs<Dot>;
  const Block first = block_at(0, gemm.columns.begin);
  for (const Product& product : gemm.products) {
    const Matrix* next_rhs = &product == &gemm.products.back() ? gemm.next_rhs : &(&product)[1].rhs;
    for (Block block = first; block.columns.size() > 0;) {
      const Block next = block.depth.end < depth ? block_at(block.depth.end, block.columns.begin)
                                                 : block_at(0, block.columns.end);
      const Wanted wanted = next.columns.size() > 0 ? lines_of(gemm, product.rhs, next)
                            : next_rhs              ? lines_of(gemm, *next_rhs, first)
                                                    : Wanted{};
      pack(product.rhs, block.depth, block.columns, rhs);
      multiply_block<Dot>(gemm, product.output, block,
                          lhs + block.depth.begin / block_depth * lhs_size, rhs, sums, wanted);
      block = next;
    }
  }
}

}  // namespace
}  // namespace jmoe
