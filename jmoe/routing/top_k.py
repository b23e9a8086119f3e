"""Token-choice top-k routing, which nearly every published model uses."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.pallas_kernels import glue
from jmoe.routing import steps
from jmoe.routing.protocol import Routing
from jmoe.routing.ranking import top_k
from jmoe.utils.checks import check_choice, check_count, check_flags, check_floats, check_positive
from jmoe.utils.tracing import standard_promotion


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TopK(steps.BuiltIn):
    """The routing method that sends each token to the k experts with the highest scores.

    Ties go to the expert with the lower id.

    Attributes:
      k: The number of experts for each token.
      score: The function from logits to scores: `"softmax"` over all experts, `"sigmoid"` or
        `"sqrt_softplus"`.
      normalize: Whether the k chosen scores are divided by their sum to give the weights.
      scale: Multiplies the weights after normalizing. It does not apply to a shared expert.
      num_groups: The number of equal groups of consecutive experts, for group-limited routing as in
        DeepSeek-V2 and V3.
      top_groups: The number of best groups from which a token may choose. `None` allows all groups.
      group_score: What ranks a group: its best score, `"max"`, or the sum of its best two,
        `"top2"`.
      soft_cap: If set, the logits first become `soft_cap * tanh(logits / soft_cap)`.
      weigh_inputs: Whether a weight multiplies the expert's input instead of its output, as in
        Llama 4.

    Example:
      >>> routing = jmoe.routing.TopK(k=2)(np.log(np.float32([[1, 6, 1, 2]])))
      >>> print(routing.expert_ids, routing.weights.round(2))
      [[1 3]] [[0.75 0.25]]
    """

    k: int
    _: dataclasses.KW_ONLY
    score: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int | None = None
    group_score: Literal["max", "top2"] = "max"
    soft_cap: float | None = None
    weigh_inputs: bool = False

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_flags(self, "normalize", "weigh_inputs")
        check_choice("score", self.score, steps.LOG_SCORES)
        check_positive("scale", self.scale)
        check_count("num_groups", self.num_groups)
        check_choice("group_score", self.group_score, ("max", "top2"))
        if self.soft_cap is not None:
            check_positive("soft_cap", self.soft_cap)
        if self.top_groups is not None:
            check_count("top_groups", self.top_groups)
            if self.top_groups > self.num_groups:
                raise ValueError(
                    f"top_groups={self.top_groups} is more than num_groups={self.num_groups}; "
                    "lower top_groups or raise num_groups"
                )

    @standard_promotion()
    def __call__(
        self,
        logits: jax.Array,
        bias: jax.Array | None = None,
        *,
        expert_ids: jax.Array | None = None,
    ) -> Routing:
        """Chooses each token's experts and weights.

        Args:
          logits: The router's output, `[T, E]`.
          bias: The selection bias `[E]`, which is added to the scores to choose the experts and the
            groups. It never enters a weight.
          expert_ids: Recorded ids `[T, k]`, to use in place of the choice.

        Returns:
          A `Routing` with ids and weights `[T, k]`.
        """
        logits = self._prepare(logits)
        num_experts = logits.shape[1]
        ranking, log_scores, by_group = self._scores(self._capped(logits), bias)
        if by_group is not None:
            ranking = jnp.where(self._in_best_groups(by_group), ranking, -jnp.inf)
        return steps.weigh(
            log_scores,
            steps.replay(steps.best(ranking, self.k), expert_ids, num_experts),
            normalize=self.normalize,
            scale=self.scale,
            weigh_inputs=self.weigh_inputs,
        )

    def _capped(self, logits: jax.Array) -> jax.Array:
        return logits if self.soft_cap is None else self.soft_cap * jnp.tanh(logits / self.soft_cap)

    def _scores(self, logits: jax.Array, bias: jax.Array | None) -> glue.Scores[jax.Array]:
        """Returns what ranks the experts and the groups, and what weighs the experts."""
        log_scores = steps.LOG_SCORES[self.score](logits)
        scores = jnp.exp(log_scores)
        # The logits have the order of the scores, and stay distinct where the scores saturate.
        ranking = logits
        if bias is not None:
            check_floats("bias", bias, logits.shape[1:])
            ranking = scores = scores + bias.astype(jnp.float32)
        by_group = ranking if self.group_score == "max" else scores
        return glue.Scores(
            ranking, log_scores, by_group if self._kept_groups < self.num_groups else None
        )

    def _for_kernel(
        self, logits: jax.Array, bias: jax.Array | None
    ) -> tuple[glue.TopK, glue.Scores[jax.Array]]:
        """Returns the arguments of a kernel that routes as this method does.

        A softmax that normalizing would undo is left out. The kernel can then often read the logits
        as they are, with no launch to prepare them.
        """
        capped = self._capped(steps.bounded(logits))
        scores, limit = self._scores(capped, bias), None
        if self.score == "softmax" and self.normalize:
            scores = scores._replace(log_scores=capped)
            if bias is None and self.soft_cap is None and scores.by_group is None:
                scores, limit = glue.Scores(logits, logits, None), steps.LARGEST_LOGIT
        rule = glue.TopK(
            k=self.k,
            normalize=self.normalize,
            scale=self.scale,
            num_groups=self.num_groups,
            top_groups=self._kept_groups,
            group_leaders=self._group_leaders,
            limit=limit,
        )
        return rule, scores

    @property
    def _group_leaders(self) -> int:
        return 1 if self.group_score == "max" else 2

    @property
    def _kept_groups(self) -> int:
        return self.top_groups or self.num_groups

    def _in_best_groups(self, scores: jax.Array) -> jax.Array:
        """Returns bool `[T, E]`, true for the experts in each token's best groups."""
        size = scores.shape[1] // self.num_groups
        groups = lax.stop_gradient(scores).reshape(len(scores), self.num_groups, size)
        leaders = top_k(groups, self._group_leaders)[0]
        kept = steps.best(leaders.sum(axis=-1), self._kept_groups)
        return jnp.any(kept[..., None] == jnp.arange(scores.shape[1]) // size, axis=1)

    def _check(self, num_experts: int) -> None:
        super()._check(num_experts)
        size, rest = divmod(num_experts, self.num_groups)
        if rest:
            raise ValueError(
                f"num_groups={self.num_groups} does not divide the {num_experts} experts; "
                "choose a divisor"
            )
        if self._kept_groups * size < self.k:
            raise ValueError(
                f"top_groups={self._kept_groups} groups of {size} experts cannot supply "
                f"k={self.k}; raise top_groups to {-(-self.k // size)} or lower k"
            )
        if self.group_score == "top2" and size < 2 and self._kept_groups < self.num_groups:
            raise ValueError(
                f"group_score='top2' needs two experts in a group, but num_groups="
                f"{self.num_groups} leaves one; use group_score='max' or fewer groups"
            )
