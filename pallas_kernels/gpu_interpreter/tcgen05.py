"""Block scales and pairs of thread blocks for the interpreter's tcgen05 instructions.

jax's interpreter runs `tcgen05.mma` and `tcgen05.cp` for one thread block and without scales. These
models take over the other cases. They use its barriers, its clocks and its detection of races, so
every read and write here is checked. The sections that are named are those of the PTX ISA manual.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

# jax's private modules have no stable types.
_callbacks: Any = gpu_callbacks
_Interpreter: Any = jaxpr_interpret.JaxprInterpreter


@functools.cache
def install() -> None:
    """Extends the interpreter for the rest of the process. What it ran before runs as before."""
    _Interpreter.interpret = _with_copies_of_scales(_Interpreter.interpret)
    _callbacks.TcGen05Copy.__call__ = _copy_or(_callbacks.TcGen05Copy.__call__)
    _callbacks.TcGen05Mma.__call__ = _multiply_or(_callbacks.TcGen05Mma.__call__)
    _callbacks.tcgen05_commit_arrive = _commit_to_pair(_callbacks.tcgen05_commit_arrive)


def in_block(key: Any, block: int) -> Any:
    """Returns the key of the same buffer or barrier in one thread block of the cluster."""
    return dataclasses.replace(key, block_id=block)


class _Accesses:
    """The reads and writes of one asynchronous operation, all at one time of its own clock.

    That time is after what the issuing thread has done, and after the operations that this one is
    pipelined with. See "Memory Consistency Model for 5th generation of TensorCore operations".
    """

    def __init__(self, task: Any, pipelined: Any, clock_index: int) -> None:
        self.task, self.memory = task, _callbacks._get_shared_memory()
        self.clock = self.memory.get_clock(task.thread)  # `None` unless races are being detected.
        if self.clock is not None:
            if pipelined is not None:
                self.clock.update(pipelined)
            self.clock.inc(clock_index)

    @property
    def blocks(self) -> tuple[int, ...]:
        """The thread blocks that the operation works in. See "CTA Pair"."""
        return (0, 1) if self.task.collective_axis else (self.task.thread.block_id,)

    def read(self, key: Any, access: Any, *, is_shared: bool) -> np.ndarray:
        """Reads tensor memory or, through the async proxy, shared memory."""
        if self.clock is not None:
            clock = self.clock.async_smem_clock if is_shared else self.clock.generic_clock
            races = _callbacks.get_races()
            races.check_read(self.task.thread, clock, key, access, self.task.source_info)
        return self.memory.get_buffer_content(key, access, None)[0]

    def write(self, key: Any, access: Any, values: np.ndarray) -> None:
        """Writes tensor memory."""
        if self.clock is not None:
            clock, races = self.clock.generic_clock, _callbacks.get_races()
            races.check_write(self.task.thread, clock, key, access, self.task.source_info)
        self.memory.store_buffer_content(
            key, access, values, self.task.thread, increment_clock=False
        )

    def end(self) -> Any:
        """Returns the time at which the operation has finished."""
        return None if self.clock is None else self.clock.copy()


def _with_copies_of_scales(interpret: Callable[..., Any]) -> Callable[..., Any]:
    """Sends a copy of scales the way of any `tcgen05.cp`, whose operands it shares."""

    def rename(equation: Any) -> Any:
        if equation.primitive is primitives.async_copy_scales_to_tmem_p:
            return equation.replace(primitive=primitives.async_copy_smem_to_tmem_p)
        return equation

    def run(self: Any, jaxpr: Any, *arguments: Any) -> Any:
        return interpret(self, jaxpr.replace(eqns=list(map(rename, jaxpr.eqns))), *arguments)

    return run


def _copy_or(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Models `tcgen05.cp` of the shape `.32x128b.warpx4`, from tiles `[lines, depth, 32, 16]`.

    Row l of a tile goes to lane l of each warp, and its word w to column w. By "Scale Factor A ID"
    and "Scale Factor B ID" under "Block Scaling", that word has four scales of line `32 * w + l`.
    With `.cta_group::2`, each block's tensor memory is filled from its own shared memory.
    """

    def copy(task: Any, pipelined: Any, clock_index: int) -> Any:
        if len(task.smem_access.shape) != 4:
            return plain(task, pipelined, clock_index)
        accesses = _Accesses(task, pipelined, clock_index)
        for block in accesses.blocks:
            tiles = accesses.read(in_block(task.smem_key, block), task.smem_access, is_shared=True)
            scales = np.empty(task.tmem_access.shape, tiles.dtype)
            for line, depth, word in np.ndindex(*tiles.shape[:2], 4):
                lanes = slice(128 * line + 32 * word, 128 * line + 32 * (word + 1))
                scales[lanes, 4 * depth : 4 * (depth + 1)] = tiles[line, depth, :, 4 * word :][
                    :, :4
                ]
            accesses.write(in_block(task.tmem_key, block), task.tmem_access, scales)
        return accesses.end()

    return copy


def _multiply_or(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Models `tcgen05.mma` with `.block_scale`, `.cta_group::2` or both.

    By "Block Scaling", it computes `(A * scale_A) * (B * scale_B) + D`. By "Data Path Layout
    Organization", in a pair each block has its own rows of A and D, and half the columns of B.
    """

    def multiply(task: Any, pipelined: Any, clock_index: int) -> Any:
        if task.a_scale_key is None and task.collective_axis is None:
            return plain(task, pipelined, clock_index)
        accesses = _Accesses(task, pipelined, clock_index)

        def read(key: Any, block: int, access: Any, is_shared: bool = True) -> np.ndarray:
            values = accesses.read(in_block(key, block), access, is_shared=is_shared)
            return values.astype(np.float32)

        def scaled(lines: np.ndarray, key: Any, block: int, transforms: Any) -> np.ndarray:
            if key is None:
                return lines
            scales = read(key, block, accesses.memory.access(key, transforms), False)
            return lines * scales[: len(lines)].repeat(lines.shape[1] // scales.shape[1], axis=1)

        columns = np.vstack([read(task.b_key, i, task.b_access).T for i in accesses.blocks])
        for i in accesses.blocks:
            with np.errstate(invalid="ignore", over="ignore"):  # Unused rows may hold anything.
                a = read(task.a_key, i, task.a_access)
                a = scaled(a, task.a_scale_key, i, task.a_scale_transforms)
                total = a @ scaled(columns, task.b_scale_key, i, task.b_scale_transforms).T
                place = in_block(task.acc_key, i), task.acc_access
                if task.accumulate:  # Whatever races with this read also races with the write.
                    total += accesses.memory.get_buffer_content(*place, None)[0]
            accesses.write(*place, total)
        for i in accesses.blocks if task.barrier_key else ():  # Pallas adds a `tcgen05.commit`.
            barrier = accesses.memory.get_barrier(in_block(task.barrier_key, i))
            barrier.arrive(task.thread, accesses.end())
        return accesses.end()

    return multiply


def _commit_to_pair(commit: Callable[..., Any]) -> Callable[..., Any]:
    """Models `tcgen05.commit` with `.multicast::cluster`, which arrives in both blocks."""

    def run(*, barrier_key_as_array: Any, collective_axis: Any = None, **keywords: Any) -> Any:
        keys = [_callbacks.HostAllocationKey.from_array(barrier_key_as_array)]
        if collective_axis is not None:
            keys = [in_block(keys[0], block) for block in (0, 1)]
        return [commit(barrier_key_as_array=key.as_np_array, **keywords) for key in keys][-1]

    return run
