"""`Norm`, which describes an RMS norm at one place within a layer."""

import dataclasses
from typing import Literal, get_args

from jmoe.utils.checks import check_choice, check_flags, check_positive
from jmoe.utils.display import brief_repr

Place = Literal[
    "router_input", "routed_input", "expert_output", "routed_output", "shared_output", "output"
]
PLACES: tuple[Place, ...] = get_args(Place)


@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMS norm within a layer, for `MoEConfig.norms`.

    It computes `x / sqrt(mean(x**2) + epsilon) * (offset + weight)` in float32. The layer learns
    the weight as `layer.norms.<place>`, which starts at `1 - offset`.

    Attributes:
      place: What it normalizes. `"router_input"` is what the router reads. `"routed_input"` is what
        the routed experts read, after any latent projection. `"expert_output"` is each routed
        expert's output, before its routing weight. `"routed_output"` is the routed experts' sum,
        before any latent projection. `"shared_output"` is the shared expert's output, after its
        weights. `"output"` is the layer's output.
      epsilon: Is added to the mean square.
      offset: Is added to the weight. It is 1 for a weight that is centred on zero.
      weigh_first: Whether the weight multiplies `x` before it is normalized, and not after.
      per_expert: Whether each expert has a weight of its own. Only `"expert_output"` takes it.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2),
      ...     norms=(jmoe.Norm("expert_output", per_expert=True),),
      ... )
      >>> jmoe.MoE(config, rngs=nnx.Rngs(0)).norms.expert_output.shape
      (4, 16)
    """

    place: Place
    _: dataclasses.KW_ONLY
    epsilon: float = 1e-6
    offset: float = 0.0
    weigh_first: bool = False
    per_expert: bool = False

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        check_choice("place", self.place, PLACES)
        check_positive("epsilon", self.epsilon)
        check_positive("offset", self.offset, or_zero=True)
        check_flags(self, "weigh_first", "per_expert")
        if self.per_expert and self.place != "expert_output":
            raise ValueError(
                f"per_expert=True applies to 'expert_output', not to {self.place!r}; leave it out"
            )
