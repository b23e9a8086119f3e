"""The routing methods and activations that only one or two families use.

Pickles of loaded layers name these classes and their fields.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jmoe.routing import TopK, steps
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import check_count, check_floats, check_positive
from jmoe.utils.tracing import standard_promotion


@dataclasses.dataclass(frozen=True)
class Rescaled:
    """A top-k router that normalizes its weights in a way that `TopK` cannot, for DBRX and LFM2.

    The weights `w [T, k]` of `top_k` become `scale * w / (epsilon + norm)`, where `norm` is the
    `p`-norm of each token's weights.
    """

    top_k: TopK
    p: float = 1.0
    epsilon: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_positive("p", self.p)
        check_positive("scale", self.scale)

    def __call__(
        self, logits: jax.Array, bias: jax.Array | None = None, expert_ids: jax.Array | None = None
    ) -> Routing:
        routing = self.top_k(logits, bias, expert_ids=expert_ids)
        norm = jnp.linalg.norm(routing.weights, self.p, axis=1, keepdims=True)
        weights = self.scale * routing.weights / (self.epsilon + norm)
        return dataclasses.replace(routing, weights=weights)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BiasedLogits(steps.BuiltIn):
    """A top-k router whose selection bias is added to the logits, and not to the scores.

    The weights are the sigmoids of the chosen logits, divided by their sum if `normalize` is set.
    """

    k: int
    normalize: bool = False

    def __post_init__(self) -> None:
        check_count("k", self.k)

    @standard_promotion()
    def __call__(
        self, logits: jax.Array, bias: jax.Array | None = None, expert_ids: jax.Array | None = None
    ) -> Routing:
        ranking = logits = self._prepare(logits)
        if bias is not None:
            check_floats("bias", bias, logits.shape[1:])
            ranking = logits + bias.astype(jnp.float32)
        chosen = steps.replay(steps.best(ranking, self.k), expert_ids, logits.shape[1])
        return steps.weigh(steps.LOG_SCORES["sigmoid"](logits), chosen, normalize=self.normalize)


@dataclasses.dataclass(frozen=True)
class SoftCappedSwiGLU:
    """The activation `cap(gate) * sigmoid(gate) * cap(up)`, where `cap(x) = c * tanh(x / c)`.

    Without an `up_cap`, `up` is left as it is.
    """

    gate_cap: float
    up_cap: float | None

    def __post_init__(self) -> None:
        check_positive("gate_cap", self.gate_cap)
        if self.up_cap is not None:
            check_positive("up_cap", self.up_cap)

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return _capped(gate, self.gate_cap) * jax.nn.sigmoid(gate) * _capped(up, self.up_cap)


def _capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


@dataclasses.dataclass(frozen=True)
class WithSkip:
    """A top-k router whose last choice is to skip the layer: a zero expert with the weight 0."""

    top_k: TopK

    def __call__(
        self, logits: jax.Array, bias: jax.Array | None = None, expert_ids: jax.Array | None = None
    ) -> Routing:
        routing = self.top_k(logits, bias, expert_ids=expert_ids)
        weights = jnp.where(routing.expert_ids == logits.shape[1] - 1, 0, routing.weights)
        return dataclasses.replace(routing, weights=weights)
