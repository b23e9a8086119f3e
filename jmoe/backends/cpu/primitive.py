"""A call that runs the kernels on this machine, and is plain XLA wherever they cannot go.

Only when a program is lowered is it known whether it is exported, meant for another platform, or
split over devices by the compiler. A JAX primitive puts the choice off until then.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jmoe.utils.tracing import first_order, standard_promotion


class Call(Hashable, Protocol):
    """One GEMM, written twice. All three methods take the same pytrees of arrays.

    `results` returns the shapes and dtypes of the results, `native` computes them with the kernels,
    and `portable` with plain XLA.
    """

    def results(self, *arguments: Any, **keywords: Any) -> list[jax.ShapeDtypeStruct]: ...
    def native(self, *arguments: Any, **keywords: Any) -> list[jax.Array]: ...
    def portable(self, *arguments: Any, **keywords: Any) -> list[jax.Array]: ...


def run(call: Call, *arguments: Any, may_fall_back: bool) -> list[jax.Array]:
    """Runs `call.native(*arguments)` in a program that can call the kernels.

    Any other program gets `call.portable` if `may_fall_back`, and raises as it is lowered if not.
    """
    leaves, tree = jax.tree.flatten(arguments)
    return _call_p.bind(*first_order(leaves), call=call, tree=tree, may_fall_back=may_fall_back)


_call_p = Primitive("jmoe_cpu")
_call_p.multiple_results = True


@_call_p.def_impl
def _run_eagerly(*leaves: jax.Array, **parameters: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*leaves, **parameters)


_compiled = jax.jit(_call_p.bind, static_argnames=("call", "tree", "may_fall_back"))


@_call_p.def_abstract_eval
def _result_types(*types: Any, call: Call, tree: PyTreeDef, may_fall_back: bool) -> list[Any]:
    # Under `shard_map`, `varying_alike` has made the arguments vary over the same axes, except
    # for constants. The results vary over those axes too.
    model = max(types, key=lambda found: len(found.mat.varying))
    return [
        model.update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=model.sharding.update(spec=PartitionSpec(*[None] * result.ndim)),
        )
        for result in call.results(*jax.tree.unflatten(tree, types))
    ]


def _obstacle(module: mlir.ModuleContext) -> str | None:
    """Returns why the program that is being lowered cannot call the kernels, if it cannot."""
    if module.lowering_parameters.for_export:
        return "an exported program cannot call into jmoe"
    if tuple(module.platforms) != ("cpu",):
        return f"the program is lowered for {', '.join(module.platforms)}"
    if getattr(module.axis_context, "num_devices", 1) > 1:
        return "the compiler splits the program over several devices, and cannot split a kernel"
    return None


def _lower(
    context: mlir.LoweringRuleContext,
    *values: Any,
    call: Call,
    tree: PyTreeDef,
    may_fall_back: bool,
) -> Any:
    obstacle = _obstacle(context.module_context)
    if obstacle and not may_fall_back:
        raise ValueError(f"backend 'cpu' cannot run this: {obstacle}; use backend='auto' or 'xla'")
    function = standard_promotion()(call.portable if obstacle else call.native)
    return mlir.lower_fun(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))(
        context, *values
    )


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], **parameters: Any
) -> tuple[list[jax.Array], list[int]]:
    """Makes one call for each element of a `vmap`. Arguments without the batch axis are shared."""
    mapped = {
        i: jax.numpy.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    bind = functools.partial(_call_p.bind, **parameters)
    results = lax.map(lambda own: bind(*(own.get(i, x) for i, x in enumerate(leaves))), mapped)
    return results, [0] * len(results)


mlir.register_lowering(_call_p, _lower)
batching.primitive_batchers[_call_p] = _batch
