"""The dense steps around the experts: latent projections, norms and the output's bias.

Each function returns its argument unchanged if the config has no such step.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.config import MoEConfig, norm_at
from jmoe.norms import Norm, Place
from jmoe.ops.parameters import Parameters


def project(x: jax.Array, w: jax.Array) -> jax.Array:
    """Returns `x @ w.T` in float32, without a float32 copy of `x` for the backward pass to keep."""
    return lax.dot_general(
        x,
        w,
        (((x.ndim - 1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )


def normalized(
    config: MoEConfig,
    parameters: Parameters,
    place: Place,
    x: jax.Array,
    expert_ids: jax.Array | None = None,
) -> jax.Array:
    """Applies the norm at `place`. One with a weight for each expert needs the rows' ids."""
    if (norm := norm_at(config, place)) is None:
        return x
    return _rms_norm(norm, x, parameters.extras[f"norms.{place}"], expert_ids)


@functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
def _rms_norm(
    norm: Norm, x: jax.Array, weight: jax.Array, expert_ids: jax.Array | None
) -> jax.Array:
    x, weight = x.astype(jnp.float32), weight.astype(jnp.float32) + norm.offset
    if norm.per_expert and expert_ids is not None:
        weight = weight.at[expert_ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    weight = jnp.broadcast_to(weight, x.shape)
    x = x * weight if norm.weigh_first else x
    # The derivative of `rsqrt` would overflow at a row of zeros, under a tiny epsilon.
    x /= jnp.sqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + norm.epsilon)
    return x if norm.weigh_first else x * weight


@jax.named_scope("routed_input")
def routed_input(
    config: MoEConfig, parameters: Parameters, x: jax.Array, dtype: np.dtype
) -> jax.Array:
    """Returns what the routed experts read of the tokens `x [T, H]`."""
    if config.latent_size:
        x = project(x.astype(dtype), parameters.extras["latent_in"].astype(dtype))
    return normalized(config, parameters, "routed_input", x)


@jax.named_scope("routed_output")
def routed_output(
    config: MoEConfig, parameters: Parameters, y: jax.Array, dtype: np.dtype
) -> jax.Array:
    """Returns the routed experts' part `[T, H]` of the output, given their weighted sum."""
    y = normalized(config, parameters, "routed_output", y)
    if config.latent_size:
        y = project(y.astype(dtype), parameters.extras["latent_out"].astype(dtype))
    return y


def output(config: MoEConfig, parameters: Parameters, y: jax.Array) -> jax.Array:
    """Returns the layer's output, given the float32 sum `[T, H]` of all experts."""
    if config.output_bias:
        y += parameters.extras["output_bias"].astype(jnp.float32)[None]
    return normalized(config, parameters, "output", y)
