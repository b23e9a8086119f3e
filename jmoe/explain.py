"""How a call would run, in words."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jmoe import block
from jmoe.config import MoEConfig
from jmoe.plan import Options, Plan, make_plan
from jmoe.quant.operands import format_of
from jmoe.tracing import standard_promotion
from jmoe.weights import matrices


@standard_promotion()
def explain(
    config: MoEConfig, options: Options, parameters: block.Parameters, num_tokens: int
) -> str:
    """One line for each choice."""
    x = jax.ShapeDtypeStruct((num_tokens, config.hidden_size), options.dtype)
    token_ids = jax.ShapeDtypeStruct((num_tokens,), jnp.int32)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), parameters)
    route = functools.partial(block.route, config, False)
    batch = block.Batch(x, token_ids=token_ids)  # type: ignore[arg-type]
    k = jax.eval_shape(route, shapes, batch).routing.expert_ids.shape[1]

    plan = make_plan(options, matrices(parameters.experts).values(), num_tokens, k)
    codes = format_of(parameters.experts.up)
    lines = {
        "tokens": f"{num_tokens}, each to {k} of {config.num_experts} experts",
        "dtype": options.dtype.name,
        "recipe": str(options.recipe),
        "weights": f"codes in {codes}" if codes else "floats",
        "backend": plan.backend_name,
        **{f"not {name}": reason for name, reason in plan.refusals},
        "dispatch": plan.dispatcher.name,
    }
    if plan.dispatcher.num_ranks > 1:
        lines["dispatch"] += f" over {plan.dispatcher.num_ranks} ranks"
        out, back = _bytes_sent(plan, config.hidden_size, k)
        lines["bytes sent"] = f"{out:,} to dispatch and {back:,} to combine, by each rank"
    return "\n".join(f"{topic:<11} {text}" for topic, text in lines.items())


def _bytes_sent(plan: Plan, hidden_size: int, k: int) -> tuple[int, int]:
    """The size of the buffers that leave a rank in the forward pass."""
    products = dataclasses.replace(plan.products, token_axes=())
    token = jax.eval_shape(
        lambda x, routed: products.quantize_tokens(x, products.recipe.activations, routed),
        jax.ShapeDtypeStruct((1, hidden_size), products.dtype),
        jax.ShapeDtypeStruct((1,), bool),
    )
    ids_and_weights = 8 * k
    out = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(token)) + ids_and_weights
    rows = (plan.dispatcher.num_ranks - 1) * plan.tokens_per_device
    return rows * out, rows * hidden_size * products.dtype.itemsize
