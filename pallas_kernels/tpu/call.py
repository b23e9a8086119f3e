"""Launching a kernel over row tiles, with its demands on VMEM and its cost."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.base import Target
from jmoe.pallas_kernels.tpu import gather
from jmoe.pallas_kernels.tpu.blocks import Inputs, Tiling
from jmoe.pallas_kernels.tpu.chips import Chip, chip_of


def vmem_bytes(tiling: Tiling, *, with_rows: bool = True) -> int:
    """Two of every block, the float32 products, and any operand that is widened."""
    sizes: list[int] = []

    def measure(operands: Any) -> None:
        traced = Tiling(tiling.gemm, operands, tiling.columns)
        blocked = traced.inputs(with_rows=False), [traced.output(o) for o in tiling.gemm.outputs]
        sizes.extend(2 * leaf.block_bytes for leaf in jax.tree.leaves(blocked))

    jax.eval_shape(measure, tiling.operands)
    rows = tiling.gemm.tile_rows
    for x, weights in tiling.operands.terms:
        depth = x.values.shape[1]
        sizes.append(rows * depth * (2 + 2 * x.values.dtype.itemsize if with_rows else 2))
        widened = 0 if weights[0].scales is None else 2 * depth
        sizes.append(len(weights) * tiling.columns * (4 * rows + widened))
    return sum(sizes)


def cost(tilings: Sequence[Tiling], outputs: Any) -> pl.CostEstimate:
    """The cost when every tile is occupied, and an expert's weights are read once."""
    flops = bytes_accessed = 0
    for tiling in tilings:
        rows, operands = tiling.row_tiles * tiling.gemm.tile_rows, tiling.operands
        for x, weights in operands.terms:
            flops += 2 * rows * x.values.shape[1] * tiling.gemm.width * len(weights)
            share = min(tiling.row_tiles / len(weights[0].values), 1)
            bytes_accessed += int(share * num_bytes(weights))
            if tiling is tilings[0]:
                row_bytes = x.values.shape[1] * x.values.dtype.itemsize
                bytes_accessed += tiling.column_tiles * (rows * row_bytes + num_bytes(x.scales))
        bytes_accessed += num_bytes((operands.per_row, operands.per_expert))
    bytes_accessed += num_bytes([leaf.array for leaf in jax.tree.leaves(outputs)])
    first = tilings[0]
    tile = jax.ShapeDtypeStruct(
        (first.row_tiles * first.gemm.tile_rows, first.gemm.width), "float32"
    )
    counts = len(first.operands.terms[0].weights), *map(len, first.operands[3:])
    epilogue = pl.estimate_cost(first.gemm.epilogue, *([tile] * count for count in counts))
    return pl.CostEstimate(flops, epilogue.transcendentals, bytes_accessed)


def num_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compiler_params(num_axes: int, chip: Chip) -> pltpu.CompilerParams:
    """For a grid whose last axis must run in order."""
    return pltpu.CompilerParams(
        dimension_semantics=[*[pltpu.PARALLEL] * (num_axes - 1), pltpu.ARBITRARY],
        vmem_limit_bytes=chip.vmem,
        # Checking a row's DMA costs more than issuing it, and every index is built in range.
        disable_bounds_checks=True,
    )


def over_row_tiles(
    name: str,
    step: Callable[[list[Inputs], Any, Any], None],
    tilings: Sequence[Tiling],
    outputs: Any,
    target: Target,
) -> Any:
    """Runs `step(inputs, outputs, gather's scratch)` on references, for each occupied tile.

    Args:
      name: The kernel's name in a profile.
      step: One tile's work.
      tilings: The products, of which only the first reads its left operand from HBM.
      outputs: A pytree of `Blocked` types.
      target: The device.
    """
    first, schedule = tilings[0], tilings[0].operands.schedule
    inputs = [tiling.inputs(with_rows=tiling is first) for tiling in tilings]
    leaves, tree = jax.tree.flatten((inputs, outputs))
    num_inputs = len(jax.tree.leaves(inputs))
    arrays, specs = [leaf.array for leaf in leaves], [leaf.spec for leaf in leaves]
    left = inputs[0].terms[0][0].values
    is_gathered = isinstance(left, gather.Slabs)
    assert not is_gathered or len(inputs[0].terms) == 1, "there is scratch for one gather"
    # The interpreter returns an aliased output with the padding of its last block.
    may_alias = target.interpret is None or first.gemm.width % first.columns == 0

    def kernel(_: Any, *references: Any) -> None:
        sources, results = jax.tree.unflatten(tree, references[: len(leaves)])
        step(sources, results, references[len(leaves) :])
        if is_gathered:
            gather.finish(1, *references[len(leaves) :])

    results = pl.pallas_call(
        kernel,
        out_shape=arrays[num_inputs:],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(first.column_tiles, jnp.maximum(schedule.first_tiles[-1], 1)),
            in_specs=specs[:num_inputs],
            out_specs=specs[num_inputs:],
            scratch_shapes=gather.scratch(gather.Slabs(*(x.array for x in left)))
            if is_gathered
            else (),
        ),
        compiler_params=compiler_params(2, chip_of(target)),
        input_output_aliases=_in_place(inputs[0].per_row, leaves, num_inputs) if may_alias else {},
        cost_estimate=cost(tilings, outputs),
        interpret=target.interpret or False,
        name=name,
    )(schedule.tile_experts, *arrays[:num_inputs])
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _in_place(per_row: list[Any], leaves: list[Any], num_inputs: int) -> dict[int, int]:
    """Lets outputs overwrite the epilogue's matrices, whose tiles are each read once, earlier."""
    aliases: dict[int, int] = {}
    for i, leaf in enumerate(leaves[:num_inputs]):
        if any(leaf is x for x in per_row):
            kind = leaf.array.shape, leaf.array.dtype
            outputs = enumerate(output.array for output in leaves[num_inputs:])
            free = [
                j for j, x in outputs if (x.shape, x.dtype) == kind and j not in aliases.values()
            ]
            aliases |= {1 + i: free[0]} if free else {}  # The prefetched table comes first.
    return aliases
