"""TMA's gather, and the copies and barriers that only the first block of a pair tracks.

The models use the interpreter's barriers, its clocks and its detection of races. The sections that
are named are those of the PTX ISA manual.
"""

import copy
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax.experimental import pallas as pl
from jax.extend import core

from jmoe.pallas_kernels.gpu_interpreter.tcgen05 import in_block

# jax's private modules have no stable types.
_callbacks: Any = gpu_callbacks
_Interpreter: Any = jaxpr_interpret.JaxprInterpreter

_halves_lock = threading.Lock()


@functools.cache
def install() -> None:
    """Extends the interpreter for the rest of the process. What it ran before runs as before."""
    _divert("_interpret_copy_gmem_to_smem_p", "copy_gmem_to_smem", _model_of_copy)
    _divert("_interpret_barrier_arrive_p", "_barrier_arrive", _model_of_arrival)
    _Interpreter._interpret_run_scoped_p = _allow_tracked(_Interpreter._interpret_run_scoped_p)


def _is_tracked(variable: Any) -> bool:
    return getattr(getattr(variable.aval, "dtype", None), "leader_tracked", False)


def _allow_tracked(allocate_and_run: Callable[..., Any]) -> Callable[..., Any]:
    """Allocates a barrier that only the first block tracks like any other of a cluster."""

    def untracked(variable: Any) -> Any:
        if not _is_tracked(variable):
            return variable
        aval, dtype = variable.aval, dataclasses.replace(variable.aval.dtype, leader_tracked=False)
        return core.Var(aval.update(inner_aval=aval.inner_aval.update(dtype=dtype)))

    def run(self: Any, equation: Any, *arguments: Any) -> Any:
        body = equation.params["jaxpr"]
        if not any(map(_is_tracked, body.invars)):
            return allocate_and_run(self, equation, *arguments)
        allocated = body.replace(invars=list(map(untracked, body.invars)), eqns=[], outvars=[])
        # The copy allocates for the new variables, and then runs the body with its own.
        allocator = copy.copy(self)
        vars(allocator)["interpret"] = lambda _, *inputs: self.interpret(body, *inputs)
        renamed = equation.replace(params=equation.params | {"jaxpr": allocated})
        return allocate_and_run(allocator, renamed, *arguments)

    return run


def _divert(method: str, callback: str, model_of: Callable[[Any], Any]) -> None:
    """Makes the method that traces an equation call the equation's model, if it has one."""
    trace = getattr(_Interpreter, method)

    def run(self: Any, equation: Any, *arguments: Any) -> Any:
        model = model_of(equation)
        if model is None:
            return trace(self, equation, *arguments)
        with mock.patch.object(_callbacks, callback, _callbacks.fail_on_exception(model)):
            return trace(self, equation, *arguments)

    setattr(_Interpreter, method, run)


def _model_of_copy(equation: Any) -> Callable[..., Any] | None:
    if (partition := equation.params["leader_tracked"]) is not None:
        return functools.partial(_copy, functools.partial(_copy_half, partition.axis))
    # Every operand after the source, the destination and the barrier is an index.
    has_rows = any(operand.aval.shape for operand in equation.invars[3:])
    return functools.partial(_copy, _gather) if has_rows else None


def _model_of_arrival(equation: Any) -> Callable[..., Any] | None:
    return _arrive_in_first_block if _is_tracked(equation.invars[0]) else None


