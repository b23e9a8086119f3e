"""The frame of the Blackwell GEMM kernels: persistent thread blocks of three warpgroups.

There is one thread block for each SM, and it works through many tiles of the output. Each of its
warpgroups visits the same tiles in the same order, and they meet only in the ring of `ring.py`.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Target
from jmoe.pallas_kernels.blackwell.ring import Position, Ring
from jmoe.pallas_kernels.blackwell.ring_type import RingType
from jmoe.pallas_kernels.gpu import schedule
from jmoe.pallas_kernels.gpu.launch import PAIR_AXIS, PyTree, launch, warpgroup

_CONSUMER, _LOADER, _MULTIPLIER = range(3)  # The staging buffers are those of warpgroup 0.
# Each thread starts with 168 registers, and these add up to three times that. If the assembler gave
# them fewer, the consumer would wait for ever for its increase, so the compile tests check the 168.
_REGISTERS = {_CONSUMER: 248, _LOADER: 104, _MULTIPLIER: 152}

Carry = TypeVar("Carry")


class Program(Protocol):
    """A kernel's work on tile `(m_index, n_index)` of the output, which a pair takes together."""

    def num_tiles(self) -> tuple[Array | int, int]:
        """Returns the number of the output's tiles along its rows and along its columns."""

    def load(self, m_index: Array, n_index: Array, step: Array) -> Array:
        """Fills the tile's stages from `step` on, and returns the next step."""

    def multiply(self, m_index: Array, n_index: Array, at: Position) -> Position:
        """Issues the tile's sums, and returns the position after them."""

    def consume(self, m_index: Array, n_index: Array, index: Array) -> Array:
        """Takes the tile's sums from `index` on, stores its results, and returns the next index."""


def rank(ring_type: RingType) -> Array | int:
    """Returns which thread block of its pair the caller is in, or 0 if it has no pair."""
    return lax.axis_index(PAIR_AXIS) if ring_type.in_pairs else 0


def run_pipeline(
    name: str,
    make_program: Callable[[Ring, PyTree, PyTree, PyTree], Program],
    inputs: PyTree,
    out_types: PyTree,
    staging: PyTree,
    ring_type: RingType,
    target: Target,
) -> PyTree:
    """Runs the `Program` that is made of the ring, the inputs, the outputs and `staging`."""
    grid_size = schedule.num_blocks(target) // (2 if ring_type.in_pairs else 1)

    def body(inputs: PyTree, outputs: PyTree, allocated: PyTree) -> None:
        ring = Ring(ring_type, bool(target.interpret), **allocated[1])
        _run_warpgroups(make_program(ring, inputs, outputs, allocated[0]), ring, grid_size)

    return launch(
        name,
        body,
        inputs,
        out_types,
        (staging, ring_type.scratch()),
        target=target,
        grid_size=grid_size,
        num_warpgroups=len(_REGISTERS),
        in_pairs=ring_type.in_pairs,
        approx_math=True,
    )


def _run_warpgroups(program: Program, ring: Ring, grid_size: int) -> None:
    zero = jnp.int32(0)

    def for_each_tile(visit: Callable[[Array, Array, Carry], Carry], carry: Carry) -> Carry:
        return schedule.for_each_tile(
            lambda _, *arguments: visit(*arguments),
            carry,
            program.num_tiles(),
            grid_size=grid_size,
            raster_m=ring.type.choices.raster_m,
        )

    @pl.when(warpgroup() == _LOADER)
    def _loader() -> None:
        plgpu.set_max_registers(_REGISTERS[_LOADER], action="decrease")
        ring.drain_stages(for_each_tile(program.load, zero))

    @pl.when(warpgroup() == _MULTIPLIER)
    def _multiplier() -> None:
        plgpu.set_max_registers(_REGISTERS[_MULTIPLIER], action="decrease")

        @pl.when(rank(ring.type) == 0)
        def _() -> None:
            ring.drain_slots(for_each_tile(program.multiply, Position(zero, zero)))

    @pl.when(warpgroup() == _CONSUMER)
    def _consumer() -> None:
        plgpu.set_max_registers(_REGISTERS[_CONSUMER], action="increase")
        for_each_tile(program.consume, zero)
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the stores that read it.
