"""SparseMixer routing, which Phi-3.5-MoE uses."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.routing import steps
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import check_count, check_positive
from jmoe.utils.tracing import standard_promotion


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseMixer(steps.BuiltIn):
    """The routing method of Phi-3.5-MoE, which picks one expert in each of k rounds.

    A round's candidates are the remaining experts whose logits are close to the best remaining
    logit. The weight of a pick is its softmax among those candidates, so a token's weights do not
    sum to 1. In training the pick is sampled, and the weight's gradient is SparseMixer's estimator.

    Attributes:
      k: The number of experts for each token.
      epsilon: A candidate's logit is within a relative distance of `2 * epsilon` of the best. This
        applies in evaluation too. transformers calls it `router_jitter_noise`.

    Example:
      >>> routing = jax.jit(jmoe.routing.SparseMixer(k=2))(np.float32([[3, 0, 3, 1]]))
      >>> print(routing.expert_ids, routing.weights)
      [[0 2]] [[0.5 1. ]]
    """

    k: int = 2
    _: dataclasses.KW_ONLY
    epsilon: float = 0.01

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_positive("epsilon", self.epsilon, or_zero=True)

    @standard_promotion()
    def __call__(
        self,
        logits: jax.Array,
        *,
        expert_ids: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> Routing:
        """Chooses each token's experts and weights.

        Args:
          logits: The router's output, `[T, E]`.
          expert_ids: Recorded ids `[T, k]`, to use in place of the picks. A recorded expert counts
            as a candidate whatever its logit, and gets the weight that it would have in evaluation.
          key: A random key to sample with in training, or `None` to pick the best candidate.

        Returns:
          A `Routing` with ids and weights `[T, k]`.
        """
        logits = self._prepare(logits)
        num_tokens, num_experts = logits.shape
        recorded = steps.replay(jnp.full((num_tokens, self.k), -1), expert_ids, num_experts)
        replayed = steps.has_record(recorded if expert_ids is None else expert_ids)

        remaining = jnp.ones(logits.shape, bool)
        picks, weights = [], []
        for j in range(self.k):
            candidates = self._candidates(lax.stop_gradient(logits), remaining)
            ranking = jnp.where(candidates, logits, -jnp.inf)
            pick = leader = steps.best(ranking, 1)
            if key is not None:
                key, pick_key, step_key = jax.random.split(key, 3)
                pick = steps.best(ranking + jax.random.gumbel(pick_key, logits.shape), 1)
            pick = jnp.where(replayed, recorded[:, j : j + 1], pick)
            picked = pick == jnp.arange(num_experts)
            weight = steps.at_ids(steps.softmax_over(logits, candidates | picked), pick)
            if key is not None:
                # Heun's third-order rule: with a probability of 3/4, a pick other than the best
                # keeps a third of its weight. Its gradient remains that of the whole weight.
                damped = (pick != leader) & ~replayed
                damped &= jax.random.bernoulli(step_key, 0.75, pick.shape)
                weight -= lax.stop_gradient(jnp.where(damped, weight * (2 / 3), 0))
            remaining &= ~picked
            picks.append(pick)
            weights.append(jnp.where(pick >= 0, weight, 0))
        return Routing(jnp.concatenate(picks, axis=1), jnp.concatenate(weights, axis=1))

    def _candidates(self, logits: jax.Array, remaining: jax.Array) -> jax.Array:
        """Returns bool `[T, E]`, true for the remaining experts that are close to the best one."""
        top = jnp.max(logits, axis=1, where=remaining, initial=-jnp.inf, keepdims=True)
        too_far = top - logits > 2 * self.epsilon * jnp.maximum(jnp.abs(logits), top)
        return remaining & ~too_far
