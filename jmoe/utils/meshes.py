"""Lets the same code run under any kind of mesh that the caller uses.

JAX has three types of mesh axis. Over an Auto axis, the compiler chooses the shardings. Over an
Explicit axis, a sharding is part of an array's type. A manual axis is one inside a `shard_map`,
where each array's type says whether its value *varies* from device to device along that axis.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jmoe.parallel.expert_parallel import ExpertParallel, all_axes, axis_names
from jmoe.utils.debugging import must_stay_compiled

Tree = TypeVar("Tree")


def target_mesh(parallel: ExpertParallel | None, arguments: Any) -> AbstractMesh:
    """Returns the mesh that a call runs on, which is empty if there is none.

    It is the mesh of `parallel` if that is given, with the manual axes of any `shard_map` around
    the call. Otherwise it is the mesh in context, or else that of the pytree `arguments`.

    Raises:
      ValueError: If `parallel` has another mesh than the context, or if a `shard_map` around the
        call leaves out one of its axes.
    """
    context = jax.sharding.get_abstract_mesh()
    if parallel is not None:
        mesh = parallel.mesh
        if not (context.empty or context.shape_tuple == mesh.shape_tuple):
            raise ValueError(
                f"parallel= has the mesh {dict(mesh.shape)}, but the call is under {context}; "
                "call it under its own mesh"
            )
        if context.manual_axes and not set(all_axes(parallel)) <= set(context.manual_axes):
            raise ValueError(
                f"the call is inside a shard_map over {context.manual_axes}, but parallel= uses "
                f"{all_axes(parallel)}; make the shard_map manual over all of those"
            )
        return context if context.manual_axes else mesh.abstract_mesh
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))
    return next((found for found in (context, *meshes) if not found.empty), context)


def target_device(mesh: AbstractMesh) -> AbstractDevice:
    """Returns the kind of device in `mesh`, or that of the default device if it names none."""
    if mesh.abstract_device is not None:
        return mesh.abstract_device
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    device = default if isinstance(default, jax.Device) else jax.devices(default)[0]
    return AbstractDevice(device.device_kind, getattr(device, "core_count", None), device.platform)


def is_partitioned(mesh: AbstractMesh) -> bool:
    """Returns whether the compiler, and not a `shard_map`, splits the work over devices."""
    return any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())


def is_tracked(mesh: Mesh, axis: str) -> bool:
    """Returns whether JAX keeps track of a sharding over `axis` from one `jit` to the next.

    Beside Auto axes, a result's type loses an Explicit axis of size 1. A gradient would then not
    fit a weight that names that axis.
    """
    return not (mesh.auto_axes and axis in mesh.explicit_axes and mesh.shape[axis] == 1)


def with_auto_axes(
    function: Callable[..., Tree], mesh: AbstractMesh, out_specs: Any
) -> Callable[..., Tree]:
    """Wraps `function` so that it sees the Explicit axes of `mesh` as Auto axes.

    JAX refuses to sort and gather tokens that are sharded over an Explicit axis.

    Args:
      function: A function that takes and returns pytrees of arrays.
      mesh: The mesh that it runs on.
      out_specs: A pytree prefix of its result, with each part's `PartitionSpec`. Any Auto axes in
        it are left to the compiler.
    """
    if not mesh.explicit_axes:
        return function

    def wrapped(*arguments: Any) -> Tree:
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, _explicit(spec, mesh)), out_specs)
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=shardings
            )
            return automatic(*arguments)

    return wrapped


def _explicit(spec: PartitionSpec, mesh: AbstractMesh) -> PartitionSpec:
    """Returns the part of `spec` that an array's type holds, which is its Explicit axes."""
    kept = (tuple(name for name in axis_names(axes) if name in mesh.explicit_axes) for axes in spec)
    return spec.update(partitions=[names or None for names in kept])


