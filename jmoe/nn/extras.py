"""The variables outside the experts that only some layers have, such as norms and projections.

`jmoe.config.extra_shapes` lists them. A layer has no attribute for those that its config lacks, so
the states and the pickles of other layers do not change when the list grows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
from flax import nnx

from jmoe.config import extra_shapes
from jmoe.nn.parts import ParamFactory

if TYPE_CHECKING:  # The layer's module imports this one.
    from jmoe.nn.layer import MoE


class Norms(nnx.Module):
    """The weights of a layer's norms, each under the name of its place."""


def create(layer: MoE, factory: ParamFactory) -> None:
    """Gives a new layer the variables that its config calls for."""
    offsets = {f"norms.{norm.place}": norm.offset for norm in layer.config.norms}
    if offsets:
        layer.norms = Norms()
    for path, shape in extra_shapes(layer.config).items():
        if path in offsets or path.endswith("scale"):
            array = factory.full(shape, 1 - offsets.get(path, 0))
        elif path.endswith("bias"):
            array = factory.zeros(*shape)
        else:
            array = factory.matrices(shape[0], shape[1])[0]
        setattr(*_owner(layer, path), nnx.Param(array))


def variable_at(layer: MoE, path: str) -> nnx.Variable:
    """Returns the variable at a path outside the experts, such as "router.weight"."""
    if (variable := getattr(*_owner(layer, path), None)) is None:
        raise ValueError(
            f"the layer's config calls for {path}, which the layer lacks; make a new layer from "
            "that config"
        )
    return variable


def read(layer: MoE) -> dict[str, jax.Array]:
    """Returns the values of the variables, by path."""
    return {path: variable_at(layer, path).get_value() for path in extra_shapes(layer.config)}


def _owner(layer: MoE, path: str) -> tuple[object, str]:
    module, _, name = path.rpartition(".")
    return getattr(layer, module) if module else layer, name
