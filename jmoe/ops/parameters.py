"""A layer's arrays, as the pure functions take them."""

from typing import NamedTuple

import jax

from jmoe.weights import ExpertWeights, WeightCodes


class Parameters(NamedTuple):
    """A layer's arrays. Those that its config lacks are `None`.

    Attributes:
      router: `[E, H]`, with a row for each zero expert and shared logit too.
      router_bias: `[E]`, added to the logits.
      selection_bias: `[E]`, which changes the choice of experts but not their weights.
      experts: The routed experts.
      shared: The shared expert, which every token goes through.
      shared_gate: `[1, H]`, whose sigmoid weighs the shared expert's output.
      extras: The arrays of `jmoe.config.extra_shapes`, by path.
      slot_experts: The expert in each slot of `experts`, under a placement.
      codes: The codes of `experts`, while `jmoe.keep_codes` keeps them.
    """

    router: jax.Array
    router_bias: jax.Array | None
    selection_bias: jax.Array | None
    experts: ExpertWeights
    shared: ExpertWeights | None
    shared_gate: jax.Array | None
    extras: dict[str, jax.Array]
    slot_experts: jax.Array | None = None
    codes: WeightCodes | None = None
