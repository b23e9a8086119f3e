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
from jmoe.utils.tracing import standard_promotion


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sinkhorn(steps.BuiltIn):
    """Top-k routing that, in training, first evens the batch out by Sinkhorn iterations.

    `exp(logits)` is rescaled until every token, and every expert, has the same total. That decides
    the experts only: the weights are the plain scores.

    Attributes:
      k: Experts for each token.
      iterations: How many times tokens and then experts are normalized.
      score, normalize: As in `TopK`.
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
        """Routes `logits [T, E]`.

        Args:
          logits: The router's output.
          mask: `[T]`, true for the tokens that take part in the balancing.
          expert_ids: Recorded ids `[T, k]`, to use in place of the choice.
          training: Whether to balance. If not, each token takes its highest logits.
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
    """Each expert picks the tokens with the highest softmax for it, which is also the weight.

    Ties go to the earlier token. A token may get no expert. The choice looks at later tokens too,
    so it does not suit autoregressive decoding.

    Attributes:
      max_per_token: A token that more experts pick keeps its best ones, and the others go without.
        It is the k of the routing.
      capacity_factor: Each expert picks `ceil(capacity_factor * T / E)` of the T real tokens.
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
        """Routes `logits [T, E]`.

        Args:
          logits: The router's output.
          mask: `[T]`, true for the tokens that experts may pick.
          expert_ids: Recorded ids `[T, max_per_token]`, to use in place of the choice.
        """
        logits = self._prepare(logits)
        num_experts = logits.shape[1]
        usable = steps.usable_tokens(logits, mask)
        log_scores = jax.nn.log_softmax(logits)

        ranking = jnp.where(usable, lax.stop_gradient(log_scores), -jnp.inf)
        places = jnp.argsort(jnp.argsort(-ranking, axis=0), axis=0)
        picked = usable & (
            places < expert_capacity(self.capacity_factor, usable.sum(), num_experts)
        )
        ids = steps.best(jnp.where(picked, ranking, -jnp.inf), self.max_per_token)
        ids = jnp.where(steps.at_ids(picked, ids), ids, -1)
        return steps.weigh(log_scores, steps.replay(ids, expert_ids, num_experts), normalize=False)

    def _check(self, num_experts: int) -> None:
        if self.max_per_token > num_experts:
            raise ValueError(
                f"max_per_token={self.max_per_token} is more than the {num_experts} experts; "
                "lower it or raise num_experts"
            )
