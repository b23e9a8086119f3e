"""The frame of both Hopper kernels: persistent thread blocks, each with a producer and consumers.

There is one thread block for each SM, and it works through many output tiles. A tile takes several
steps, each of which multiplies one slice along K. The producer warpgroup copies a step's operands
into a stage, which is one set of buffers in shared memory, and the consumer warpgroups multiply
them. The stages form a ring, so that the producer can run ahead. Steps are counted across all the
tiles of a thread block, so the next tile's operands arrive during the current tile's epilogue.

Step s uses stage `s % num_stages`. Two kinds of barrier hand each stage back and forth:

    producer: `Ring.fill`                     each consumer: `Ring.wait`, `Ring.release`

    wait on `empty[stage]` <----------------------------+
      (except on the first lap)                         |
    start the TMA copies, which                         |
      arrive on `full[stage]` ----> wait on `full[stage]`
                                    run the wgmmas, and wait until they have read the stage
                                    arrive on `empty[stage]`

A barrier completes when all its arrivals are in, and then starts over for the next lap. A waiter
tells the laps apart only by their parity, so it must wait for every completion exactly once. That
is why the producer and the consumers must take exactly the same steps.

Ordinary loads and stores reach shared memory through the generic proxy, while TMA and wgmma use the
async proxy. The barriers do not order one proxy against the other. A consumer therefore needs the
fence `plgpu.commit_smem` after its own reads or writes of a buffer, before TMA or a wgmma uses it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Ref, Target
from jmoe.pallas_kernels.hopper.tiles import Buffer, num_thread_blocks

# The threads of three warpgroups start with 168 registers each, and 24 + 2 * 240 = 3 * 168. If the
# assembler gave them fewer, the consumers would wait for ever for their increase, so the compile
# tests check the 168. With one consumer there are enough registers without moving any.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
_RASTER_M = 8  # The row tiles that run at the same time, and so find each other's weights in L2.
_THREAD_BLOCK_AXIS, _WARPGROUP_AXIS = "block", "warpgroup"

PyTree = Any
Span = slice | pl.Slice  # A range of rows or columns, as `pl.ds` returns it.
Copies = list[tuple[Ref, Ref]]  # Each a source in global memory and a destination in shared memory.


@dataclasses.dataclass(frozen=True)
class Ring:
    """The stages of one thread block, with their barriers.

    A stage may be split into parts, each with its own `full` barrier, so that a consumer can start
    on the first part while the others are still on their way. It is always released as a whole.

    Attributes:
      num_stages: The length of the ring.
      copies_per_part: For each part of a stage, the number of TMA copies that fill it.
      lhs: The buffers of the lhs, `[num_stages, ...]`.
      rhs: The buffers of the rhs, `[num_stages, ...]`.
      full: For each part, barriers `[num_stages]` that complete when its copies have landed.
      empty: Barriers `[num_stages]` that complete when every consumer has released the stage.
    """

    num_stages: int
    copies_per_part: tuple[int, ...]
    lhs: Ref
    rhs: Ref
    full: list[Ref]
    empty: Ref

    def fill(self, step: Array, copies: Callable[[Ref, Ref], Copies]) -> None:
        """In the producer, waits until a step's stage is free, and starts the copies into it.

        Args:
          step: The thread block's step.
          copies: Maps the stage's lhs and rhs buffers to the copies, in the order of the parts.
        """
        stage = lax.rem(step, self.num_stages)
        pl.when(step >= self.num_stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))
        parts = zip(self.full, self.copies_per_part, strict=True)
        barriers = [barrier for barrier, count in parts for _ in range(count)]
        pairs = copies(self.lhs.at[stage], self.rhs.at[stage])
        for (source, destination), barrier in zip(pairs, barriers, strict=True):
            plgpu.copy_gmem_to_smem(source, destination, barrier.at[stage])

    def drain(self, num_steps: Array) -> None:
        """In the producer, waits for the last release of each stage that was used.

        No `fill` follows those releases, and a kernel must not end with a completion unawaited.
        """

        @pl.loop(0, jnp.minimum(num_steps, self.num_stages))
        def _(stage: Array) -> None:
            plgpu.barrier_wait(self.empty.at[stage])

    def wait(self, step: Array, part: int = 0) -> tuple[Ref, Ref]:
        """In a consumer, waits until one part of a step's stage is full, and returns lhs and rhs.

        Each consumer must wait once for every part of every step.
        """
        stage = lax.rem(step, self.num_stages)
        plgpu.barrier_wait(self.full[part].at[stage])
        return self.lhs.at[stage], self.rhs.at[stage]

    def release(self, step: Array) -> None:
        """In a consumer, lets the producer overwrite a step's stage.

        Every wgmma of this consumer that reads the stage must have finished. If the consumer also
        read the stage with ordinary loads, `plgpu.commit_smem` must have followed those.
        """
        plgpu.barrier_arrive(self.empty.at[lax.rem(step, self.num_stages)])


class Program(Protocol):
    """A kernel's work on one output tile. `produce` and `consume` must take equally many steps."""

    def num_tiles(self) -> tuple[Array | int, int]:
        """Returns the number of the output's tiles along its rows and along its columns."""

    def produce(self, ring: Ring, step: Array, m_index: Array, n_index: Array) -> Array:
        """Fills the stages of tile `(m_index, n_index)` from `step` on, and returns the next."""

    def consume(self, ring: Ring, step: Array, m_index: Array, n_index: Array) -> Array:
        """Multiplies and stores this consumer's rows of the tile, and returns the next step."""


