"""The instructions that Pallas lacks, as inline code.

Each is a small class, by which `gpu_interpreter/mma.py` knows which model to run in its place.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from jmoe.pallas_kernels.ampere.layouts import Layout
from jmoe.pallas_kernels.base import Ref
from jmoe.pallas_kernels.gpu import cp_async
from jmoe.pallas_kernels.gpu.launch import transforms


class CopyPieces:
    def __call__(self, *arguments: Any) -> None:
        cp_async.copy_pieces(*arguments)


class CommitGroup:
    def __call__(self, context: object) -> None:
        cp_async.commit_group(context)


@dataclasses.dataclass(frozen=True)
class WaitGroup:
    later_groups: int

    def __call__(self, _: object) -> None:
        nvvm.cp_async_wait_group(self.later_groups)


class SyncWarps:
    def __call__(self, _: object) -> None:
        mgpu.utils.warpgroup_barrier()


@dataclasses.dataclass(frozen=True)
class Reinterpret:
    """Gives each thread's registers, in their order, another type. It may then run one `fma`."""

    result: plgpu.ShapeDtypeStruct
    fma: tuple[float, float] | None

    def __call__(self, _: object, x: Any) -> Any:
        layout, dtype = self.result.layout.to_mgpu(), self.result.dtype
        shape = layout.registers_shape(self.result.shape)
        vector = ir.VectorType.get((layout.vector_length,), mgpu.utils.dtype_to_ir_type(dtype))
        # A register of the result is made of one or more of `x`, or is a part of one.
        count, size = math.prod(shape), x.layout.vector_length
        if count > x.registers.size:
            parts = [slice(i, i + 1) for i in range(size)]
            bits = [mgpu.utils.vector_slice(each, i) for each in x.registers.flat for i in parts]
        else:
            bits = [mgpu.utils.vector_concat([*each]) for each in x.registers.reshape(count, -1)]
        registers = np.empty(count, object)
        for i, each in enumerate(bits):
            registers[i] = mgpu.utils.bitcast(self._fma(each) if self.fma else each, vector)
        return mgpu.FragmentedArray(
            _registers=registers.reshape(shape),
            _layout=layout,
            _is_signed=mgpu.utils.is_signed(dtype),
        )

    def _fma(self, pair: Any) -> Any:
        # This is spelled out because it must keep subnormal inputs, which PTX promises for it.
        i32, dtype = ir.IntegerType.get_signless(32), self.result.dtype
        constants = np.repeat(np.array(self.fma, dtype), 2).view(np.int32)
        operands = [mgpu.utils.bitcast(pair, i32), *(mgpu.c(int(x), i32) for x in constants)]
        name = "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
        return llvm.inline_asm(i32, operands, f"fma.rn.{name} $0, $1, $2, $3;", "=r,r,r,r")


def copy_pieces(source: Ref, slab: Ref, origins: Array, places: Array, layout: Layout) -> None:
    """Starts a `cp.async` for each piece of 16 bytes, as `cp_async.copy_pieces` describes."""
    size = slab.dtype.itemsize
    types = plgpu.RefType(), plgpu.RefType(transforms(slab.shape[1] * size, size)), layout, layout
    plgpu.inline_mgpu(arg_types=types)(CopyPieces())(source, slab, origins, places)


def commit_group() -> None:
    """Closes a group of each thread's copies. A group counts even if it is empty."""
    plgpu.inline_mgpu()(CommitGroup())()


def wait_group(later_groups: int) -> None:
    """Waits until a thread's own copies have landed, except those of its latest groups."""
    plgpu.inline_mgpu()(WaitGroup(later_groups))()


def sync_warps() -> None:
    """Waits for all four warps. Each then sees what the others wrote, or waited for, before."""
    plgpu.inline_mgpu()(SyncWarps())()


def reinterpret(
    x: Array,
    dtype: DTypeLike,
    layouts: tuple[Layout, Layout],
    fma: tuple[float, float] | None = None,
) -> Array:
    """Returns the bits of `x` as `dtype`, which moves nothing.

    Args:
      x: An array whose first axis has the lower bits first, if the width of the elements changes.
      dtype: The new type.
      layouts: That of `x` and that of the result, which must give each thread the same bits.
      fma: If given, `(a, b)`. The result, of 16-bit floats, is then multiplied by a, and b added.
    """
    dtype = jnp.dtype(dtype)
    shape = len(x) * x.dtype.itemsize // dtype.itemsize, *x.shape[1:]
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=layouts[1])
    return plgpu.inline_mgpu(arg_types=layouts[:1], return_type=result)(Reinterpret(result, fma))(x)