def constrained(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Returns the traced `x` in `sharding`, whatever the types of its mesh's axes."""
    mesh, spec = sharding.mesh, sharding.spec
    assert isinstance(mesh, Mesh)
    named = {name for axes in spec for name in axis_names(axes)}
    if mesh.explicit_axes and named <= set(mesh.explicit_axes):
        return jax.sharding.reshard(x, sharding)
    automatic = NamedSharding(auto_mesh(mesh), spec)
    return with_auto_axes(
        lambda x: lax.with_sharding_constraint(x, automatic), mesh.abstract_mesh, spec
    )(x)


def fitted(spec: PartitionSpec, shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """Returns `spec` for an array of `shape`, leaving unsharded each axis that does not divide.

    This fits a matrix's spec to its scales, which may be fewer than the devices along an axis.
    """

    def divides(axes: str | tuple[str, ...] | None, size: int) -> bool:
        return size % math.prod(mesh.shape[name] for name in axis_names(axes)) == 0

    return PartitionSpec(*(a if divides(a, n) else None for a, n in zip(spec, shape, strict=False)))


@jax.transfer_guard("allow")
def sharded_alike(function: Callable[[Any], Tree], x: Any) -> Tree:
    """Returns `function(x)`, with each array sharded like the first of `x` where it divides."""
    if must_stay_compiled(x):
        with jax.disable_jit(False):
            return sharded_alike(function, x)
    first = jax.tree.leaves(x)[0]
    is_traced = isinstance(first, jax.core.Tracer)
    sharding = jax.typeof(first).sharding if is_traced else getattr(first, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        return function(x)
    mesh, shapes = sharding.mesh, jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), x)
    specs = jax.tree.map(
        lambda part: fitted(sharding.spec, part.shape, mesh), jax.eval_shape(function, shapes)
    )
    result = with_auto_axes(function, mesh.abstract_mesh, specs)(x)
    if any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(result)):
        return result
    return jax.device_put(result, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def auto_mesh(mesh: Mesh) -> Mesh | AbstractMesh:
    """Returns `mesh` with only Auto axes, as a function under `with_auto_axes` sees it.

    If that changes an axis, the result names no devices. JAX refuses two concrete meshes in a
    program that also has a callback or cuDNN's attention. `with_devices` then names the devices.
    """
    if not mesh.explicit_axes:
        return mesh
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))


def with_devices(ids: jax.Array, mesh: Mesh | AbstractMesh) -> jax.Array:
    """Returns the integers `ids` unchanged, and ties a program under `auto_mesh` to `mesh`.

    Otherwise a program whose arguments are all on the host would have no devices to run on.
    """
    if not mesh.explicit_axes or isinstance(mesh, AbstractMesh):
        return ids
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        everywhere = NamedSharding(mesh, PartitionSpec())
        zero = jax.jit(lambda: jnp.zeros((), ids.dtype), out_shardings=everywhere)()
    return ids + jax.sharding.reshard(zero, NamedSharding(auto_mesh(mesh), PartitionSpec()))


def spec_of(x: jax.Array) -> PartitionSpec:
    """Returns how `x` is sharded over Explicit axes."""
    return jax.typeof(x).sharding.spec


def gathered(x: jax.Array) -> jax.Array:
    """Returns `x` replicated over the Explicit axes, along which JAX refuses to sort or index."""
    if not any(spec_of(x)):
        return x
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    assert isinstance(sharding, NamedSharding)
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))


def _varying_axes(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).mat.varying


def _vary(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = tuple(sorted(axes - _varying_axes(x)))
    return lax.pcast(x, missing, to="varying") if missing else x


def varying_alike(tree: Tree, *axes: str) -> Tree:
    """Marks every array of `tree` as varying over each manual axis that any of them varies over.

    A custom VJP that takes the result need not sum the gradients of replicated weights, because the
    transpose of this cast does.

    Args:
      tree: A pytree of arrays.
      *axes: Further manual axes, along which the devices are about to compute different things.
    """
    ranks = [lax.axis_index(axis) for axis in axes]
    varying = frozenset().union(*map(_varying_axes, jax.tree.leaves((tree, ranks))))
    return jax.tree.map(lambda x: _vary(x, varying), tree)


def zeros_varying_like(x: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Returns zeros that vary over the same manual axes as `x`, as a loop's carry must."""
    return _vary(jnp.zeros(shape, dtype), _varying_axes(x))