def warpgroup() -> Array:
    """Returns the index of the calling warpgroup. The consumers come first, then the producer."""
    return lax.axis_index(_WARPGROUP_AXIS)


def launch(
    name: str,
    make_program: Callable[[PyTree, PyTree, PyTree], Program],
    inputs: PyTree,
    out_types: PyTree,
    scratch: PyTree,
    *,
    stage: list[Buffer],
    num_stages: int,
    copies_per_part: tuple[int, ...],
    num_consumers: int,
    target: Target,
) -> PyTree:
    """Runs a kernel, and returns its outputs in the structure of `out_types`.

    Args:
      name: The kernel's name in a profile.
      make_program: Called inside the kernel with the inputs, the outputs and the scratch, each in
        the structure that is passed here and with a `Ref` for every leaf.
      inputs: A pytree of arrays, which stay in global memory.
      out_types: A pytree of `jax.ShapeDtypeStruct`s.
      scratch: A pytree of `Buffer`s and `plgpu.Barrier`s, which each thread block allocates.
      stage: The lhs buffer and the rhs buffer of one stage.
      num_stages: The length of the ring.
      copies_per_part: For each part of a stage, the number of TMA copies that fill it.
      num_consumers: The number of consumer warpgroups, one or two.
      target: The device.
    """
    assert num_stages >= 2, "a step is released only once the next one has arrived"
    ring_types = (
        *(buffer.repeated(num_stages) for buffer in stage),
        [plgpu.Barrier(num_arrivals=count, num_barriers=num_stages) for count in copies_per_part],
        plgpu.Barrier(num_arrivals=num_consumers, num_barriers=num_stages),
    )
    tree = jax.tree.structure((inputs, out_types, scratch, ring_types))
    grid_size = num_thread_blocks(target)

    def body(*refs: Ref) -> None:
        input_refs, output_refs, scratch_refs, ring_refs = jax.tree.unflatten(tree, refs)
        program = make_program(input_refs, output_refs, scratch_refs)
        ring = Ring(num_stages, copies_per_part, *ring_refs)
        _run_warpgroups(program, ring, num_consumers, grid_size)

    body.__name__ = name
    results = plgpu.kernel(
        body,
        out_type=tuple(jax.tree.leaves(out_types)),
        scratch_types=[_allocation(x) for x in jax.tree.leaves((scratch, ring_types))],
        grid=(grid_size,),
        grid_names=(_THREAD_BLOCK_AXIS,),
        num_threads=num_consumers + 1,  # Pallas calls a warpgroup a thread.
        thread_name=_WARPGROUP_AXIS,
        # Pallas synchronises a warpgroup's four warps around each access to shared memory. These
        # kernels rely on that, so do not set `unsafe_no_auto_barriers`.
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=target.interpret,
    )(*jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(out_types), results)


def _allocation(scratch: Buffer | plgpu.Barrier) -> pl.MemoryRef | plgpu.Barrier:
    """Gives a buffer the tiled and swizzled layout that wgmma reads, and passes a barrier on."""
    if not isinstance(scratch, Buffer):
        return scratch
    tiling = plgpu.TilingTransform((8, scratch.swizzle // scratch.dtype.itemsize))
    transforms = tiling, plgpu.SwizzleTransform(scratch.swizzle)
    return plgpu.SMEM(scratch.shape, scratch.dtype, transforms=transforms)


def _run_warpgroups(program: Program, ring: Ring, num_consumers: int, grid_size: int) -> None:
    """Sends each warpgroup through the thread block's tiles, as the producer or as a consumer."""

    @pl.when(warpgroup() == num_consumers)
    def _producer() -> None:
        if num_consumers > 1:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        ring.drain(_for_each_tile(program.produce, ring, *program.num_tiles(), grid_size))

    @pl.when(warpgroup() < num_consumers)
    def _consumer() -> None:
        if num_consumers > 1:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        _for_each_tile(program.consume, ring, *program.num_tiles(), grid_size)
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the stores that read it.


def _for_each_tile(
    visit: Callable[[Ring, Array, Array, Array], Array],
    ring: Ring,
    m_tiles: Array | int,
    n_tiles: int,
    grid_size: int,
) -> Array:
    """Calls `visit` on each tile of this thread block, and returns the number of steps taken.

    The tiles are numbered in strips of `_RASTER_M` row tiles, and column by column within a strip.
    Thread block b takes the tiles b, b + grid_size, and so on.
    """
    thread_block = lax.axis_index(_THREAD_BLOCK_AXIS)

    def body(wave: Array, step: Array) -> Array:
        tile = thread_block + wave * grid_size
        strip_start = lax.div(tile, _RASTER_M * n_tiles) * _RASTER_M
        strip_m = jnp.minimum(m_tiles - strip_start, _RASTER_M)  # The last strip may be shorter.
        within = tile - strip_start * n_tiles
        return visit(ring, step, strip_start + lax.rem(within, strip_m), lax.div(within, strip_m))

    num_waves = lax.div(m_tiles * n_tiles - thread_block + grid_size - 1, grid_size)
    return lax.fori_loop(0, num_waves, body, jnp.int32(0))
