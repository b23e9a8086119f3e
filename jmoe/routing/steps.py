"""The steps that the built-in routing methods share: score, choose, replay and weigh."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.routing.protocol import Routing
from jmoe.utils.checks import check_array, check_expert_ids, check_floats, check_integers
from jmoe.utils.display import brief_repr
from jmoe.utils.equality import ComparedByState

_LARGEST_LOGIT = 1e38  # The difference of two such logits is still finite.
_EXCLUDED = -3e38


class BuiltIn(ComparedByState):
    """A method that can tell, before any call, whether it suits a number of experts."""

    __repr__ = brief_repr

    def _check(self, num_experts: int) -> None:
        k = getattr(self, "k", 0)
        if k > num_experts:
            raise ValueError(
                f"k={k} is more than the {num_experts} experts; lower k or raise num_experts"
            )

    def _prepare(self, logits: jax.Array) -> jax.Array:
        """Checks the logits, and returns them in float32 with infinities made finite."""
        check_floats("logits", logits, ("T", "E"))
        self._check(logits.shape[1])
        return bounded(logits)


def bounded(logits: jax.Array) -> jax.Array:
    """Logits in float32, within a range in which no softmax of them overflows."""
    return jnp.clip(jnp.asarray(logits, jnp.float32), -_LARGEST_LOGIT, _LARGEST_LOGIT)


def _log_sqrt_softplus(logits: jax.Array) -> jax.Array:
    # Far below zero softplus(l) is exp(l), which underflows long before its logarithm does.
    low = logits < -20
    return 0.5 * jnp.where(low, logits, jnp.log(jax.nn.softplus(jnp.where(low, 0, logits))))


# Scores are kept as logarithms, so that normalizing is a softmax. Dividing by a sum would need an
# epsilon, and the gradient of that division overflows when all of a token's scores are tiny.
LOG_SCORES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.log_softmax,
    "sigmoid": jax.nn.log_sigmoid,
    "sqrt_softplus": _log_sqrt_softplus,
}


def best(values: jax.Array, k: int) -> jax.Array:
    """The indices of the k largest values along the last axis. Ties go to the lower index."""
    values = lax.stop_gradient(values)
    return lax.top_k(jnp.where(values == 0, 0, values), k)[1]  # top_k ranks +0 above -0.


def usable_tokens(logits: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`[T, 1]`: the tokens that may influence others, being real and free of NaN."""
    usable = ~jnp.isnan(logits).any(axis=1)
    if mask is not None:
        check_array("mask", mask, (len(logits),))
        usable &= mask.astype(bool)
    return usable[:, None]


def in_range(expert_ids: jax.Array, num_experts: int) -> jax.Array:
    """The ids as int32, with -1 for any that names no expert."""
    ids = _at_least_32_bits(expert_ids)
    return jnp.where((ids >= 0) & (ids < num_experts), ids.astype(jnp.int32), -1)


def _at_least_32_bits(ids: jax.Array) -> jax.Array:
    """Narrow ids cannot be compared with every count, and wide ones would wrap if narrowed."""
    return jnp.asarray(ids, jnp.int32 if ids.dtype.itemsize < 4 else None)


def replay(chosen: jax.Array, recorded: jax.Array | None, num_experts: int) -> jax.Array:
    """The recorded ids, except for tokens whose record is all -1, which keep the chosen ones."""
    if recorded is None:
        return chosen
    check_integers("expert_ids", recorded, chosen.shape)
    check_expert_ids("expert_ids", recorded, num_experts)
    return jnp.where(has_record(recorded), in_range(recorded, num_experts), chosen)


def has_record(recorded: jax.Array) -> jax.Array:
    """`[T, 1]`: the tokens whose routing is replayed."""
    ids = _at_least_32_bits(recorded)
    return jnp.any((ids >= 0) | (ids + 1 != 0), axis=1, keepdims=True)


def at_ids(values: jax.Array, expert_ids: jax.Array) -> jax.Array:
    """`values[t, expert_ids[t, j]]`. An empty slot reads expert 0."""
    return jnp.take_along_axis(values, jnp.maximum(expert_ids, 0), axis=1)


def softmax_over(logits: jax.Array, included: jax.Array) -> jax.Array:
    """The softmax of the included entries of each row. Finite even if there are none."""
    return jax.nn.softmax(jnp.where(included, logits, _EXCLUDED))


def weigh(
    log_scores: jax.Array,
    expert_ids: jax.Array,
    *,
    normalize: bool,
    scale: float = 1.0,
    weigh_inputs: bool = False,
) -> Routing:
    """The routing whose weights are the scores at `expert_ids`."""
    filled, chosen = expert_ids >= 0, at_ids(log_scores, expert_ids)
    weights = softmax_over(chosen, filled) if normalize else jnp.exp(chosen)
    return Routing(
        expert_ids,
        jnp.where(filled, scale * weights, 0),
        probabilities=jax.nn.softmax(log_scores),
        weigh_inputs=weigh_inputs,
    )
