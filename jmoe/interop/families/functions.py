"""The routing methods and activations that only one or two families use.

Pickles of loaded layers name these classes and their fields.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jmoe.routing import TopK
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import check_positive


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
