"""Models of `mma.sync`, `cp.async` and the other instructions of `ampere/instructions.py`.

The interpreter runs a warpgroup as one thread, so its own race detection cannot see one warp
overtake another. The model of `cp.async` therefore keeps the order that the manual requires, for
each stage of a buffer, and reports as a race whatever breaks it:

- A copy is in flight until a `cp.async.wait_group` covers its group, and only then is it written.
- A stage may be read only after every copy into it has been waited for, and a barrier has followed.
- A copy may start only if a barrier has followed the last read of its stage, and the wait for the
  last copy to its place.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax.experimental import io_callback
from jax.interpreters import mlir

from jmoe.pallas_kernels import interpret
from jmoe.pallas_kernels.ampere import instructions
from jmoe.pallas_kernels.gpu.tiles import PIECE_BYTES

# Both are private, and differ in the oldest jax, which the types are checked against.
_host: Any = gpu_callbacks
_primitives: Any = primitives


class _Copy(NamedTuple):
    """A copy into one slab. `place` is the buffer, the stage and the slab. `land` writes it."""

    place: tuple[object, ...]
    land: Callable[[], object]


@dataclasses.dataclass
class _Warpgroup:
    """The copies of the running thread block, and what it has done since its last barrier.

    Attributes:
      groups: The copies in flight, from the oldest group on. The last group is still open.
      landed: The copies that each thread has waited for, but that the other threads cannot know of.
      read: The stages that some warp may still be reading.
      found_race: Whether the kernel has broken one of the rules.
    """

    groups: list[list[_Copy]] = dataclasses.field(default_factory=lambda: [[]])
    landed: list[_Copy] = dataclasses.field(default_factory=list)
    read: set[tuple[object, ...]] = dataclasses.field(default_factory=set)
    found_race: bool = False

    def unsettled(self) -> list[tuple[object, ...]]:
        return [copy.place for group in (self.landed, *self.groups) for copy in group]

    def note_read(self, stage: tuple[object, ...]) -> None:
        self.found_race |= any(place[:2] == stage for place in self.unsettled())
        self.read.add(stage)

    def start(self, copy: _Copy) -> None:
        """PTX ISA, "cp.async": nothing orders it with other accesses, or with other copies."""
        self.found_race |= copy.place[:2] in self.read or copy.place in self.unsettled()
        self.groups[-1].append(copy)

    def commit(self) -> None:
        """PTX ISA, "cp.async.commit_group": with no copies, it makes an empty group."""
        self.groups.append([])

    def wait(self, later_groups: int) -> None:
        """PTX ISA, "cp.async.wait_group": the writes become visible to the executing thread."""
        while len(self.groups) - 1 > later_groups:
            for copy in self.groups.pop(0):
                copy.land()
                self.landed.append(copy)

    def sync(self) -> None:
        """PTX ISA, "bar, barrier": earlier accesses are performed for all the threads in it."""
        self.landed.clear()
        self.read.clear()


_running = _Warpgroup()  # The interpreter runs one thread block at a time.


def set_up(settings: interpret.Interpreter) -> interpret.PallasInterpreter:
    """Sets up the interpreter of Mosaic GPU kernels, with this file's models."""
    _install()
    plain = interpret.mosaic_gpu(settings)

    def found_race() -> bool:
        is_unsafe = _running.found_race or any(_running.groups)  # No copy may outlive the kernel.
        return plain.found_race() or (settings.detect_races and is_unsafe)

    def reset() -> None:
        vars(_running).update(vars(_Warpgroup()))
        plain.reset()

    return interpret.PallasInterpreter(plain.parameters, found_race, reset)


@functools.cache
def _install() -> None:
    """Patches the interpreter, in ways that change nothing for kernels without the instructions."""
    interpreter: Any = jaxpr_interpret.JaxprInterpreter
    plain_inline, plain_get = interpreter._interpret_inline_mgpu_p, _host._get

    def inline(self: Any, equation: Any, token: Array, inputs: Callable[[], Any]) -> Any:
        match equation.params["mgpu_fn"]:
            case instructions.Reinterpret() as instruction:
                return token, [_reinterpret(instruction, *inputs())]
            case instructions.CopyPieces():
                return _trace_copy(self, equation, token, inputs()), []
            case instructions.CommitGroup():
                return _on_host(_running.commit, token), []
            case instructions.WaitGroup(later_groups):
                return _on_host(functools.partial(_running.wait, later_groups), token), []
            case instructions.SyncWarps():
                return _on_host(_running.sync, token), []
        return plain_inline(self, equation, token, inputs)

    def get(token: Array, location: Any, thread: Any, *arguments: Any, **keywords: Any) -> Any:
        _running.note_read(_place(*arguments[:2])[:2])
        return plain_get(token, location, thread, *arguments, **keywords)

    interpreter._interpret_inline_mgpu_p, _host._get = inline, get
    mlir.register_lowering(_primitives.mma_p, mlir.lower_fun(_mma, multiple_results=False), "cpu")


