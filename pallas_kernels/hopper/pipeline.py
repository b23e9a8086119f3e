"""The frame of the Hopper GEMM kernels: persistent thread blocks with a producer and consumers.

There is one thread block for each SM, and it works through many tiles of the output. Its producer
warpgroup loads their operands into the ring of `ring.py`, and its consumer warpgroups multiply.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Target
from jmoe.pallas_kernels.gpu import schedule
from jmoe.pallas_kernels.gpu.launch import PAIR_AXIS, PyTree, launch, warpgroup
from jmoe.pallas_kernels.hopper.ring import Ring, RingType

# The registers of a producer's thread and of a consumer's. The threads of three warpgroups start
# with 168 each, and 24 + 2 * 240 = 3 * 168. If the assembler gave them fewer, the consumers would
# wait for ever for their increase, so the compile tests check the 168. With one consumer there are
# enough registers without moving any.
_REGISTERS, _REGISTERS_TO_GATHER = (24, 240), (40, 232)


class Program(Protocol):
    """A kernel's work on one tile of the output."""

    def num_tiles(self) -> tuple[Array | int, int]:
        """Returns the number of the output's tiles along its rows and along its columns."""

    def num_steps(self, m_index: Array) -> Array | int:
        """Returns the steps that `produce` and `consume` take for a tile. There may be none."""

    def produce(self, ring: Ring, step: Array, m_index: Array, n_index: Array) -> None:
        """Fills the stages of tile `(m_index, n_index)` from `step` on."""

    def consume(self, ring: Ring, step: Array, m_index: Array, n_index: Array) -> None:
        """Multiplies and stores this consumer's rows of the tile."""


def run_pipeline(
    name: str,
    make_program: Callable[[PyTree, PyTree, PyTree], Program],
    inputs: PyTree,
    out_types: PyTree,
    scratch: PyTree,
    ring_type: RingType,
    target: Target,
) -> PyTree:
    """Runs a `Program`, which `make_program` makes of what `launch` passes to a kernel's body."""
    num_blocks = schedule.num_blocks(target)
    in_pairs = ring_type.choices.multicast
    grid_size = num_blocks // 2 if in_pairs else num_blocks

    def body(inputs: PyTree, outputs: PyTree, allocated: PyTree) -> None:
        scratch, buffers = allocated
        ring = Ring(ring_type, bool(target.interpret), *buffers)
        _run_warpgroups(make_program(inputs, outputs, scratch), ring, grid_size)

    return launch(
        name,
        body,
        inputs,
        out_types,
        (scratch, ring_type.scratch()),
        target=target,
        grid_size=grid_size,
        num_warpgroups=ring_type.num_consumers + 1,
        in_pairs=in_pairs,
        approx_math=True,
    )


def _run_warpgroups(program: Program, ring: Ring, grid_size: int) -> None:
    """Sends each warpgroup through the thread block's tiles. The last one is the producer."""
    num_consumers, choices = ring.type.num_consumers, ring.type.choices
    to_produce, to_consume = _REGISTERS_TO_GATHER if choices.gather else _REGISTERS

    def consume_in_turn(ring: Ring, *tile: Array) -> None:
        pl.when(warpgroup() == ring.turn)(lambda: program.consume(ring, *tile))

    @pl.when(warpgroup() == num_consumers)
    def _producer() -> None:
        if num_consumers > 1:
            plgpu.set_max_registers(to_produce, action="decrease")
        ring.drain(_for_each_tile(program, program.produce, ring, grid_size))

    @pl.when(warpgroup() < num_consumers)
    def _consumer() -> None:
        if num_consumers > 1:
            plgpu.set_max_registers(to_consume, action="increase")
        consume = consume_in_turn if choices.ping_pong else program.consume
        _for_each_tile(program, consume, ring, grid_size)
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the stores that read it.


def _for_each_tile(
    program: Program, visit: Callable[[Ring, Array, Array, Array], None], ring: Ring, grid_size: int
) -> Array:
    """Calls `visit` on each tile of this thread block, and returns the number of steps taken.

    A pair of thread blocks takes two neighbouring tiles of one row at a time, so both have the same
    expert and the same steps.
    """
    choices, (m_tiles, n_tiles) = ring.type.choices, program.num_tiles()
    n_tiles //= 2 if choices.multicast else 1

    def body(wave: Array, m_index: Array, n_index: Array, step: Array) -> Array:
        if choices.multicast:
            n_index = 2 * n_index + lax.axis_index(PAIR_AXIS)
        in_turn = dataclasses.replace(ring, turn=wave & 1) if choices.ping_pong else ring
        visit(in_turn, step, m_index, n_index)
        return step + program.num_steps(m_index)

    return schedule.for_each_tile(
        body, jnp.int32(0), (m_tiles, n_tiles), grid_size=grid_size, raster_m=choices.raster_m
    )
