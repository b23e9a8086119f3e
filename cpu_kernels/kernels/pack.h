// Packing blocks of both operands for the tile kernel.
//
// Packed operands are made of 32-bit words. A word is one float32 or, for a `Dot` whose `kPerWord`
// is 2, two bfloat16 numbers that are neighbours along the contraction.
#pragma once

#include "kernels/read.h"

namespace jmoe {
namespace {

constexpr Index kBlockWords = 384;  // The depth of a block, and the stride of the left operand.
constexpr Index kPanel = kTileVectors * kLanes;  // The columns of a tile.
// One word more keeps the panels from competing for the same cache sets as they are packed.
constexpr Index kPanelWords = kBlockWords + 1;
constexpr Index kBlockColumns = 128;
constexpr Index kRowsAhead = 2;  // The rows of an expert lie anywhere, so they are prefetched.

// Reads a word for each of some columns, from `Dot::kPerWord` rows. Those past the last are zero.
template <class Dot>
void read_words_across(const Matrix& matrix, Index row, Range columns, float* out) {
  const bool has_next = row + 1 < matrix.rows;
  const bool is_whole = has_next && columns.size() % kLanes == 0;
  if (Dot::kPerWord == 2 && is_whole && matrix.is_plain(Element::kBfloat16)) {
    const std::uint8_t *low = matrix.row_values(row), *high = matrix.row_values(row + 1);
    for (Index i = columns.begin; i < columns.end; i += kLanes, out += kLanes) {
      store(out, Words(load_shorts(low + 2 * i)) | Words(load_shorts(high + 2 * i)) << 16);
    }
    return;
  }
  read_row(matrix, row, columns, out);
  if constexpr (Dot::kPerWord == 2) {
    alignas(kCacheLine) float next[kBlockColumns];
    if (has_next) read_row(matrix, row + 1, columns, next);
    for (Index i = 0; i < columns.size(); i += kLanes) {
      const Words high = has_next ? Words(round_to_bfloat16(load(next + i))) : Words{};
      store(out + i, high | Words(round_to_bfloat16(load(out + i))) >> 16);
    }
  }
}

JMOE_INLINE void load_transposed(const void* from, Index row_bytes, Ints (&square)[kLanes]) {
  JMOE_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    square[i] = load<Ints>(static_cast<const std::uint8_t*>(from) + i * row_bytes);
  }
  transpose(square);
}

// Transposes `kLanes` rows of `count` words, which is rounded up to a multiple of `kLanes`.
inline void transpose_words(const void* from, Index row_bytes, Index count, float* out,
                            Index stride) {
  for (Index word = 0; word < count; word += kLanes) {
    Ints square[kLanes];
    load_transposed(static_cast<const std::uint8_t*>(from) + 4 * word, row_bytes, square);
    JMOE_UNROLL
    for (int i = 0; i < kLanes; ++i, out += stride) store(out, square[i]);
  }
}

// The same for `count` bfloat16 numbers, which are moved in pairs and upcast afterwards.
inline void transpose_bfloat16(const std::uint8_t* from, Index row_bytes, Index count, float* out) {
  for (Index k = 0; k < count; k += kDecoded) {
    Ints square[kLanes];
    load_transposed(from + 2 * k, row_bytes, square);
    JMOE_UNROLL
    for (int i = 0; i < kLanes; ++i, out += 2 * kPanel) {
      store(out, Words(square[i]) << 16);
      store(out + kPanel, Words(square[i]) & 0xFFFF0000);
    }
  }
}

// Packs the rows of a GEMM over some `depth`. `out` needs room for a multiple of `kLanes` rows.
template <class Dot>
void pack_lhs(const Gemm& gemm, Range depth, float* out) {
  const Range rows = gemm.rows;
  if (!gemm.is_lhs_transposed) {
    for (Index i = 0; i < rows.size(); ++i) {
      if (i + kRowsAhead < rows.size()) prefetch_row(gemm.lhs, rows.begin + i + kRowsAhead, depth);
      read_words<Dot>(gemm.lhs, rows.begin + i, depth, out + i * kBlockWords);
    }
    return;
  }
  alignas(kCacheLine) float strip[kLanes][kBlockColumns] = {};
  for (Index word = 0, k = depth.begin; k < depth.end;
       word += kLanes, k += kLanes * Dot::kPerWord) {
    for (Index first = 0; first < rows.size(); first += kBlockColumns) {
      const Range part = {rows.begin + first,
                          std::min(rows.begin + first + kBlockColumns, rows.end)};
      for (Index i = 0; i < kLanes && k + i * Dot::kPerWord < depth.end; ++i) {
        const Index row = k + i * Dot::kPerWord, ahead = row + kLanes * Dot::kPerWord;
        for (Index r = ahead; r < std::min(ahead + Dot::kPerWord, gemm.lhs.rows); ++r) {
          prefetch_row(gemm.lhs, r, part);
        }
        read_words_across<Dot>(gemm.lhs, row, part, strip[i]);
      }
      transpose_words(strip, sizeof strip[0], part.size(), out + first * kBlockWords + word,
                      kBlockWords);
    }
  }
}

// The right operand is packed as panels [kPanelWords, kPanel]. This is where a column begins.
JMOE_INLINE Index panel_offset(Index column) {
  return column / kPanel * kPanel * kPanelWords + column % kPanel;
}

// Upcasts whole panels of plain floats [k, n].
template <Element kElement>
void upcast_panels(const Matrix& rhs, Range depth, Range columns, float* out) {
  for (Index k = depth.begin; k < depth.end; ++k, out += kPanel) {
    const std::uint8_t* from = rhs.row_values(k) + bytes_of(kElement, columns.begin);
    for (Index first = 0; first < columns.size(); first += kPanel) {
      JMOE_UNROLL
      for (int i = 0; i < kPanel; i += kDecoded, from += bytes_of(kElement, kDecoded)) {
        Floats wide[2];
        decode<kElement>(from, wide);
        store(out + first * kPanelWords + i, wide[0]);
        store(out + first * kPanelWords + i + kLanes, wide[1]);
      }
    }
  }
}

// Packs a block of a right operand that is stored as [k, n].
template <class Dot>
void pack_rhs(const Matrix& rhs, Range depth, Range columns, float* out) {
  if (Dot::kPerWord == 1 && columns.size() % kPanel == 0) {
    constexpr Element kWide = Element::kFloat32, kNarrow = Element::kBfloat16;
    if (rhs.is_plain(kWide)) return upcast_panels<kWide>(rhs, depth, columns, out);
    if (rhs.is_plain(kNarrow)) return upcast_panels<kNarrow>(rhs, depth, columns, out);
  }
  alignas(kCacheLine) float words[kBlockColumns] = {};
  for (Index k = depth.begin; k < depth.end; k += Dot::kPerWord, out += kPanel) {
    read_words_across<Dot>(rhs, k, columns, words);
    for (Index first = 0; first < columns.size(); first += kPanel) {
      JMOE_UNROLL
      for (int i = 0; i < kPanel; i += kLanes) {
        store(out + first * kPanelWords + i, load(words + first + i));
      }
    }
  }
}

// Packs a block of a right operand that is stored as [n, k].
template <class Dot>
void pack_transposed_rhs(const Matrix& rhs, Range depth, Range columns, float* out) {
  constexpr Element kWord = Dot::kPerWord == 1 ? Element::kFloat32 : Element::kBfloat16;
  const Index num_words = ceil_div(depth.size(), Dot::kPerWord), row_bytes = rhs.row_bytes();
  alignas(kCacheLine) float strip[kLanes][kBlockWords];
  for (Index first = columns.begin; first < columns.end; first += kLanes) {
    float* to = out + panel_offset(first - columns.begin);
    const std::uint8_t* from = rhs.row_values(first) + bytes_of(rhs.format.element, depth.begin);
    const bool is_whole = first + kLanes <= columns.end && depth.size() % kDecoded == 0;
    if (is_whole && rhs.is_plain(kWord)) {
      transpose_words(from, row_bytes, num_words, to, kPanel);
    } else if (is_whole && rhs.is_plain(Element::kBfloat16)) {
      transpose_bfloat16(from, row_bytes, depth.size(), to);
    } else {
      for (Index i = 0; i < kLanes; ++i) {
        read_words<Dot>(rhs, std::min(first + i, columns.end - 1), depth, strip[i]);
      }
      transpose_words(strip, sizeof strip[0], num_words, to, kPanel);
    }
  }
}

}  // namespace
}  // namespace jmoe