def _mma(total: Array, lhs: Array, rhs: Array) -> Array:
    """PTX ISA, "Multiply-and-Accumulate Instruction: mma": exact products, summed in float32."""
    return total + jnp.dot(lhs.astype(jnp.float32), rhs.astype(jnp.float32), precision="highest")


def _reinterpret(instruction: instructions.Reinterpret, x: Array) -> Array:
    """PTX ISA, "Matrix Fragments for mma.m16n8k16": a register's first element is its lowest."""
    result, by_column = instruction.result, jnp.moveaxis(x, 0, -1)
    values = jnp.moveaxis(by_column.view(result.dtype), -1, 0)
    return values if instruction.fma is None else _fma(values, *instruction.fma)


def _fma(x: Array, times: float, plus: float) -> Array:
    """PTX ISA, "Half Precision Floating Point Instructions: fma": it keeps subnormal numbers.

    XLA flushes those of bfloat16 to zero, so their values are read from their bits.
    """
    info, bits = jnp.finfo(x.dtype), lax.bitcast_convert_type(x, jnp.uint16)
    units = (bits & 0x7FFF).astype(jnp.float32)
    small = jnp.where(bits >> 15, -units, units) * (2.0 ** (info.minexp - info.nmant) * times)
    product = jnp.where(units < 2**info.nmant, small, x.astype(jnp.float32) * times)
    return (product + plus).astype(x.dtype)


def _on_host(action: Callable[..., None], token: Array, *arguments: Any) -> Array:
    def run(token: Array, *arguments: Any) -> Array:
        action(*arguments)
        return token

    return io_callback(run, _host.TOKEN_SHAPE_DTYPE, token, *arguments)


def _place(key: Array, transforms: Any) -> tuple[object, ...]:
    """Returns the buffer of an access, and its indices along the first two axes."""
    buffer = _host.HostAllocationKey.from_array(key)
    indexers = jax.tree.map(int, _host._remove_noop_transforms(transforms))
    indices = _host._get_shared_memory().access(buffer, indexers).range[:2]
    return buffer, *(i if isinstance(i, int) else None for i in indices)


def _trace_copy(interpreter: Any, equation: Any, token: Array, inputs: list[Any]) -> Array:
    source, slab, origins, places, *leaves = inputs
    of_source, of_slab, *_ = equation.params["pytree_ref_transforms"].unflatten(leaves)
    who = interpreter.mesh_location, interpreter.thread
    return _on_host(_copy, token, token, who, (source, of_source), (slab, of_slab), origins, places)


def _copy(token: Array, who: Any, source: Any, slab: Any, *indices: Array) -> None:
    """PTX ISA, "cp.async": 16 bytes for each piece, which are zeros if its source size is 0."""
    origins, places = map(np.asarray, indices)
    _, matrix = _host._get(token, *who, *source)
    pieces = np.ascontiguousarray(matrix).view(np.uint8).reshape(-1, PIECE_BYTES)
    memory = np.full((places.size, PIECE_BYTES), 0xFF, np.uint8)
    memory[places.ravel()] = np.where(origins.reshape(-1, 1) >= 0, pieces[origins.ravel()], 0)
    # PTX ISA, "Swizzling Modes": bits 7 and up of an address are XORed into its bits 4 and up, as
    # many as tell the pieces of a row apart. The kernel's loads undo that.
    address = np.arange(len(memory)) * PIECE_BYTES
    swizzled = address ^ ((address >> 7) % places.shape[1] << 4)
    values = memory[swizzled // PIECE_BYTES].reshape(len(places), -1).view(matrix.dtype)
    _running.start(_Copy(_place(*slab), lambda: _host._swap(token, *who, *slab, values, None)))
