"""What an MoE block computes."""

import dataclasses
from collections.abc import Hashable

from jmoe.activations import Activation, as_function
from jmoe.routing.protocol import RoutingMethod, check_takes
from jmoe.routing.steps import BuiltIn
from jmoe.utils.checks import check_count, check_flags, check_positive
from jmoe.utils.display import brief_repr


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """An MoE block as a checkpoint defines it. How it runs is chosen on `MoE`.

    Attributes:
      hidden_size: H, the width of a token.
      intermediate_size: I, the width inside an expert.
      num_experts: E, the number of routed experts that have weights.
      routing: A method from `jmoe.routing`, or any function from logits to a `Routing`.
      activation: A name, a `GLU`, or an elementwise function of `(gate, up)` or of `(up)`.
      expert_bias: Whether each matrix of an expert, routed or shared, has a bias.
      router_bias: Whether the router adds a learned bias to its logits.
      selection_bias: Whether there is a bias that steers the choice of experts and not their
        weights, for loss-free balancing.
      shared_intermediate_size: The width of an expert that every token passes, or 0 for none.
        Several shared experts are one with the sum of their widths.
      shared_gate: Whether the shared expert's output is multiplied by a learned sigmoid gate.
      num_zero_experts: How many further experts, with ids from E on, return their input.
      capacity_factor: If set, an expert takes at most this multiple of an even share of the filled
        slots, rounded up. Later tokens' slots are dropped, and counted in `stats.dropped`.
      input_jitter: In training, the router sees its input times uniform noise within this distance
        of 1. The experts see it unchanged.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    routing: RoutingMethod
    activation: Activation = "swiglu"
    expert_bias: bool = False
    router_bias: bool = False
    selection_bias: bool = False
    shared_intermediate_size: int = 0
    shared_gate: bool = False
    num_zero_experts: int = 0
    capacity_factor: float | None = None
    input_jitter: float = 0.0

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        for name in ("hidden_size", "intermediate_size", "num_experts"):
            check_count(name, getattr(self, name))
        for name in ("shared_intermediate_size", "num_zero_experts"):
            check_count(name, getattr(self, name), minimum=0)
        check_flags(self, "expert_bias", "router_bias", "selection_bias", "shared_gate")
        check_positive("input_jitter", self.input_jitter, or_zero=True)
        if self.capacity_factor is not None:
            check_positive("capacity_factor", self.capacity_factor)
        if self.shared_gate and not self.shared_intermediate_size:
            raise ValueError("shared_gate=True needs a shared expert; set shared_intermediate_size")
        as_function(self.activation)

        routing: object = self.routing
        if isinstance(routing, type) or not (callable(routing) and isinstance(routing, Hashable)):
            raise TypeError(
                f"routing={routing!r} is not a routing method; pass an instance such as "
                "jmoe.routing.TopK(k=2), a function, or a frozen dataclass with __call__"
            )
        if isinstance(routing, BuiltIn):
            routing._check(num_choices(self))
        if self.selection_bias:
            check_takes(self.routing, "bias")


def num_choices(config: MoEConfig) -> int:
    """The number of the router's logits."""
    return config.num_experts + config.num_zero_experts
