"""Routing methods in which a token's experts depend on the rest of the batch."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.routing import steps
from jmoe.routing.capacity import expert_capacity
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import check_choice, check_count, check_flags, check_positive
from jmoe.utils.meshes import gathered
from jmoe.utils.tracing import standard_promotion


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sinkhorn(steps.BuiltIn):
    """Top-k routing that, in training, first evens out the batch by Sinkhorn iterations.

    `exp(logits)` is rescaled until all tokens have the same total, and all experts too. The
    rescaled values only choose the experts: the weights are the plain scores.

    Attributes:
      k: The number of experts for each token.
      iterations: How many times the tokens' totals, and then the experts' totals, are normalized.
      score, normalize: As in `TopK`.

    Example:
      >>> logits = np.float32([[5, 0], [1, 0]])  # Both tokens prefer expert 0.
      >>> jax.jit(jmoe.routing.Sinkhorn(k=1))(logits).expert_ids.tolist()
      [[0], [1]]
    """

    k: int = 1
    _: dataclasses.KW_ONLY
    iterations: int = 20
    score: Literal["softmax", "sigmoid", "sqrt_softplus"] = "sigmoid"
    normalize: bool = False

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_count("iterations", self.iterations)
        check_flags(self, "normalize")
        check_choice("score", self.score, steps.LOG_SCORES)

    @standard_promotion()
    def __call__(
        self,
        logits: jax.Array,
        *,
        mask: jax.Array | None = None,
        expert_ids: jax.Array | None = None,
        training: bool = True,
    ) -> Routing:
        """Chooses each token's experts and weights.

        Args:
          logits: The router's output, `[T, E]`.
          mask: `[T]`, true for the tokens that take part in the balancing.
          expert_ids: Recorded ids `[T, k]`, to use in place of the choice.
          training: Whether to balance. If not, each token takes its k highest logits.

        Returns:
          A `Routing` with ids and weights `[T, k]`.
        """
        logits = self._prepare(logits)
        ranking = lax.stop_gradient(logits)
        if training:
            usable = steps.usable_tokens(logits, mask)

            def balance(_: jax.Array, log_plan: jax.Array) -> jax.Array:
                log_plan = jax.nn.log_softmax(log_plan, axis=1)
                totals = jax.nn.logsumexp(jnp.where(usable, log_plan, -jnp.inf), axis=0)
                return jnp.where(usable, log_plan - totals, log_plan)

            ranking = lax.fori_loop(0, self.iterations, balance, ranking)
        ids = steps.replay(steps.best(ranking, self.k), expert_ids, logits.shape[1])
        return steps.weigh(steps.LOG_SCORES[self.score](logits), ids, normalize=self.normalize)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ExpertChoice(steps.BuiltIn):
    """The routing method in which each expert picks its tokens, so that the load is even.

    A token's scores are the softmax of its logits. Each expert picks the tokens that give it the
    highest scores, and those scores are the weights. Ties go to the earlier token, and a token may
    get no expert. The choice depends on later tokens too, so it does not suit autoregressive
    decoding.

    Attributes:
      max_per_token: The k of the routing. A token that more experts pick keeps only its best
        `max_per_token`, and the other experts get no replacement.
      capacity_factor: Each expert picks `ceil(capacity_factor * T / E)` of the T real tokens.

    Example:
      >>> logits = np.float32([[5, 0], [1, 0]])  # Both tokens prefer expert 0.
      >>> jax.jit(jmoe.routing.ExpertChoice(max_per_token=2))(logits).expert_ids.tolist()
      [[0, -1], [1, -1]]
    """

    max_per_token: int
    _: dataclasses.KW_ONLY
    capacity_factor: float = 1.0

    def __post_init__(self) -> None:
        check_count("max_per_token", self.max_per_token)
        check_positive("capacity_factor", self.capacity_factor)

    @standard_promotion()
    def __call__(
        self,
        logits: jax.Array,
        *,
        mask: jax.Array | None = None,
        expert_ids: jax.Array | None = None,
    ) -> Routing:
        """Lets each expert pick its tokens.

        Args:
          logits: The router's output, `[T, E]`.
          mask: `[T]`, true for the tokens that experts may pick.
          expert_ids: Recorded ids `[T, max_per_token]`, to use in place of the choice.

        Returns:
          A `Routing` with ids and weights `[T, max_per_token]`. Unused assignments have the id -1.
        """
        logits = self._prepare(logits)
        num_experts = logits.shape[1]
        usable = steps.usable_tokens(logits, mask)
        log_scores = jax.nn.log_softmax(logits)

        ranking = jnp.where(usable, lax.stop_gradient(log_scores), -jnp.inf)
        # `position[t, e]` is the number of tokens that expert e prefers to token t.
        position = jnp.argsort(jnp.argsort(-gathered(ranking), axis=0), axis=0)
        capacity = expert_capacity(self.capacity_factor, usable.sum(), num_experts)
        picked = usable & (position < capacity)
        ids = steps.best(jnp.where(picked, ranking, -jnp.inf), self.max_per_token)
        ids = jnp.where(steps.at_ids(picked, ids), ids, -1)
        return steps.weigh(log_scores, steps.replay(ids, expert_ids, num_experts), normalize=False)

    def _check(self, num_experts: int) -> None:
        if self.max_per_token > num_experts:
            raise ValueError(
                f"max_per_token={self.max_per_token} is more than the {num_experts} experts; "
                "lower it or raise num_experts"
            )
