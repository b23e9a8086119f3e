"""How a call would run, in words."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jmoe.config import MoEConfig
from jmoe.ops import moe
from jmoe.ops.plan import Options, Plan
from jmoe.ops.sharded import plan_routed
from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.parallel.protocol import Dispatcher
from jmoe.quant.formats import FP8_TILE
from jmoe.quant.operands import format_of
from jmoe.quant.rounding import encode_rows
from jmoe.utils.tracing import standard_promotion


@standard_promotion()
def explain(
    config: MoEConfig, options: Options, parameters: moe.Parameters, num_tokens: int
) -> str:
    """One line for each choice."""
    x = jax.ShapeDtypeStruct((num_tokens, config.hidden_size), options.dtype)
    token_ids = jax.ShapeDtypeStruct((num_tokens,), jnp.int32)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), parameters)
    route = functools.partial(moe.route, config, False)
    batch = moe.Batch(x, token_ids=token_ids)  # type: ignore[arg-type]
    k = jax.eval_shape(route, shapes, batch).routing.expert_ids.shape[1]

    has_shared = parameters.shared is not None
    plan = plan_routed(options, parameters.experts, num_tokens, k, has_shared=has_shared)
    codes, schedule = format_of(parameters.experts.up), plan.schedule
    lines = {
        "tokens": f"{num_tokens}, each to {k} of {config.num_experts} experts",
        "dtype": options.dtype.name,
        "recipe": str(options.recipe),
        "weights": f"codes in {codes}" if codes else "floats",
        "backend": plan.backend_name,
        **{f"not {name}": reason for name, reason in plan.refusals},
        "dispatch": schedule.name,
    }
    if options.parallel and schedule.dispatcher:
        lines |= _travel(options.parallel, plan, schedule.dispatcher, config.hidden_size)
    if schedule.num_chunks > 1:
        lines["chunks"] = f"{schedule.num_chunks} of {schedule.chunk_tokens} tokens on each device"
    if options.parallel:
        for topic, (on, reason) in zip(("shared", "micro-batch"), schedule.overlap, strict=True):
            lines[topic] = f"overlap {'on' if on else 'off'}: {reason}"
    return "\n".join(f"{topic:<11} {text}" for topic, text in lines.items())


def _travel(
    parallel: ExpertParallel, plan: Plan, dispatcher: Dispatcher, hidden_size: int
) -> dict[str, str]:
    schedule, traffic = plan.schedule, dispatcher.traffic
    out, back = _row_bytes(parallel, plan, hidden_size, traffic.k)
    trips = schedule.num_chunks * schedule.chunk_tokens // traffic.num_tokens
    rows, limit = trips * dispatcher.rows_sent, dispatcher.pair_limit
    return {
        "dispatch": f"{schedule.name} over {traffic.num_ranks} ranks"
        + (f", because {schedule.reason}" if schedule.reason else ""),
        "bytes sent": f"{rows * out:,} to dispatch and {rows * back:,} to combine, by each rank",
        "rounds": "one, whatever the routing"
        if limit is None
        else f"one under an even load; a round brings a rank at most {limit:,} rows",
    }


def _row_bytes(parallel: ExpertParallel, plan: Plan, hidden_size: int, k: int) -> tuple[int, int]:
    """The size of a row on its way to an expert, and on its way back."""
    products = dataclasses.replace(plan.products, axes=())

    def rows() -> tuple[Any, Any]:
        x, routed = jnp.zeros((1, hidden_size), products.dtype), jnp.ones(1, bool)
        token = products.quantize_tokens(x, products.recipe.activations, routed)
        ids_and_weights = jnp.zeros((2, k), jnp.float32)
        return (token, ids_and_weights), encode_rows(x, FP8_TILE) if parallel.fp8_combine else x

    out, back = (
        sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(row))
        for row in jax.eval_shape(rows)
    )
    return out, back
