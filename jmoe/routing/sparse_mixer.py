"""SparseMixer routing, as Phi-3.5-MoE has it."""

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
    """Picks one expert in each of k rounds, among those whose logits are close to the best left.

    A pick's weight is its softmax among those candidates, so the weights do not sum to 1. In
    training the pick is sampled, and the weight's gradient is SparseMixer's estimator.

    Attributes:
      k: Experts for each token.
      epsilon: A candidate's logit is within a relative `2 * epsilon` of the best. It matters in
        evaluation too. transformers calls it `router_jitter_noise`.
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
        """Routes `logits [T, E]`.

        Args:
          logits: The router's output.
          expert_ids: Recorded ids `[T, k]`. They are candidates whatever their logits, and their
            weights are those of evaluation.
          key: A random key to train with, or `None` to pick the best.
        """
        logits = self._prepare(logits)
        num_tokens, num_experts = logits.shape
        recorded = steps.replay(jnp.full((num_tokens, self.k), -1), expert_ids, num_experts)
        replayed = steps.has_record(recorded if expert_ids is None else expert_ids)

        left = jnp.ones(logits.shape, bool)
        picks, weights = [], []
        for j in range(self.k):
            candidates = self._candidates(lax.stop_gradient(logits), left)
            ranking = jnp.where(candidates, logits, -jnp.inf)
            pick = leader = steps.best(ranking, 1)
            if key is not None:
                key, pick_key, step_key = jax.random.split(key, 3)
                pick = steps.best(ranking + jax.random.gumbel(pick_key, logits.shape), 1)
            pick = jnp.where(replayed, recorded[:, j : j + 1], pick)
            picked = pick == jnp.arange(num_experts)
            weight = steps.at_ids(steps.softmax_over(logits, candidates | picked), pick)
            if key is not None:
                # Heun's third-order rule: a pick other than the best counts a third, three times
                # in four. The gradient stays that of the whole weight.
                damped = (pick != leader) & ~replayed
                damped &= jax.random.bernoulli(step_key, 0.75, pick.shape)
                weight -= lax.stop_gradient(jnp.where(damped, weight * (2 / 3), 0))
            left &= ~picked
            picks.append(pick)
            weights.append(jnp.where(pick >= 0, weight, 0))
        return Routing(jnp.concatenate(picks, axis=1), jnp.concatenate(weights, axis=1))

    def _candidates(self, logits: jax.Array, left: jax.Array) -> jax.Array:
        top = jnp.max(logits, axis=1, where=left, initial=-jnp.inf, keepdims=True)
        too_far = top - logits > 2 * self.epsilon * jnp.maximum(jnp.abs(logits), top)
        return left & ~too_far
