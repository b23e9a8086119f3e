"""The base class of the built-in routing methods, and the steps that they share.

A method's `__call__` usually takes these steps in order: `BuiltIn._prepare` checks the logits,
`LOG_SCORES` scores them, `best` chooses experts, `replay` puts recorded ids in place of the choice,
and `weigh` builds the `Routing`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.routing.gradient_check import watch_logits
from jmoe.routing.protocol import Routing
from jmoe.routing.ranking import top_k
from jmoe.utils import remat
from jmoe.utils.checks import check_array, check_expert_ids, check_floats, check_integers
from jmoe.utils.display import brief_repr
from jmoe.utils.equality import ComparedByState

LARGEST_LOGIT = 1e38  # The difference of two such logits is still finite.
_EXCLUDED = -3e38  # Below every logit. With -inf, a row that is all excluded would give NaN.


class BuiltIn(ComparedByState):
    """The base class of the built-in routing methods.

    Declare a subclass with `@dataclasses.dataclass(frozen=True, eq=False, repr=False)`, so that it
    keeps this class's comparison and its short repr.
    """

    __repr__ = brief_repr

    def _check(self, num_experts: int) -> None:
        """Requires settings that suit `num_experts`. `MoEConfig` calls this before any routing."""
        k = getattr(self, "k", 0)
        if k > num_experts:
            raise ValueError(
                f"k={k} is more than the {num_experts} experts; lower k or raise num_experts"
            )

    def _prepare(self, logits: jax.Array) -> jax.Array:
        """Checks the logits `[T, E]`, and returns them in float32, clipped by `bounded`."""
        check_floats("logits", logits, ("T", "E"))
        self._check(logits.shape[1])
        return bounded(logits)


def bounded(logits: jax.Array) -> jax.Array:
    """Returns the logits in float32, clipped to a range in which their softmax cannot overflow."""
    return jnp.clip(jnp.asarray(logits, jnp.float32), -LARGEST_LOGIT, LARGEST_LOGIT)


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
    """Returns the indices of the k largest values along the last axis, ties to the lower index."""
    values = lax.stop_gradient(values)
    return top_k(jnp.where(values == 0, 0, values), k)[1]  # top_k ranks +0 above -0.


def usable_tokens(logits: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Returns bool `[T, 1]`, true for the tokens that may affect others: real and without NaN."""
    usable = ~jnp.isnan(logits).any(axis=1)
    if mask is not None:
        check_array("mask", mask, (len(logits),))
        usable &= mask.astype(bool)
    return usable[:, None]


def in_range(expert_ids: jax.Array, num_experts: int) -> jax.Array:
    """Returns the ids as int32, with -1 in place of any id outside `0..num_experts-1`."""
    ids = _at_least_32_bits(expert_ids)
    return jnp.where((ids >= 0) & (ids < num_experts), ids.astype(jnp.int32), -1)


def _at_least_32_bits(ids: jax.Array) -> jax.Array:
    """Upcasts 8- and 16-bit ids, whose dtype may not hold the number of experts.

    64-bit ids stay as they are, because a downcast could wrap an invalid id into range.
    """
    return jnp.asarray(ids, jnp.int32 if ids.dtype.itemsize < 4 else None)


def replay(chosen: jax.Array, recorded: jax.Array | None, num_experts: int) -> jax.Array:
    """Replaces the chosen ids `[T, k]` by the recorded ids `[T, k]`, if there are any.

    A token whose recorded ids are all -1 keeps its chosen ids.
    """
    if recorded is None:
        return chosen
    check_integers("expert_ids", recorded, chosen.shape)
    check_expert_ids("expert_ids", recorded, num_experts)
    return jnp.where(has_record(recorded), in_range(recorded, num_experts), chosen)


def has_record(recorded: jax.Array) -> jax.Array:
    """Returns bool `[T, 1]`, true for the tokens that have a recorded id other than -1."""
    ids = _at_least_32_bits(recorded)
    # `ids != -1` would not do, because the ids may be unsigned.
    return jnp.any((ids >= 0) | (ids + 1 != 0), axis=1, keepdims=True)


def at_ids(values: jax.Array, expert_ids: jax.Array) -> jax.Array:
    """Gathers `values[t, expert_ids[t, j]]` as `[T, k]`. An empty assignment reads expert 0."""
    return jnp.take_along_axis(values, jnp.maximum(expert_ids, 0), axis=1)


def softmax_over(logits: jax.Array, included: jax.Array) -> jax.Array:
    """Returns the softmax of each row's `included` entries. It is finite even if there are none."""
    return jax.nn.softmax(jnp.where(included, logits, _EXCLUDED))


def weigh(
    log_scores: jax.Array,
    expert_ids: jax.Array,
    *,
    normalize: bool,
    scale: float = 1.0,
    weigh_inputs: bool = False,
) -> Routing:
    """Builds the `Routing` whose weights are the scores of the chosen experts.

    Args:
      log_scores: The logarithms of all experts' scores, `[T, E]`.
      expert_ids: The chosen experts, `[T, k]`. An empty assignment gets the weight 0.
      normalize: Whether to divide each token's weights by their sum.
      scale: Multiplies the weights, after normalizing.
      weigh_inputs: As in `Routing`.
    """
    if normalize and expert_ids.shape[1] == 1:
        log_scores = watch_logits(log_scores)
    expert_ids = remat.named(expert_ids, remat.ROUTING)
    is_assigned, chosen = expert_ids >= 0, at_ids(log_scores, expert_ids)
    weights = softmax_over(chosen, is_assigned) if normalize else jnp.exp(chosen)
    return Routing(
        expert_ids,
        jnp.where(is_assigned, scale * weights, 0),
        probabilities=jax.nn.softmax(log_scores),
        weigh_inputs=weigh_inputs,
    )
