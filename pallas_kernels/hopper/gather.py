"""Gathering rows from global memory straight into a stage, which Hopper's TMA cannot do.

Each thread of the producer copies pieces of 16 bytes with `cp.async`. That is inline PTX, which the
interpreter cannot run. The addresses are computed apart from it, and the interpreter moves the
pieces by the same addresses.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import nvvm

from jmoe.pallas_kernels.base import Ref
from jmoe.pallas_kernels.gpu import cp_async
from jmoe.pallas_kernels.gpu.launch import transforms
from jmoe.pallas_kernels.gpu.tiles import PIECE_BYTES, SLAB_BYTES

_PIECES = SLAB_BYTES // PIECE_BYTES  # In one row of a slab. The swizzle repeats after as many rows.
_LAYOUT = plgpu.Layout.WGMMA


class Rows(NamedTuple):
    """A gather of `destination[i] = source[tokens[i], first_column:]`, with zeros past the edges.

    Attributes:
      source: `[T, K]` in global memory, with rows that are multiples of 16 bytes.
      tokens: The token of each row, as `fragments.load_vector` gives it.
      first_column: A multiple of 16 bytes.
      destination: Whole slabs in shared memory.
    """

    source: Ref
    tokens: Array
    first_column: Array
    destination: Ref


def start(gathers: list[Rows], is_interpreted: bool) -> None:
    """Starts the gathers of one step, as one group."""
    for rows in gathers:
        (_interpret if is_interpreted else _copy)(rows, _addresses(rows))
    if not is_interpreted:
        plgpu.inline_mgpu()(cp_async.commit_group)()


def wait(later_steps: int, is_interpreted: bool) -> None:
    """Waits until this thread's gathers have landed, except those of the `later_steps` latest."""

    def wait_group(_: object) -> None:
        nvvm.cp_async_wait_group(later_steps)

    if not is_interpreted:
        plgpu.inline_mgpu()(wait_group)()


def _addresses(rows: Rows) -> list[tuple[Array, Array]]:
    """Returns, for each slab, where its pieces `[rows, 8]` come from and go to, in pieces."""
    per_piece = PIECE_BYTES // rows.source.dtype.itemsize
    num_tokens, source_pieces = rows.source.shape[0], rows.source.shape[1] // per_piece
    num_rows, num_slabs = rows.destination.shape[0], rows.destination.shape[1] // per_piece // 8
    shape = num_rows, _PIECES
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=_LAYOUT) for i in (0, 1))
    # A thread holds two neighbouring columns. This order makes four threads read 64 bytes in a row.
    piece = (column >> 1) + (column & 1) * (_PIECES // 2)
    tokens = lax.broadcast_in_dim(rows.tokens, shape, (0,))
    in_tile = (row & 7) * _PIECES + (piece ^ (row & 7))

    def of_slab(slab: int) -> tuple[Array, Array]:
        in_row = lax.div(rows.first_column, per_piece) + slab * _PIECES + piece
        exists = (tokens < num_tokens) & (in_row < source_pieces)
        tile = (row >> 3) * num_slabs + slab
        return jnp.where(exists, tokens * source_pieces + in_row, -1), tile * 8 * _PIECES + in_tile

    return [of_slab(slab) for slab in range(num_slabs)]


def _copy(rows: Rows, addresses: list[tuple[Array, Array]]) -> None:
    buffer_type = plgpu.RefType(transforms(SLAB_BYTES, rows.source.dtype.itemsize))
    types = plgpu.RefType(), buffer_type, _LAYOUT, _LAYOUT
    copy = plgpu.inline_mgpu(arg_types=types)(cp_async.copy_pieces)
    for origins, places in addresses:
        copy(rows.source, rows.destination, origins, places)


def _interpret(rows: Rows, addresses: list[tuple[Array, Array]]) -> None:
    """Moves the pieces as `cp.async` does, and reads the result as wgmma reads swizzled tiles."""
    origins, places = (jnp.stack(x).ravel() for x in zip(*addresses, strict=True))
    pieces = rows.source[...].reshape(-1, PIECE_BYTES // rows.source.dtype.itemsize)
    moved = jnp.where(origins[:, None] >= 0, pieces[origins], 0)
    memory = jnp.full_like(moved, jnp.nan).at[places].set(moved)
    # The swizzle exchanges bits 4 to 6 of a byte's address by an XOR with its bits 7 to 9.
    byte = jnp.arange(len(memory)) * PIECE_BYTES
    tiles = memory[(byte ^ (byte >> 3 & 0b111_0000)) // PIECE_BYTES]
    tiles = tiles.reshape(rows.destination.shape[0] // 8, len(addresses), 8, -1)
    rows.destination[...] = tiles.swapaxes(1, 2).reshape(rows.destination.shape)
