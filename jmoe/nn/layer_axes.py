"""Tells from a stack's shapes which of its axes count layers.

`nnx.vmap` can stack layers on any axis, and records nothing about its choice. MaxText uses axis 1.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from jmoe.config import num_choices, routed_size, router_shape
from jmoe.nn.parts import read_weights

if TYPE_CHECKING:  # The layer's module imports this one.
    from jmoe.nn.layer import MoE

_REMEDY = "call this under an nnx.vmap over the layers' axis"


def stack_shape(layer: MoE) -> tuple[int, ...]:
    """Returns the leading axes of a stack, or `()` for one layer. It refuses any other stack."""
    if not is_leading(layer):
        raise ValueError(
            f"the router has shape {list(layer.router.weight.shape)}, so the layers are not "
            "stacked on leading axes; move the layers' axis to the front of every array"
        )
    return layer.router.weight.shape[:-2]


def check_matrices_last(layer: MoE) -> None:
    """Requires that no axis of layers lies between or after the two axes of an expert's matrix."""
    weights, hidden_size = read_weights(layer.experts), routed_size(layer.config)
    up, down = weights.up.shape, weights.down.shape
    if len(up) > 3 and (up[-1], down[-2]) != (hidden_size, hidden_size):
        raise ValueError(
            f"the experts have shape {list(up)}, so layers are stacked inside their matrices; "
            + _REMEDY
        )


def expert_axis(layer: MoE, shape: tuple[int, ...]) -> int:
    """Returns the axis that counts experts, in the `shape` of a stack's selection bias."""
    axes = [axis for axis, size in enumerate(shape) if size == num_choices(layer.config)]
    if len(axes) == 1:
        return axes[0]
    if not is_leading(layer):
        if len(shape) == 2:
            return 0
        raise ValueError(f"more than one axis of {list(shape)} could count experts; {_REMEDY}")
    if layer.shared is None and read_weights(layer.experts).up.shape[:-2] == shape:
        warnings.warn(
            f"a stack of {list(shape)} has as many layers as experts, so its shapes do not show "
            f"which axis is which, and the layers are taken to come first; {_REMEDY}",
            stacklevel=4,
        )
    return len(shape) - 1


def is_leading(layer: MoE) -> bool:
    """Returns whether the axes of layers, if there are any, come first in every array."""
    config, router = layer.config, layer.router.weight.shape
    if len(router) == 2:
        return True
    stacks = {read_weights(part).up.shape[:-3] for part in layer._parts()}
    return router[-2:] == router_shape(config) and stacks == {router[:-2]}
