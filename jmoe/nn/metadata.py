"""The sharding metadata of the routed experts' variables, from which Flax makes partition specs.

`ExpertParallel` decides where the arrays lie. The metadata only reports that, to the trainers that
take their `out_shardings` and their restore targets from it. The names of the classes here appear
in pickles, so they may not change.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx
from flax.core import meta
from jax.sharding import Mesh, PartitionSpec

from jmoe.nn.layer_axes import is_leading
from jmoe.nn.parts import Codes
from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.sharding.specs import spec_for, spec_from_roles
from jmoe.utils import meshes, tracing

if TYPE_CHECKING:  # The layer's module imports this one.
    from jmoe.nn.layer import MoE

Names = tuple[Any, ...]  # For each axis of an array: mesh axes, a logical name, or None.
_KEYS = ("out_sharding", "linen_meta_type", "eager_sharding")


@dataclasses.dataclass(frozen=True)
class WhereShardingIsLost:
    """The `eager_sharding` of the variables: true only in a trace under a mesh of Auto axes.

    Flax applies `out_sharding` to each variable that is made with this metadata, such as an
    optimizer's moments. Only there do they need it, since elsewhere `zeros_like` keeps a sharding.
    And elsewhere Flax could raise: without a mesh in context, on axes of mixed types, or for an
    array that is not of the weight's shape.
    """

    def __bool__(self) -> bool:
        mesh = jax.sharding.get_abstract_mesh()
        return not mesh.empty and mesh.are_all_axes_auto and tracing.is_tracing()


class Partitioned(meta.Partitioned):
    """Linen's box for such a variable. It constrains nothing, and `scan` need not name its axis."""

    def unbox(self, apply_constraint: bool = False) -> Any:
        return self.value

    def _get_partition_name(self, params: dict[Any, Any]) -> Any:
        return params.get(meta.PARTITION_NAME)


def annotate(layer: MoE, leading: Names | None = None) -> None:
    """Gives the routed experts' variables the metadata that `parallel` asks for.

    Names that were set by hand stay.

    Args:
      layer: A layer, or a stack of layers.
      leading: The names of the stack's axes. `None` keeps those that the stack has.
    """
    if (parallel := layer.parallel) is None or not (parallel.annotate or parallel.logical_axes):
        return
    if not is_leading(layer):
        _let_scales_follow_codes(layer, parallel)
        return
    stack = (None,) * (len(layer.router.weight.shape) - 2)
    if leading is None:
        up = next(variable for name, variable in _variables(layer) if name == "up")
        leading = _leading_names(up, _names(parallel, "up")) or stack
    for name, variable in _variables(layer):
        whole = _names(parallel, name)
        own = _fitted(whole, spec_for(parallel, name), variable.shape[len(stack) :], parallel.mesh)
        is_by_hand = all(_leading_names(variable, names) is None for names in (whole, own))
        if own and not (variable.has_metadata("out_sharding") and is_by_hand):
            _set_names(variable, (*leading, *own))


def _let_scales_follow_codes(layer: MoE, parallel: ExpertParallel) -> None:
    """Names the scales of a stack on another axis, which only its matrices' names describe."""
    for name, node in vars(layer.experts).items():
        if isinstance(node, Codes) and (names := node.values.get_metadata("out_sharding", None)):
            matrix = (*spec_for(parallel, name), None, None, None)[1:3]
            spec = PartitionSpec(*[None] * (node.values.ndim - 2), *matrix)
            for scales in (node.scales, node.global_scale, node.zero_points):
                if scales is not None:
                    _set_names(scales, _fitted(names, spec, scales.shape, parallel.mesh))


def _set_names(variable: nnx.Variable, names: Names) -> None:
    variable.set_metadata(
        out_sharding=names, linen_meta_type=Partitioned, eager_sharding=WhereShardingIsLost()
    )


def remove(variable: nnx.Variable) -> None:
    """Leaves a variable with the metadata that it would have on one device."""
    if _is_annotated(variable):
        _replace(variable, {"eager_sharding": nnx.using_eager_sharding()})


def copy(source: nnx.Variable, target: nnx.Variable) -> None:
    """Gives `target` the sharding metadata of `source`, if `annotate` gave that any."""
    if _is_annotated(source):
        _replace(target, {key: v for key, v in source.get_metadata().items() if key in _KEYS})


def _is_annotated(variable: nnx.Variable) -> bool:
    return isinstance(variable.get_metadata("eager_sharding", None), WhereShardingIsLost)


def _replace(variable: nnx.Variable, sharding: dict[str, Any]) -> None:
    variable.set_metadata({k: v for k, v in variable.get_metadata().items() if k not in _KEYS})
    variable.set_metadata(**sharding)


def _variables(layer: MoE) -> Iterator[tuple[str, nnx.Variable]]:
    """Yields each variable of the routed experts, after the name of its field."""
    for name, node in vars(layer.experts).items():
        parts = vars(node).values() if isinstance(node, Codes) else [node]
        yield from ((name, part) for part in parts if isinstance(part, nnx.Variable))


def _names(parallel: ExpertParallel, name: str) -> Names:
    """Returns the names of the axes of the field `name` in a single layer."""
    logical = parallel.logical_axes
    spec: PartitionSpec = spec_from_roles(name, *logical) if logical else spec_for(parallel, name)
    return tuple(spec)


def _fitted(names: Names, spec: PartitionSpec, shape: tuple[int, ...], mesh: Mesh) -> Names:
    """Drops the name of each axis that does not divide over its devices, as scales may not."""
    cut = {i for i, axes in enumerate(meshes.fitted(spec, shape, mesh)) if axes != spec[i]}
    kept = [None if i in cut else name for i, name in enumerate(names[: len(shape)])]
    while kept and kept[-1] is None:
        kept.pop()
    return tuple(kept)


def _leading_names(variable: nnx.Variable, own: Names) -> Names | None:
    """Returns what precedes `own` in a variable's names, or `None` if they do not end with it."""
    names = tuple(variable.get_metadata("out_sharding", None) or ())
    start = len(names) - len(own)
    return names[:start] if start >= 0 and names[start:] == own else None
