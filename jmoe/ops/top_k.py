"""Routing by `TopK` in one kernel, on a backend that has one.

The kernel chooses the same experts as the method itself, because XLA still computes what ranks
them. It also finds the tokens whose logits hold NaN, and computes the weights.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jmoe.backends import self_check
from jmoe.backends.base import TopKKernel
from jmoe.ops.plan import Options, plan_for_tokens
from jmoe.pallas_kernels import glue
from jmoe.parallel.expert_parallel import token_axes
from jmoe.routing.protocol import Routing, RoutingMethod
from jmoe.routing.top_k import TopK
from jmoe.utils import meshes, remat
from jmoe.weights import ExpertWeights


def find_kernel(
    method: RoutingMethod, options: Options, weights: ExpertWeights, logits: jax.Array
) -> TopKKernel | None:
    """Returns the kernel that is to route `logits [T, E]`, or `None` to call the method itself."""
    num_tokens, num_choices = logits.shape
    if type(method) is not TopK or num_tokens == 0 or num_tokens % options.token_shards:
        return None
    plan = plan_for_tokens(options, weights, num_tokens, method.k, method.weigh_inputs)
    backend, spec = plan.select(training=False)
    if (kernel := backend.top_k) is None:
        return None
    is_checked = options.backend == "auto" and backend.needs_self_check
    if is_checked and self_check.top_k_failure(
        kernel, method, num_tokens, num_choices, spec.device
    ):
        return None
    if options.parallel is None or options.mesh.manual_axes:
        return kernel
    mesh, by_token = (
        meshes.auto_mesh(options.parallel.mesh),
        PartitionSpec(token_axes(options.parallel)),
    )

    def on_mesh(rule: glue.TopK, scores: glue.Scores[jax.Array]) -> tuple[jax.Array, jax.Array]:
        run = functools.partial(kernel, rule)
        return jax.shard_map(
            run, mesh=mesh, in_specs=by_token, out_specs=by_token, check_vma=False
        )(scores)

    return on_mesh


def choose(
    kernel: TopKKernel, method: TopK, logits: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns ids and weights `[T, k]`, without a gradient. A token with NaN gets -1 and 0."""
    rule, scores = method._for_kernel(*lax.stop_gradient((logits, bias)))
    return remat.named(meshes.varying_alike((kernel(rule, scores), scores))[0], remat.ROUTING)


def with_gradient(method: TopK, logits: jax.Array, ids: jax.Array, weights: jax.Array) -> Routing:
    """Makes a `Routing` of what `choose` returned, differentiable in the finite `logits`."""
    log_scores = method._for_kernel(logits, None)[1].log_scores
    return Routing(
        ids,
        _weights(method, log_scores, ids, weights),
        probabilities=jax.nn.softmax(log_scores),
        weigh_inputs=method.weigh_inputs,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weights(method: TopK, log_scores: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    return weights


@_weights.defjvp
def _weights_jvp(
    method: TopK, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    weights, ids, d_log_scores = _weights(method, *primals), primals[1], tangents[0]
    # The transpose of this sum is one more sum, where that of a gather would be a scatter.
    is_chosen = ids[:, :, None] == jnp.arange(d_log_scores.shape[1], dtype=ids.dtype)[None, None]
    chosen = jnp.where(is_chosen, d_log_scores[:, None], 0).sum(axis=2)
    if method.normalize:
        chosen -= jnp.sum(weights * chosen, axis=1, keepdims=True) / method.scale
    return weights, weights * chosen
