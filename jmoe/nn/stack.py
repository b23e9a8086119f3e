"""Makes a stack of layers out of single ones, and takes them out again.

A stack is one `MoE` whose arrays each have a leading axis of layers, as `nnx.scan` takes it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jmoe.nn import metadata
from jmoe.nn.layer import MoE


@jax.transfer_guard("allow")
def stack_layers(make_layer: Callable[[int], MoE], indices: Sequence[int]) -> MoE:
    """Returns the stack of `make_layer(index)` for each of `indices`.

    The stack is filled in place, so only one layer exists beside it at any time.
    """
    stack = make_layer(indices[0])
    expected = _described(stack)
    stack = jax.tree.map(functools.partial(_repeated, count=len(indices)), stack)
    arrays, structure = jax.tree.flatten(stack)
    for position, index in enumerate(indices[1:], start=1):
        layer = make_layer(index)
        found = _described(layer)
        for key in expected | found:
            if (first := expected.get(key)) != (other := found.get(key)):
                raise ValueError(
                    f"layer {indices[0]} has {key}={first!s:.100} and layer {index} has "
                    f"{other!s:.100}, so they cannot be one stack; load them one by one, or as "
                    "several stacks"
                )
        rows = jax.tree.leaves(layer)
        arrays = [_with_row(array, position, row) for array, row in zip(arrays, rows, strict=True)]
        del layer, rows
    stack = jax.tree.unflatten(structure, arrays)
    metadata.annotate(stack)
    return stack


def take_layer(stack: MoE, position: int) -> MoE:
    """Returns one layer of a stack."""
    layer = jax.tree.map(lambda array: array[position], stack)
    metadata.annotate(layer, leading=())
    return layer


def _described(layer: MoE) -> dict[str, Any]:
    """Returns what all layers of a stack must share, by a name that an error can show."""
    described: dict[str, Any] = dict(vars(layer.config))
    for path, node in nnx.iter_graph(layer):
        name = ".".join(map(str, path))
        if isinstance(node, nnx.Variable):
            described[name] = f"{node.get_value().dtype}{list(node.get_value().shape)}"
        elif path and not isinstance(node, nnx.Pytree) and not str(path[-1]).startswith("_"):
            described[name] = node
    return described


def _repeated(array: jax.Array, count: int) -> jax.Array:
    """Returns `count` copies of an array, each sharded as it is."""
    sharding = None
    if isinstance(own := array.sharding, NamedSharding):
        spec = PartitionSpec(None, *own.spec) if any(own.spec) else PartitionSpec()
        sharding = NamedSharding(own.mesh, spec)
    return jax.jit(_broadcast, static_argnums=1, out_shardings=sharding)(array, count)


def _with_row(stack: jax.Array, position: int, row: jax.Array) -> jax.Array:
    sharding = stack.sharding if isinstance(stack.sharding, NamedSharding) else None
    update = jax.jit(_update, donate_argnums=0, out_shardings=sharding)
    # Waiting frees this row before the next layer is read.
    return update(stack, position, row).block_until_ready()


def _broadcast(array: jax.Array, count: int) -> jax.Array:
    return jnp.broadcast_to(array, (count, *array.shape))


def _update(stack: jax.Array, position: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, row, position, axis=0)
