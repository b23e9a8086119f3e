"""Which mesh axes each array of the routed experts is sharded over."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jmoe.parallel.expert_parallel import ExpertParallel, size_of, slot_axis
from jmoe.quant.formats import Format, has_global_scale
from jmoe.quant.operands import format_of
from jmoe.quant.recipes import Recipe
from jmoe.utils.meshes import fitted
from jmoe.weights import ExpertWeights, matrices


def spec_for(parallel: ExpertParallel, name: str) -> PartitionSpec:
    """The spec of a field of `ExpertWeights`, if it holds floats."""
    experts, inner = slot_axis(parallel), parallel.tensor_axis
    hidden = parallel.data_axes if parallel.fsdp else None
    others = {
        "gate": (inner, hidden),
        "up": (inner, hidden),
        "down": (hidden, inner),
        "gate_bias": (inner,),
        "up_bias": (inner,),
    }
    axes = [experts, *others.get(name, ())]
    while axes and axes[-1] is None:  # As jit writes a spec, so that its cache takes both as one.
        axes.pop()
    return PartitionSpec(*axes)


def weight_specs(parallel: ExpertParallel, weights: ExpertWeights) -> ExpertWeights:
    """The same tree, with a `PartitionSpec` for each array."""

    def spec(path: Any, x: Any) -> PartitionSpec:
        return fitted(spec_for(parallel, path[0].name), x.shape, parallel.mesh)

    return jax.tree.map_with_path(spec, weights)


def check_sizes(parallel: ExpertParallel, intermediate_size: int, hidden_size: int) -> None:
    """Requires sizes that divide over their axes."""
    for name, size, axes in (
        ("intermediate_size", intermediate_size, (parallel.tensor_axis,)),
        ("hidden_size", hidden_size, parallel.data_axes if parallel.fsdp else ()),
    ):
        if size % (count := size_of(parallel, *axes)):
            raise ValueError(
                f"{name}={size} does not divide over the {count} devices of mesh axes {axes}; "
                f"give them {math.gcd(size, count)} devices, and the rest to another axis"
            )


def check_blocks(
    parallel: ExpertParallel, weights: ExpertWeights, recipe: Recipe, shard_width: int
) -> None:
    """Requires that a tensor shard, `shard_width` of the intermediate size, cuts no scale block."""
    if (count := size_of(parallel, parallel.tensor_axis)) == 1:
        return
    blocks: list[tuple[Format, int | None]] = []
    for w in matrices(weights).values():
        if stored := format_of(w):  # A stored scale that spans the axis is copied to each shard.
            blocks += [(stored, extent) for extent in stored.block if extent]
        elif format := recipe.weights:
            blocks += [(format, extent) for extent in _reach(format).block]
    for format in filter(None, (recipe.activations, recipe.gradients)):
        blocks.append((format, _reach(format).block[1]))
    for format, extent in blocks:
        if extent is None or shard_width % extent:
            whole = extent and f"multiples of {extent} wide with fewer devices on that axis, or "
            raise ValueError(
                f"tensor_axis={parallel.tensor_axis!r} cuts the intermediate size into {count} "
                f"shards of {shard_width}, which would cut a scale block of format '{format}'; "
                + (f"make the shards {whole}" if whole else "")
                + "use a recipe with smaller blocks, such as 'mxfp8', or no tensor_axis"
            )


def _reach(format: Format) -> Format:
    """A global scale is taken from whole rows at least."""
    return dataclasses.replace(format, block=(1, None)) if has_global_scale(format) else format
