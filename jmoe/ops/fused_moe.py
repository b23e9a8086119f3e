"""`fused_moe`: the experts as a plain function, for a caller who has a router of their own."""

import functools
import math

import jax
from jax.typing import DTypeLike

from jmoe.activations import Activation
from jmoe.ops import higher_order as differentiable
from jmoe.ops.plan import Options, check_parallel, check_sharding
from jmoe.ops.sharded import apply_experts
from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.quant.recipes import RecipeLike, as_recipe
from jmoe.routing.protocol import Routing, check_routing
from jmoe.sharding import data_parallel
from jmoe.utils import meshes, remat
from jmoe.utils.checks import check_expert_ids, check_floats
from jmoe.utils.debugging import as_one_operation
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import ExpertWeights, check_weights, compute_dtype, matrices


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
    higher_order: bool = False,
) -> jax.Array:
    """Runs each token through the experts that `routing` names, and sums their weighted outputs.

    No token is dropped. There are reverse-mode gradients for `x`, `routing.weights` and all float
    weights.

    Args:
      x: The tokens `[..., H]`. A token with no expert gives zeros, whatever it holds.
      routing: Each token's k expert ids and weights, both `[..., k]`. The id -1 is an empty
        assignment. Under `jit`, so is any other id outside `0..E-1`.
      weights: The E experts.
      activation: A name such as `"swiglu"`, a `GLU`, or an elementwise function of `(gate, up)`
        or, for ungated experts, of `(up)`.
      recipe: How to quantize, as a `Recipe` or a name such as `"fp8_block"`. Float weights are
        quantized on each call, and quantized weights are used as they are.
      backend: The name of a backend, such as `"hopper"`, `"tpu"`, `"cpu"` or `"xla"`. `"auto"`
        takes the first that can run the call.
      parallel: How to spread the call over a mesh. Inside your own `shard_map`, pass one device's
        tokens and experts, with ids that count the experts of all ranks.
      dtype: The dtype of the computation and the result. `None` promotes `x` and float matrices.
      higher_order: Whether to take a slower path, without a backend or a recipe, which supports
        `jax.jvp` and derivatives of any order.

    Returns:
      The output `[..., H]`.

    Example:
      Two experts with H = I = 1 multiply their input by 10 and by 100.

      >>> import jax.numpy as jnp
      >>> import jmoe
      >>> weights = jmoe.ExpertWeights(
      ...     up=jnp.ones((2, 1, 1)), down=jnp.array([[[10.0]], [[100.0]]])
      ... )
      >>> routing = jmoe.Routing(jnp.array([[0, 1]]), jnp.array([[0.75, 0.25]]))
      >>> jmoe.fused_moe(jnp.array([[2.0]]), routing, weights, activation="relu").tolist()
      [[65.0]]
    """
    check_tokens(x, "H")
    check_routing("routing", routing, x.shape[:-1])
    recipe = as_recipe(recipe)
    check_weights(weights, x.shape[-1], activation, recipe)
    check_parallel(parallel)
    dtype = compute_dtype(dtype, x, *matrices(weights).values())
    mesh = meshes.target_mesh(parallel, (x, routing, weights))
    parallel = parallel or data_parallel.infer(mesh, x, weights)
    options = Options(activation, recipe, backend, parallel, dtype, mesh, higher_order=higher_order)
    check_sharding(options, weights)
    if higher_order:
        differentiable.check(options, weights)
    check_expert_ids("routing.expert_ids", routing.expert_ids, options.num_slots(weights.up))
    return _fused_moe(options, x, routing, weights)


def check_tokens(x: jax.Array, hidden_size: int | str) -> None:
    """Requires floats `[..., hidden_size]`. A string stands for any size."""
    check_floats("x", x)
    check_floats("x", x, (*x.shape[:-1], hidden_size))


@as_one_operation(0, holds_nan=False)
@functools.partial(jax.jit, static_argnums=0)
@standard_promotion()
def _fused_moe(
    options: Options, x: jax.Array, routing: Routing, weights: ExpertWeights
) -> jax.Array:
    def run(x: jax.Array, routing: Routing, weights: ExpertWeights) -> jax.Array:
        num_tokens = math.prod(x.shape[:-1])
        tokens, routing = jax.tree.map(lambda a: a.reshape(num_tokens, a.shape[-1]), (x, routing))
        apply = differentiable.apply_experts if options.higher_order else apply_experts
        y = apply(options, tokens, routing, weights)
        return remat.named(y.astype(options.dtype).reshape(x.shape), remat.OUTPUT)

    return meshes.with_auto_axes(run, options.mesh, meshes.spec_of(x))(x, routing, weights)
