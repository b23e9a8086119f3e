"""The names under which a policy of `jax.checkpoint` finds a layer's intermediate values."""

from collections.abc import Callable
from typing import Literal, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from jmoe.utils.checks import check_choice

Tree = TypeVar("Tree")

ROUTING = "moe_routing"
DISPATCHED = "moe_dispatched"
PREACTIVATIONS = "moe_preactivations"
OUTPUT = "moe_output"

_KEPT = {
    "routing": (ROUTING,),
    "dispatch": (ROUTING, DISPATCHED, OUTPUT),
    "preactivations": (ROUTING, DISPATCHED, PREACTIVATIONS, OUTPUT),
}


def remat_policy(
    keep: Literal["routing", "dispatch", "preactivations"] = "dispatch",
) -> Callable[..., bool]:
    """Returns a policy for `jax.checkpoint` or `nnx.remat`, which keeps part of each MoE layer.

    Without a policy, the backward pass routes again. Its input may then be rounded differently, so
    a token near a tie gets the gradient of an expert that it never went through.

    Args:
      keep: How much to keep. Each choice includes those before it. `"routing"` keeps the router's
        logits and the chosen experts. `"dispatch"` keeps the tokens that a device received and the
        layer's output, so that no token is sent again. `"preactivations"` keeps the results of the
        gate and up GEMMs, so that no GEMM of the experts runs again.

    Returns:
      A policy that saves values by name. The names are `"moe_routing"`, `"moe_dispatched"`,
      `"moe_preactivations"` and `"moe_output"`, and JAX's own policies take them too.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer, x = jmoe.MoE(config, rngs=nnx.Rngs(0)), jnp.ones((3, 16))
      >>> block = nnx.remat(lambda layer, x: x + layer(x)[0], policy=jmoe.remat_policy())
      >>> nnx.jit(nnx.grad(lambda layer: block(layer, x).sum()))(layer)["experts"]["up"].shape
      (4, 8, 16)
    """
    check_choice("keep", keep, _KEPT)
    return jax.checkpoint_policies.save_only_these_names(*_KEPT[keep])


def named(tree: Tree, *names: str) -> Tree:
    """Gives each array of a pytree all of `names`. It is kept once, whichever of them are saved."""
    for name in names:
        tree = jax.tree.map(lambda x, name=name: checkpoint_name(x, name), tree)
    return tree
