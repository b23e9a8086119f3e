"""Writing block scales to shared memory, in the order in which they are copied to tensor memory.

A tile `[32, 16]` holds four scales of each of 128 lines. Those of line r are the bytes from
`4 * (r // 32)` on, in its row `r % 32`. Thread r of a warpgroup holds line r, so it writes one word
of each tile. Pallas has no way to say that, so the store is written in Mosaic's own terms.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jmoe.pallas_kernels.base import Arrays, Ref
from jmoe.pallas_kernels.blackwell.ring_type import LANES

_WORD = 4  # The scales of one line in a tile.


class Lines(NamedTuple):
    """A step's scales of 128 lines, in registers.

    Attributes:
      pieces: The bytes of each line, in order, as `[128]` or `[128, width]`. If there is only one
        byte for each line, it is repeated.
      early: How many lines before the wanted ones the pieces begin, since the last 128
        lines of an array stand in for those that cross its edge. `None` stands for zero.
    """

    pieces: Arrays
    early: Array | None = None


def layout_of(width: int) -> object:
    """Returns the layout in which thread r holds row r of `[128, width]`, or of `[128]` for 1."""
    layout = plgpu.Layout.TCGEN05_TMEM_NATIVE(width)
    return layout.reduce(1) if width == 1 else layout


def store(lines: Lines, tiles: Ref, is_interpreted: bool) -> None:
    """Writes a step's scales of 128 lines to `tiles [count, 32, 16]`. The caller must fence.

    Args:
      lines: The scales. Those that are early go to the end, where the lines past the edge lie.
      tiles: The buffer.
      is_interpreted: Whether the kernel runs in the interpreter.
    """
    pieces, early = lines.pieces, jnp.int32(0) if lines.early is None else lines.early
    widths = [x.size // LANES for x in pieces]
    repeats = _WORD * tiles.shape[0] // sum(widths)
    pieces, widths = pieces * repeats, widths * repeats
    if is_interpreted:
        rows = lax.bitcast_convert_type(jnp.roll(jnp.column_stack(pieces), -early, 0), tiles.dtype)
        by_thread = rows.reshape(LANES // 32, 32, -1, _WORD)  # By warp, lane, tile and byte.
        tiles[...] = by_thread.transpose(2, 1, 0, 3).reshape(tiles.shape)
    else:
        arg_types = plgpu.RefType(), plgpu.Layout.WG_SPLAT, *map(layout_of, widths)
        plgpu.inline_mgpu(arg_types=arg_types)(_store_words)(tiles, early, *pieces)


def _store_words(_: object, tiles: Any, early: Any, *pieces: Any) -> None:
    i8, i32 = ir.IntegerType.get_signless(8), ir.IntegerType.get_signless(32)

    def as_bytes(piece: Any) -> Any:
        vector_type = ir.VectorType.get((mgpu.utils.bytewidth(piece.registers.item().type),), i8)
        return mgpu.utils.bitcast(piece.registers.item(), vector_type)

    line = mgpu.utils.vector_concat([as_bytes(piece) for piece in pieces])
    place = arith.andi(
        arith.subi(mgpu.utils.thread_idx(), early.registers.item()), mgpu.c(LANES - 1, i32)
    )
    lane, warp = arith.remui(place, mgpu.c(32, i32)), arith.divui(place, mgpu.c(32, i32))
    word = arith.addi(arith.muli(lane, mgpu.c(LANES // 32, i32)), warp)
    first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(tiles), [word], i32)
    for tile in range(tiles.type.shape[0]):
        scales = mgpu.utils.vector_slice(line, slice(_WORD * tile, _WORD * (tile + 1)))
        address = mgpu.utils.getelementptr(first, [LANES * tile], i32)
        llvm.store(mgpu.utils.bitcast(scales, i32), address)
