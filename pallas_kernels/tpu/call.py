"""Launching a kernel over the tiles of a GEMM, and estimating its use of VMEM and its cost."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.base import Operands, OutputArrays, Ref, Target
from jmoe.pallas_kernels.tpu import gather
from jmoe.pallas_kernels.tpu.chips import Chip, chip_of
from jmoe.pallas_kernels.tpu.tiling import Inputs, Tiling, Windowed

N_AXIS, M_AXIS = 0, 1  # The grid axes that count the column tiles and the row tiles.


def vmem_bytes(tiling: Tiling, *, with_lhs: bool = True) -> int:
    """Estimates the VMEM that a GEMM needs.

    That is two of every window, since Pallas double-buffers them, the float32 accumulators, and a
    bfloat16 copy of the lhs and of any quantized weights.

    Args:
      tiling: The GEMM.
      with_lhs: Whether the lhs is copied from HBM, and so needs buffers too.
    """
    sizes: list[int] = []

    def measure_windows(operands: Operands[Array]) -> None:
        traced = Tiling(tiling.gemm, operands, tiling.tile_n)
        windows = traced.inputs(with_lhs=False), [traced.output(o) for o in tiling.gemm.outputs]
        sizes.extend(2 * leaf.window_bytes for leaf in jax.tree.leaves(windows))

    jax.eval_shape(measure_windows, tiling.operands)  # This adds nothing to the caller's program.
    tile_m = tiling.gemm.tile_m
    for lhs, weights in tiling.operands.terms:
        k = lhs.values.shape[1]
        sizes.append(tile_m * k * (2 + 2 * lhs.values.dtype.itemsize if with_lhs else 2))
        dequantized = 0 if weights[0].scales is None else 2 * k
        sizes.append(len(weights) * tiling.tile_n * (4 * tile_m + dequantized))
    return sum(sizes)


def num_bytes(tree: Any) -> int:
    """Returns the total size of a pytree of arrays or of `jax.ShapeDtypeStruct`s."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compiler_params(num_axes: int, chip: Chip) -> pltpu.CompilerParams:
    """Returns the parameters for a grid whose last axis runs in order. Cores may split the rest."""
    return pltpu.CompilerParams(
        dimension_semantics=[*[pltpu.PARALLEL] * (num_axes - 1), pltpu.ARBITRARY],
        vmem_limit_bytes=chip.vmem_limit,
        # Checking a row's DMA costs more than issuing it, and every index is built in range.
        disable_bounds_checks=True,
    )


def launch(
    name: str,
    step: Callable[[list[Inputs[Ref]], list[OutputArrays[Ref]], Sequence[Ref]], None],
    tilings: Sequence[Tiling],
    outputs: list[OutputArrays[Windowed]],
    target: Target,
) -> list[OutputArrays[Array]]:
    """Runs a kernel on every column tile of every occupied row tile, and returns its outputs.

    Args:
      name: The kernel's name in a profile.
      step: One grid step. It takes the inputs of each GEMM, the outputs, and the scratch of the
        gather, which is empty if the kernel gathers nothing.
      tilings: One GEMM, or the two of a fused MLP. Only the first reads its lhs from HBM.
      outputs: What `Tiling.output` returned for each output that the kernel stores.
      target: The device.
    """
    first, schedule = tilings[0], tilings[0].operands.schedule
    inputs = [tiling.inputs(with_lhs=tiling is first) for tiling in tilings]
    sources, destinations = jax.tree.leaves(inputs), jax.tree.leaves(outputs)
    tree, num_windows = jax.tree.structure((inputs, outputs)), len(sources) + len(destinations)
    scratch: tuple[pl.MemoryRef, ...] = ()
    if isinstance(lhs := inputs[0].terms[0].lhs, gather.Slabs):
        assert len(inputs[0].terms) == 1, "there is scratch for only one gather"
        scratch = gather.scratch(jax.tree.map(lambda x: x.array, lhs))
    # The interpreter would return an aliased output with the padding of its last window.
    may_alias = target.interpret is None or first.gemm.n % first.tile_n == 0

    def kernel(_tile_experts: Ref, *refs: Ref) -> None:
        input_refs, output_refs = jax.tree.unflatten(tree, refs[:num_windows])
        step(input_refs, output_refs, refs[num_windows:])
        if scratch:
            gather.finish(M_AXIS, *refs[num_windows:])

    results = pl.pallas_call(
        kernel,
        out_shape=[x.array for x in destinations],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            # The grid ends at the last occupied row tile, and is never empty.
            grid=(first.n_tiles, jnp.maximum(schedule.first_tiles[-1], 1)),
            in_specs=[x.spec for x in sources],
            out_specs=[x.spec for x in destinations],
            scratch_shapes=scratch,
        ),
        compiler_params=compiler_params(2, chip_of(target)),
        input_output_aliases=_aliases(inputs[0].per_row, sources, destinations)
        if may_alias
        else {},
        cost_estimate=_cost(tilings, destinations),
        interpret=target.interpret or False,
        name=name,
    )(schedule.tile_experts, *(x.array for x in sources))
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _aliases(
    per_row: list[Windowed], inputs: list[Windowed], outputs: list[Windowed]
) -> dict[int, int]:
    """Lets outputs reuse the memory of the epilogue's matrices of the same shape and dtype.

    That is safe because only one step reads each tile of such a matrix, and the same step then
    writes that tile of the output.
    """
    aliases: dict[int, int] = {}
    for i, source in enumerate(inputs):
        if not any(source is x for x in per_row):
            continue
        kind = source.array.shape, source.array.dtype
        for j, output in enumerate(outputs):
            if (output.array.shape, output.array.dtype) == kind and j not in aliases.values():
                aliases[1 + i] = j  # The kernel's argument 0 is the prefetched `tile_experts`.
                break
    return aliases


def _cost(tilings: Sequence[Tiling], outputs: list[Windowed]) -> pl.CostEstimate:
    """Estimates the cost for XLA's scheduler, if no tile is idle and no expert is read twice."""
    first, flops, bytes_accessed = tilings[0], 0, num_bytes([x.array for x in outputs])
    for tiling in tilings:
        operands = tiling.operands
        for lhs, weights in operands.terms:
            k = lhs.values.shape[1]
            flops += 2 * tiling.m * k * tiling.gemm.n * len(weights)
            share_of_experts = min(tiling.m_tiles / len(weights[0].values), 1)
            bytes_accessed += int(share_of_experts * num_bytes(weights))
            if tiling is first:
                lhs_bytes = tiling.m * k * lhs.values.dtype.itemsize + num_bytes(lhs.scales)
                bytes_accessed += tiling.n_tiles * lhs_bytes
        bytes_accessed += num_bytes((operands.per_row, operands.per_expert))
    whole = jax.ShapeDtypeStruct((first.m, first.gemm.n), jnp.float32)
    arguments = first.operands.terms[0].weights, first.operands.per_row, first.operands.per_expert
    epilogue = pl.estimate_cost(first.gemm.epilogue, *([whole] * len(x) for x in arguments))
    return pl.CostEstimate(flops, epilogue.transcendentals, bytes_accessed)
