"""Launching a Mosaic GPU kernel whose inputs, outputs and shared memory are pytrees."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Ref, Target
from jmoe.pallas_kernels.gpu.tiles import Buffer

PAIR_AXIS = "pair"  # The two thread blocks of a cluster.
_GRID_AXIS, _WARPGROUP_AXIS = "block", "warpgroup"

PyTree = Any
Span = slice | pl.Slice  # A range of rows or columns, as `pl.ds` returns it.


class Shared(NamedTuple):
    """A `Buffer` inside a kernel.

    wgmma reads a buffer in tiles of 8 rows by one slab, and Mosaic lets TMA copy such tiles only
    for an array that consists of whole ones. But a buffer of one slab holds the same bytes whether
    it is called tiled or not. So a ragged buffer has a second, untiled name, through which TMA
    fills in zeros past the array's edges, and clips what it stores.

    A buffer of 4-bit codes has such a second name too, as bytes. Mosaic describes those codes to
    TMA as bytes, but in a gather or an untiled copy it counts the first column in codes.

    Attributes:
      ref: The buffer, for wgmma and for ordinary loads and stores.
      tma: The same memory, for TMA.
    """

    ref: Ref
    tma: Ref

    def at(self, *index: object) -> "Shared":
        """Selects a part of the buffer along its leading axes and its rows."""
        return Shared(self.ref.at[index], self.tma.at[index])


def grid_index() -> Array:
    """Returns the index of the calling thread block or, if they run in pairs, of its pair."""
    return lax.axis_index(_GRID_AXIS)


def warpgroup() -> Array:
    """Returns the index of the calling warpgroup within its thread block."""
    return lax.axis_index(_WARPGROUP_AXIS)


def sync_warps(is_interpreted: bool) -> None:
    """Waits for all four warps of the calling warpgroup, which the interpreter runs as one."""
    if not is_interpreted:
        plgpu.inline_mgpu()(lambda _: mgpu.utils.warpgroup_barrier())()


def span(index: Array | int, size: int) -> Span:
    """Returns the range of the `index`-th group of `size` rows or columns."""
    return pl.ds(index * size, size)


def launch(
    name: str,
    body: Callable[[PyTree, PyTree, PyTree], None],
    inputs: PyTree,
    out_types: PyTree,
    scratch: PyTree = None,
    *,
    target: Target,
    grid_size: int,
    num_warpgroups: int = 1,
    in_pairs: bool = False,
    approx_math: bool = False,
    infer_layouts: bool = True,
) -> PyTree:
    """Runs a kernel, and returns its outputs in the structure of `out_types`.

    Args:
      name: The kernel's name in a profile.
      body: Called inside the kernel with the inputs, the outputs and the scratch, each in the
        structure that is passed here. A `Buffer` has become a `Shared`, and any other leaf a `Ref`.
      inputs: A pytree of arrays, which stay in global memory.
      out_types: A pytree of `jax.ShapeDtypeStruct`s.
      scratch: A pytree of `Buffer`s and barriers, which each thread block allocates.
      target: The device.
      grid_size: The number of thread blocks, or of pairs of them.
      num_warpgroups: The warpgroups in a thread block.
      in_pairs: Whether the thread blocks run in clusters of two.
      approx_math: Whether to divide and take exponentials with the fast instructions.
      infer_layouts: Whether Mosaic infers the layouts of arrays in registers. Otherwise the body
        names the layout of each load, iota and broadcast.
    """
    leaves, tree = jax.tree.flatten((inputs, out_types, scratch))

    def has_two_names(leaf: object) -> bool:
        # The interpreter keeps two names for one memory apart, and its TMA accepts any array.
        is_special = isinstance(leaf, Buffer) and (leaf.is_ragged or leaf.is_packed)
        return is_special and not target.interpret

    def kernel(*refs: Any) -> None:
        wrapped = [
            Shared(*(ref if has_two_names(leaf) else (ref, ref)))
            if isinstance(leaf, Buffer)
            else ref
            for leaf, ref in zip(leaves, refs, strict=True)
        ]
        body(*jax.tree.unflatten(tree, wrapped))

    kernel.__name__ = name
    semantics = plgpu.LoweringSemantics.Warpgroup if infer_layouts else plgpu.LoweringSemantics.Lane
    call = plgpu.kernel(
        kernel,
        out_type=tuple(jax.tree.leaves(out_types)),
        scratch_types=[
            _allocation(x, has_two_names(x)) if isinstance(x, Buffer) else x
            for x in jax.tree.leaves(scratch)
        ],
        grid=(grid_size,),
        grid_names=(_GRID_AXIS,),
        cluster=(2,) * in_pairs,
        cluster_names=(PAIR_AXIS,) * in_pairs,
        num_threads=num_warpgroups,  # Pallas calls a warpgroup a thread.
        thread_name=_WARPGROUP_AXIS,
        # Pallas synchronises a warpgroup's four warps around each access to shared memory. These
        # kernels rely on that, so do not set `unsafe_no_auto_barriers`.
        compiler_params=plgpu.CompilerParams(approx_math=approx_math, lowering_semantics=semantics),
        interpret=target.interpret,
    )
    with jax.named_scope(name):
        return jax.tree.unflatten(jax.tree.structure(out_types), call(*jax.tree.leaves(inputs)))


def transforms(
    swizzle: int, itemsize: float
) -> tuple[plgpu.TilingTransform, plgpu.SwizzleTransform]:
    """Returns the tiled and swizzled layout that wgmma reads."""
    return plgpu.TilingTransform((8, int(swizzle / itemsize))), plgpu.SwizzleTransform(swizzle)


def _allocation(buffer: Buffer, has_two_names: bool) -> object:
    layout = transforms(buffer.swizzle, buffer.row_bytes / buffer.shape[-1])
    tiled = plgpu.SMEM(buffer.shape, buffer.dtype, transforms=layout)
    if not has_two_names:
        return tiled
    assert buffer.row_bytes == buffer.swizzle, "it must be one slab"
    shape, dtype = buffer.shape, buffer.dtype
    if buffer.is_packed:
        shape, dtype = (*shape[:-1], buffer.row_bytes), np.dtype(np.uint8)
        layout = transforms(buffer.swizzle, 1)
    return plgpu.RefUnion(tiled, plgpu.SMEM(shape, dtype, transforms=layout[buffer.is_ragged :]))
