"""The experts and the grouped product as plain functions."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jmoe.activations import Activation
from jmoe.ops.grouped_matmul import run_matmul
from jmoe.ops.plan import Options, check_parallel, check_sharding, make_plan
from jmoe.ops.sharded import Work, apply_experts
from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.quant.array import QuantizedArray
from jmoe.quant.recipes import RecipeLike, as_recipe
from jmoe.routing.protocol import Routing, check_routing
from jmoe.routing.steps import in_range
from jmoe.utils import meshes
from jmoe.utils.checks import check_expert_ids, check_floats, check_integers, known_values
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import ExpertWeights, check_matrix, check_weights, compute_dtype, matrices


def fused_moe(
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
    *,
    activation: Activation = "swiglu",
    recipe: RecipeLike = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Returns each token's weighted sum of its experts' outputs, `[..., H]`. No token is dropped.

    It has reverse-mode gradients for `x`, `routing.weights` and all float weights.

    Args:
      x: Tokens `[..., H]`. One whose slots are all empty gives zeros, whatever it holds.
      routing: Ids and weights `[..., k]`. A traced id outside `0..E-1` is an empty slot.
      weights: The experts.
      activation: A name, a `GLU`, or an elementwise function of `(gate, up)` or of `(up)`.
      recipe: A `Recipe` or its name. Float weights are quantized on each call; codes are used as
        they are.
      backend: `"hopper"`, `"tpu"`, `"cpu"`, `"xla"`, or `"auto"` for the first that accepts.
      parallel: How to spread the call over a mesh. Inside your own `shard_map`, pass one device's
        tokens and experts, with ids that count the experts of all ranks.
      dtype: The dtype of the computation and the result. `None` promotes `x` and float matrices.
    """
    check_tokens(x, "H")
    check_routing("routing", routing, x.shape[:-1])
    recipe = as_recipe(recipe)
    check_weights(weights, x.shape[-1], activation, recipe)
    check_parallel(parallel)
    dtype = compute_dtype(dtype, x, *matrices(weights).values())
    mesh = meshes.target_mesh(parallel, (x, routing, weights))
    options = Options(activation, recipe, backend, parallel, dtype, mesh)
    check_sharding(options, weights)
    check_expert_ids("routing.expert_ids", routing.expert_ids, options.num_slots(weights.up))
    return _fused_moe(options, x, routing, weights)


def check_tokens(x: jax.Array, hidden_size: int | str) -> None:
    """Requires floats `[..., hidden_size]`."""
    check_floats("x", x)
    check_floats("x", x, (*x.shape[:-1], hidden_size))


@functools.partial(jax.jit, static_argnums=0)
@standard_promotion()
def _fused_moe(
    options: Options, x: jax.Array, routing: Routing, weights: ExpertWeights
) -> jax.Array:
    def run(x: jax.Array, routing: Routing, weights: ExpertWeights) -> jax.Array:
        num_tokens = math.prod(x.shape[:-1])
        tokens, routing = jax.tree.map(lambda a: a.reshape(num_tokens, a.shape[-1]), (x, routing))
        y = apply_experts(options, tokens, Work(routing, weights))
        return y.astype(options.dtype).reshape(x.shape)

    return meshes.with_auto_axes(run, options.mesh, meshes.spec_of(x))(x, routing, weights)


def grouped_matmul(
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    group_sizes: jax.Array,
    *,
    recipe: RecipeLike = None,
    backend: str = "auto",
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, and returns `[M, N]`.

    It has reverse-mode gradients for `x` and a float `w`.

    Args:
      x: `[M, K]`. Rows past the last group give zeros, whatever they hold.
      w: `[E, N, K]`. Group e gives `rows @ w[e].T`.
      group_sizes: Integers `[E]` that sum to at most M. When they are traced, a negative size
        counts as zero and groups end at row M.
      recipe, backend, dtype: As in `fused_moe`.
    """
    check_floats("x", x, ("M", "K"))
    recipe = as_recipe(recipe)
    check_matrix("w", w, ("E", "N", x.shape[1]), recipe)
    check_integers("group_sizes", group_sizes, (w.shape[0],))
    sizes = known_values(group_sizes)
    if sizes is not None and (sizes.min() < 0 or sizes.sum(dtype=np.int64) > len(x)):
        raise ValueError(
            f"group_sizes={sizes.tolist()} must not be negative, "
            f"and must sum to at most the {len(x)} rows of x"
        )
    mesh = meshes.target_mesh(None, (x, w, group_sizes))
    options = Options(None, recipe, backend, None, compute_dtype(dtype, x, w), mesh)
    return _grouped_matmul(options, x, w, group_sizes)


@functools.partial(jax.jit, static_argnums=0)
@standard_promotion()
def _grouped_matmul(
    options: Options, x: jax.Array, w: jax.Array | QuantizedArray, group_sizes: jax.Array
) -> jax.Array:
    num_rows = len(x)
    products = make_plan(options, [w], num_rows, k=1).products

    def run(x: jax.Array, w: jax.Array | QuantizedArray, group_sizes: jax.Array) -> jax.Array:
        if num_rows == 0:
            return jnp.zeros((0, w.shape[1]), options.dtype)
        ends = lax.cumsum(jnp.clip(group_sizes.astype(jnp.int32), 0, num_rows))
        groups = in_range(jnp.sum(jnp.arange(num_rows)[:, None] >= ends, axis=1), len(ends))
        return run_matmul(products, *meshes.varying_alike((x.astype(options.dtype), w, groups)))

    out_spec = PartitionSpec(*meshes.spec_of(x)[:1])
    return meshes.with_auto_axes(run, options.mesh, out_spec)(x, w, group_sizes)