def _copy(
    model: Callable[[Any, Any], None],
    *,
    token: Any,
    mesh_location: Any,
    thread: Any,
    src_transforms: Any,
    dst_transforms: Any,
    source_info: Any,
    **keys: Any,
) -> Any:
    """Calls `model` with the source's indexer, and a maker of the interpreter's own copies."""
    memory = _callbacks._get_shared_memory()
    source, destination, barrier = (
        _callbacks.HostAllocationKey.from_array(keys[f"{name}_allocation_key_as_array"])
        for name in ("src", "dst", "barrier")
    )
    _wait_until_allocated(in_block(barrier, 0))
    (indexer,) = src_transforms
    written = jax.tree.map(int, _callbacks._remove_noop_transforms(dst_transforms))

    def task_for(*indices: Any) -> Any:
        read = jax.tree.map(int, (type(indexer)(indices, indexer.shape, ()),))
        return _callbacks.AsyncCopyGmemToSmemTask(
            mesh_location,
            thread,
            source,
            memory.access(source, read),
            destination,
            memory.access(destination, written),
            in_block(barrier, 0),
            source_info,
            memory.incr_clock(thread) if memory.detect_races else None,
        )

    model(indexer, task_for)
    return token


def _wait_until_allocated(key: Any) -> None:
    """Models the `barrier.cluster` at which a kernel's blocks meet once their barriers are set up.

    Mosaic GPU emits it, but the interpreter lets the second block start before the first.
    """
    memory = _callbacks._get_shared_memory()
    while key not in memory.mem:
        memory.check_failed()
        time.sleep(0.001)


def _gather(indexer: Any, task_for: Callable[..., Any]) -> None:
    """Models `cp.async.bulk.tensor` in the mode `.tile::gather4`, for all the rows of a copy.

    By "`.tile::scatter4` and `.tile::gather4` modes" and "Out of Boundary Access", row i comes from
    the i-th index, and what lies outside the source reads as zero. Races are looked for as if every
    row of the source were read.
    """
    (rows, columns), num_rows = indexer.indices, indexer.shape[0]
    rows, memory = np.asarray(rows), _callbacks._get_shared_memory()
    task, clock_index = task_for(pl.Slice(0, num_rows), columns), memory.get_next_tma_thread_id()
    task.pre_read(clock_index, memory)
    source, (_, dtype), _ = memory.get_buffer_content(
        task.src_allocation_key, task.src_access, None
    )
    gathered, exists = np.zeros((len(rows), columns.size), dtype), (rows >= 0) & (rows < num_rows)
    if source is not None:
        gathered[exists, : source.shape[1]] = source[rows[exists]]
    task.post_read(clock_index, memory)
    memory.store_buffer_content(task.dst_allocation_key, task.dst_access, gathered, task.thread)
    task.post_write(clock_index, memory)


def _copy_half(axis: int, indexer: Any, task_for: Callable[..., Any]) -> None:
    """Models `cp.async.bulk.tensor` with `.cta_group::2`, of which each block copies one half.

    Both halves count their bytes on the first block's barrier, which expects those of both. By
    "Phase Completion of the mbarrier object", they therefore act as one arrival.
    """
    indices = list(indexer.indices)
    position = [i for i, index in enumerate(indices) if isinstance(index, pl.Slice)][axis]
    block, whole = task_for(*indices).thread.block_id, indices[position]
    indices[position] = pl.Slice(whole.start + block * (whole.size // 2), whole.size // 2)
    task = task_for(*indices)

    def arrive_with_other_half(*_: Any) -> None:
        with _halves_lock:
            # For each block, the clocks of its halves that are still alone.
            waiting = vars(task.barrier).setdefault("halves", ([], []))
            if not waiting[1 - block]:
                waiting[block].append(task.clock)
                return
            other = waiting[1 - block].pop(0)
        if other is not None:
            task.clock.update(other)
        task.barrier.arrive(task.thread, task.clock)

    task.post_write = arrive_with_other_half
    _callbacks._get_shared_memory().execute_async_task(task)


def _arrive_in_first_block(
    token: Any, mesh_location: Any, thread: Any, allocation_key_as_array: Any, source_info: Any
) -> Any:
    """Models `mbarrier.arrive` on an address that `mapa` has mapped to the pair's first block."""
    key = _callbacks.HostAllocationKey.from_array(allocation_key_as_array)
    barrier, clock = _callbacks._get_shared_memory().get_barrier_and_increment_clock(key, thread)
    barrier.barriers[0].arrive(thread, clock)
    return token
