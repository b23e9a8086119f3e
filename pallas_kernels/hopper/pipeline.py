"""The frame of every Hopper kernel: persistent thread blocks, each with a loader and multipliers.

One warpgroup only issues TMA copies into a ring of stages, and the others only compute. The ring
runs on from one tile to the next, so the next tile's operands arrive during an epilogue.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Target
from jmoe.pallas_kernels.hopper.tiles import Buffer, num_blocks

# With two compute warpgroups, these share out the 3 x 168 registers that the block starts with. If
# the assembler gave it fewer, the increase would wait for ever, so the compile tests check that.
_LOADER_REGISTERS, _COMPUTE_REGISTERS = 24, 240
_BAND = 8  # Row tiles that run side by side, so that they find each other's weights in L2.

Copies = list[tuple[Any, Any]]  # Each from global memory to shared memory, in the order of `parts`.


@dataclasses.dataclass(frozen=True)
class Ring:
    """The stages. Step s of a thread block, counted over all of its tiles, uses stage `s % size`.

    Attributes:
      buffers: Each `[size, ...]`.
      parts: For each part of a stage, the number of its copies.
      filled: For each part, barriers that complete when its copies into a stage have landed.
      freed: Barriers that complete when every compute thread has released a stage.
    """

    size: int
    parts: tuple[int, ...]
    buffers: list[Any]
    filled: list[Any]
    freed: Any

    def fill(self, step: jax.Array, copies: Callable[..., Copies]) -> None:
        """For the loader: starts the copies into a step's buffers, once they are free."""
        stage = lax.rem(step, self.size)
        pl.when(step >= self.size)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
        barriers = [
            b for b, count in zip(self.filled, self.parts, strict=True) for _ in range(count)
        ]
        pairs = copies(*(buffer.at[stage] for buffer in self.buffers))
        for (source, destination), barrier in zip(pairs, barriers, strict=True):
            plgpu.copy_gmem_to_smem(source, destination, barrier.at[stage])

    def drain(self, num_steps: jax.Array) -> None:
        """For the loader: awaits the last releases. A barrier must end with none outstanding."""

        @pl.loop(0, jnp.minimum(num_steps, self.size))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(self.freed.at[stage])

    def wait(self, step: jax.Array, part: int = 0) -> list[Any]:
        """A step's buffers, once one part of them is filled. Every part must be awaited."""
        stage = lax.rem(step, self.size)
        plgpu.barrier_wait(self.filled[part].at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def release(self, step: jax.Array) -> None:
        """Lets TMA overwrite a step's buffers.

        Every wgmma that reads them must have finished, and `commit_smem` must follow other reads.
        """
        plgpu.barrier_arrive(self.freed.at[lax.rem(step, self.size)])


class Program(Protocol):
    """A kernel's work, inside the kernel. `load` and `compute` must take equally many steps."""

    def num_tiles(self) -> tuple[Any, int]:
        """The row tiles and column tiles of the output."""

    def load(self, ring: Ring, step: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        """Fills one tile's steps from `step` on, and returns the next step."""

    def compute(self, ring: Ring, step: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        """Multiplies and stores this warpgroup's rows of the tile, and returns the next step."""


def warpgroup() -> jax.Array:
    """The index of the calling warpgroup. The loader is the last."""
    return lax.axis_index("warpgroup")


def launch(
    name: str,
    program: Callable[[Any, Any, Any], Program],
    inputs: Any,
    out_types: Any,
    scratch: Any,
    *,
    stage: list[Buffer],
    stages: int,
    parts: tuple[int, ...],
    warpgroups: int,
    target: Target,
) -> Any:
    """Runs `program(inputs, outputs, scratch)`, whose arguments are pytrees of references.

    Args:
      name: The kernel's name in a profile.
      program, inputs, out_types: The work, its arrays and the types of its results.
      scratch: A pytree of `Buffer`s and barriers.
      stage, stages: The buffers of one stage of the ring, and the number of stages.
      parts: As in `Ring`.
      warpgroups: The compute warpgroups, one or two.
      target: The device.
    """
    assert stages >= 2, "a step is released only once the next one has arrived"
    ring_types = (
        [buffer.repeated(stages) for buffer in stage],
        [plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in parts],
        plgpu.Barrier(num_arrivals=warpgroups, num_barriers=stages),
    )
    tree = jax.tree.structure((inputs, out_types, (scratch, ring_types)))

    def body(*references: Any) -> None:
        sources, results, (own, ring) = jax.tree.unflatten(tree, references)
        work = program(sources, results, own)
        _specialize(work, Ring(stages, parts, *ring), warpgroups, num_blocks(target))

    body.__name__ = name
    results = plgpu.kernel(
        body,
        out_type=tuple(jax.tree.leaves(out_types)),
        scratch_types=[_allocation(x) for x in jax.tree.leaves((scratch, ring_types))],
        grid=(num_blocks(target),),
        grid_names=("block",),
        num_threads=warpgroups + 1,
        thread_name="warpgroup",
        # The barriers that Pallas puts around accesses to shared memory are needed: keep them on.
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=target.interpret,
    )(*jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(out_types), results)


def _allocation(buffer: Any) -> Any:
    if not isinstance(buffer, Buffer):
        return buffer
    tiling = plgpu.TilingTransform((8, buffer.swizzle // buffer.dtype.itemsize))
    transforms = tiling, plgpu.SwizzleTransform(buffer.swizzle)
    return plgpu.SMEM(buffer.shape, buffer.dtype, transforms=transforms)


def _specialize(program: Program, ring: Ring, warpgroups: int, blocks: int) -> None:
    @pl.when(warpgroup() == warpgroups)
    def _() -> None:
        if warpgroups > 1:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        ring.drain(_for_each_tile(program.load, ring, *program.num_tiles(), blocks))

    @pl.when(warpgroup() < warpgroups)
    def _() -> None:
        if warpgroups > 1:
            plgpu.set_max_registers(_COMPUTE_REGISTERS, action="increase")
        _for_each_tile(program.compute, ring, *program.num_tiles(), blocks)
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the copies that read it.


def _for_each_tile(
    visit: Callable[..., jax.Array], ring: Ring, rows: Any, columns: int, blocks: int
) -> jax.Array:
    """Deals the tiles out to the thread blocks in turn, column by column within a band of rows."""
    block = lax.axis_index("block")

    def body(turn: jax.Array, step: jax.Array) -> jax.Array:
        index = block + turn * blocks
        first_row = lax.div(index, _BAND * columns) * _BAND
        height = jnp.minimum(rows - first_row, _BAND)
        within = index - first_row * columns
        return visit(ring, step, first_row + lax.rem(within, height), lax.div(within, height))

    turns = lax.div(rows * columns - block + blocks - 1, blocks)
    return lax.fori_loop(0, turns, body, jnp.int32(0))
