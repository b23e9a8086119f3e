"""Says which mesh axes shard each array of the routed experts, and checks that they can."""

import dataclasses
import math

import jax
from jax.sharding import PartitionSpec

from jmoe.parallel.expert_parallel import ExpertParallel, axis_names, fsdp_axes, size_of, slot_axis
from jmoe.parallel.protocol import Axes
from jmoe.quant.formats import Format, has_global_scale
from jmoe.quant.operands import Operand, Transposed, format_of
from jmoe.quant.recipes import Recipe
from jmoe.utils.meshes import fitted, is_tracked
from jmoe.weights import ExpertWeights, WeightCodes, matrices


def spec_for(parallel: ExpertParallel, name: str) -> PartitionSpec:
    """Returns the `PartitionSpec` of the field `name` of `ExpertWeights`, as an array of floats."""

    def kept(axes: Axes | None) -> tuple[str, ...] | None:
        return tuple(axis for axis in axis_names(axes) if is_tracked(parallel.mesh, axis)) or None

    roles = slot_axis(parallel), fsdp_axes(parallel), parallel.tensor_axis
    return spec_from_roles(name, *map(kept, roles))


def spec_from_roles(
    name: str, experts: Axes | None, hidden: Axes | None, intermediate: Axes | None
) -> PartitionSpec:
    """Returns the spec of the field `name`, given what shards the experts and their two sizes.

    The first axis is the slots. `gate` and `up` are `[slots, I, H]`, and `down` is `[slots, H, I]`.
    """
    others = {
        "gate": (intermediate, hidden),
        "up": (intermediate, hidden),
        "down": (hidden, intermediate),
        "gate_bias": (intermediate,),
        "up_bias": (intermediate,),
        "gate_up_lora_a": (None, hidden),
        "gate_lora_b": (intermediate,),
        "up_lora_b": (intermediate,),
        "down_lora_a": (None, intermediate),
        "down_lora_b": (hidden,),
    }
    axes = [experts, *others.get(name, ())]
    # jit drops trailing Nones from its results' specs. A spec that kept them would miss its cache.
    while axes and axes[-1] is None:
        axes.pop()
    return PartitionSpec(*axes)


def weight_specs(parallel: ExpertParallel, weights: ExpertWeights) -> ExpertWeights:
    """Returns `weights` with a `PartitionSpec` in place of each array, scales included."""

    def spec(path: jax.tree_util.KeyPath, x: jax.Array) -> PartitionSpec:
        return fitted(spec_for(parallel, path[0].name), x.shape, parallel.mesh)

    return jax.tree.map_with_path(spec, weights)


def codes_specs(parallel: ExpertParallel, codes: WeightCodes) -> WeightCodes:
    """Returns `codes` with a `PartitionSpec` in place of each array."""

    def specs(name: str, operand: Operand) -> Operand:
        experts, *matrix = *spec_for(parallel, name), None, None, None
        spec = PartitionSpec(experts, *matrix[:2][:: -1 if isinstance(operand, Transposed) else 1])
        return jax.tree.map(lambda x: fitted(spec, x.shape, parallel.mesh), operand)

    return WeightCodes(*({name: specs(name, q) for name, q in part.items()} for part in codes))


def check_sizes(parallel: ExpertParallel, intermediate_size: int, hidden_size: int) -> None:
    """Raises ValueError unless both sizes divide over the mesh axes that shard them."""
    for name, size, axes in (
        ("intermediate_size", intermediate_size, axis_names(parallel.tensor_axis)),
        ("hidden_size", hidden_size, fsdp_axes(parallel)),
    ):
        if size % (count := size_of(parallel, *axes)):
            raise ValueError(
                f"{name}={size} does not divide over the {count} devices of mesh axes {axes}; "
                f"give them {math.gcd(size, count)} devices, and the rest to another axis"
            )


def check_blocks(
    parallel: ExpertParallel, weights: ExpertWeights, recipe: Recipe, shard_width: int
) -> None:
    """Raises ValueError if the tensor axis would cut through a block of values with one scale.

    Args:
      parallel: How the layer uses its mesh.
      weights: The routed experts, of which only the formats are read.
      recipe: The formats of the activations, the gradients and any float weights.
      shard_width: The part of the intermediate size that each device of the tensor axis holds.
    """
    if (count := size_of(parallel, parallel.tensor_axis)) == 1:
        return
    blocks: list[tuple[Format, int | None]] = []
    for w in matrices(weights).values():
        if stored := format_of(w):  # A stored scale that spans the axis is copied to each shard.
            blocks += [(stored, extent) for extent in stored.block if extent]
        elif format := recipe.weights:
            blocks += [(format, extent) for extent in _with_widest_block(format).block]
    for format in filter(None, (recipe.activations, recipe.gradients)):
        blocks.append((format, _with_widest_block(format).block[1]))
    for format, extent in blocks:
        if extent is None or shard_width % extent:
            whole = extent and f"multiples of {extent} wide with fewer devices on that axis, or "
            raise ValueError(
                f"tensor_axis={parallel.tensor_axis!r} cuts the intermediate size into {count} "
                f"shards of {shard_width}, which would cut a scale block of format '{format}'; "
                + (f"make the shards {whole}" if whole else "")
                + "use a recipe with smaller blocks, such as 'mxfp8', or no tensor_axis"
            )


def _with_widest_block(format: Format) -> Format:
    """Returns `format` with blocks of whole rows, if it has a global scale that reads them."""
    return dataclasses.replace(format, block=(1, None)) if has_global_scale(format) else format
