"""`grouped_matmul`: a single grouped GEMM as a plain function, with its VJP."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jmoe.backends.base import ExpertsSpec
from jmoe.backends.grouped.backward import input_gradient, matrix_gradient, wgrad_operand
from jmoe.backends.grouped.base import Epilogue, GroupedGemm
from jmoe.backends.grouped.forward import forward_weight
from jmoe.backends.grouped.permute import Permutation, take_or_zero
from jmoe.backends.grouped.quantizer import Quantizer
from jmoe.ops.plan import Options, Plan, plan_matmul
from jmoe.ops.vjp import primal_values
from jmoe.quant.array import QuantizedArray
from jmoe.quant.operands import MaybeQuantized
from jmoe.quant.recipes import RecipeLike, as_recipe
from jmoe.routing.steps import in_range
from jmoe.utils import meshes
from jmoe.utils.checks import check_floats, check_integers, known_values
from jmoe.utils.debugging import as_one_operation
from jmoe.utils.tracing import first_order, standard_promotion
from jmoe.weights import check_matrix, compute_dtype


def grouped_matmul(
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    group_sizes: jax.Array,
    *,
    recipe: RecipeLike = None,
    backend: str = "auto",
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix.

    There are reverse-mode gradients for `x` and for a float `w`.

    Args:
      x: The rows `[M, K]`. Rows past the last group give zeros, whatever they hold.
      w: The matrices `[E, N, K]`, as floats or quantized. Group e gives `rows @ w[e].T`.
      group_sizes: Integers `[E]` that sum to at most M. Under `jit` they cannot be checked: a
        negative size then counts as zero, and groups end at row M.
      recipe: How to quantize, as in `fused_moe`.
      backend: The name of a backend, or `"auto"`, as in `fused_moe`.
      dtype: The dtype of the computation and the result. `None` promotes `x` and a float `w`.

    Returns:
      The result `[M, N]`.

    Example:
      >>> import jax.numpy as jnp
      >>> import jmoe
      >>> x = jnp.array([[1.0], [2.0], [3.0]])
      >>> w = jnp.array([[[10.0]], [[100.0]]])
      >>> jmoe.grouped_matmul(x, w, jnp.array([2, 1])).tolist()
      [[10.0], [20.0], [300.0]]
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


@as_one_operation(0)
@functools.partial(jax.jit, static_argnums=0)
@standard_promotion()
def _grouped_matmul(
    options: Options, x: jax.Array, w: MaybeQuantized, group_sizes: jax.Array
) -> jax.Array:
    num_rows = len(x)
    plan = plan_matmul(options, w, num_rows)

    def run(x: jax.Array, w: MaybeQuantized, group_sizes: jax.Array) -> jax.Array:
        if num_rows == 0:
            return jnp.zeros((0, w.shape[1]), options.dtype)
        ends = lax.cumsum(jnp.clip(group_sizes.astype(jnp.int32), 0, num_rows))
        groups = in_range(jnp.sum(jnp.arange(num_rows)[:, None] >= ends, axis=1), len(ends))
        return _matmul(plan, *meshes.varying_alike((x.astype(options.dtype), w, groups)))

    out_spec = PartitionSpec(*meshes.spec_of(x)[:1])
    return meshes.with_auto_axes(run, options.mesh, out_spec)(x, w, group_sizes)


class _Saved(NamedTuple):
    """The residuals of the VJP."""

    x: MaybeQuantized  # As the GEMM read it.
    w: MaybeQuantized
    perm: Permutation


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(plan: Plan, x: jax.Array, w: MaybeQuantized, groups: jax.Array) -> jax.Array:
    """Returns `x[m] @ w[groups[m]].T` for each row m, and zeros where the group is -1."""
    return _multiply(*_select(plan, training=False), x, w, groups)[0]


def _select(plan: Plan, *, training: bool) -> tuple[GroupedGemm, ExpertsSpec]:
    backend, spec = plan.select(training=training)
    assert backend.gemm is not None
    return backend.gemm, spec


def _multiply(
    gemm: GroupedGemm, spec: ExpertsSpec, x: jax.Array, w: MaybeQuantized, groups: jax.Array
) -> tuple[jax.Array, _Saved]:
    perm = gemm.permute(spec, groups[:, None])
    rounded = Quantizer(spec.amax_axes).tokens(x, spec.recipe.activations, groups >= 0)
    cast = Epilogue(lambda tiles, *_: tiles[0].astype(spec.dtype))
    rows = gemm.gather_gemm(rounded, [forward_weight(gemm, spec, w)], perm, cast, spec.dtype)
    return take_or_zero(rows, perm.rows[:, 0]), _Saved(rounded, w, perm)


@standard_promotion()
def _forward_rule(plan: Plan, *arguments: Any) -> tuple[jax.Array, _Saved]:
    x, w, groups = primal_values(arguments)
    return _multiply(*_select(plan, training=True), first_order(x), w, groups)


@standard_promotion()
def _backward_rule(
    plan: Plan, saved: _Saved, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array | None, None]:
    (gemm, spec), (x, w, perm) = _select(plan, training=True), saved
    dy = take_or_zero(first_order(cotangent), perm.tokens)
    dx = input_gradient(gemm, spec, [dy], [w], perm).astype(spec.dtype)
    if isinstance(w, QuantizedArray):
        return dx, None, None
    # This GEMM has no other result, so XLA drops it if `w` is not being differentiated.
    d_rows, _ = wgrad_operand(gemm, spec, dy, perm, is_cotangent=True, by_token=False)
    rows, _ = wgrad_operand(gemm, spec, x, perm, is_cotangent=False, by_token=True)
    return dx, matrix_gradient(gemm, spec, d_rows, rows, perm, w.dtype), None


_matmul.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
