"""Loss-free balancing, which moves the selection bias against each expert's load."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.nn.layer_axes import expert_axis
from jmoe.utils.checks import check_array, check_positive, known_values
from jmoe.utils.tracing import standard_promotion

if TYPE_CHECKING:  # The layer's module imports this one.
    from jmoe.nn.layer import MoE


def update(layer: MoE, expert_load: jax.Array, rate: float) -> None:
    """Implements `MoE.update_selection_bias`, which describes the arguments."""
    if (bias := layer.router.selection_bias) is None:
        raise ValueError("this layer has no selection bias; set selection_bias=True in its config")
    check_array("expert_load", expert_load, bias.shape)
    if (known := known_values(rate)) is not None:
        check_positive("rate", known.item(), or_zero=True)
    # Reading a load would wait for its step, and integers need no check.
    is_float = jnp.issubdtype(expert_load.dtype, jnp.floating)
    counts = known_values(expert_load) if is_float else None
    if counts is not None and not np.isfinite(counts).all():
        raise ValueError(f"expert_load={counts} is not finite; pass a step's stats.expert_load")
    axis = expert_axis(layer, bias.shape)
    with jax.transfer_guard("allow"), jax.disable_jit(False):  # The rate is on the host.
        bias.set_value(_balanced(bias.get_value(), expert_load, rate, axis))


@functools.partial(jax.jit, static_argnums=3)
@standard_promotion()
def _balanced(bias: jax.Array, expert_load: jax.Array, rate: float, axis: int) -> jax.Array:
    """Returns the selection bias after one step of `MoE.update_selection_bias`."""
    # The sum is compared with E * load, since a rounded mean would move an even load's bias.
    load = jnp.asarray(expert_load, jnp.float32)
    direction = jnp.sign(load.sum(axis=axis, keepdims=True) - load.shape[axis] * load)
    return bias + jnp.where(jnp.isfinite(load).all(), jnp.asarray(rate, jnp.float32) * direction, 0)
