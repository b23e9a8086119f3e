"""Compiles layers ahead of time (AOT), for GPUs and TPUs that this machine does not have.

Nothing compiled here can run. It shows that a compiler accepts a program, and how much memory the
program needs.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered
from jax.typing import DTypeLike

import jmoe
from benchmarks.common.absent_gpus import targeting
from benchmarks.common.sorted_layer import sorted_layer
from jmoe.parallel import ExpertParallel
from jmoe.quant import Recipe
from jmoe.sharding.specs import spec_for

_TOPOLOGIES = {
    "v5e": "v5e:2x4",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x4",
    "tpu7x": "tpu7x:2x2x1",
    "v6e pod": "v6e:16x16",
}
# Each generation's `device_kind`, and the number of cores in one device.
_TPU_KINDS = {
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 1),
}


@functools.cache
def tpus(generation: str) -> list[jax.Device]:
    """Returns the TPUs of one of `_TOPOLOGIES`, which programs can be compiled for.

    This loads libtpu, which can query a cloud metadata server, so it refuses to run with a network.
    """
    has_routes = len(Path("/proc/net/route").read_text().splitlines()) > 1
    if has_routes or os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
        raise RuntimeError("libtpu must run without a network; use the Makefile's TPU targets")
    return topologies.get_topology_desc(_TOPOLOGIES[generation], "tpu").devices


def described_tpus(generation: str, count: int) -> AbstractMesh:
    """Returns a mesh of `count` TPUs that needs no libtpu. Programs can only be lowered for it."""
    device = AbstractDevice(*_TPU_KINDS[generation], "tpu")
    return AbstractMesh((count,), ("expert",), (AxisType.Auto,), abstract_device=device)


def lower_for(mesh: Mesh | AbstractMesh, function: Callable[..., Any], *arguments: Any) -> Lowered:
    """Lowers `function` for the devices of `mesh` and the shapes of `arguments`.

    An array with three axes is taken to be a stack of experts, and is sharded over the mesh. All
    other arrays are replicated.
    """

    def place(x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, PartitionSpec("expert") if x.ndim == 3 else PartitionSpec())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    platforms = None if isinstance(mesh, Mesh) else (mesh.abstract_device.platform,)
    is_gpu = isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "gpu"
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        targeting(mesh.devices.flat[0]) if is_gpu else contextlib.nullcontext(),
    ):
        traced = jax.jit(function).trace(*jax.tree.map(place, arguments))
        return traced.lower(lowering_platforms=platforms)


def compile_for(
    devices: Sequence[jax.Device], function: Callable[..., Any], *arguments: Any
) -> Compiled:
    """Compiles what `lower_for` returns for a mesh of `devices`."""
    return lower_for(_mesh(devices), function, *arguments).compile()


def lower_layer(
    mesh: Mesh | AbstractMesh,
    config: jmoe.MoEConfig,
    num_tokens: int,
    *,
    train: bool,
    recipe: Recipe | str | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    dispatch: str = "auto",
) -> Lowered:
    """Lowers one step of a layer, with expert parallelism if `mesh` has several devices.

    Args:
      mesh: The devices, along one axis named "expert".
      config: The layer's sizes and routing.
      num_tokens: The batch size over all devices.
      train: Whether to lower the forward and the backward pass, with float weights. Otherwise only
        the forward pass is lowered, with weights that are already quantized if there is a recipe.
      recipe: The layer's recipe.
      dtype: The type of the input and of the float weights.
      dispatch: The dispatcher's name, as `ExpertParallel` takes it.
    """

    def make_layer() -> jmoe.MoE:
        layer = jmoe.MoE(config, param_dtype=dtype, recipe=recipe, rngs=nnx.Rngs(0))
        if recipe is not None and not train:
            layer.quantize()
        return layer

    def forward(layer: jmoe.MoE, x: jax.Array) -> jax.Array:
        return layer(x)[0]

    def loss(layer: jmoe.MoE, x: jax.Array) -> jax.Array:
        return jnp.sum(forward(layer, x).astype(jnp.float32) ** 2)

    layer = nnx.eval_shape(make_layer)
    layer.parallel = ExpertParallel(mesh, dispatch=dispatch) if mesh.size > 1 else None
    x = jax.ShapeDtypeStruct((num_tokens, config.hidden_size), dtype)
    return lower_for(mesh, jax.grad(loss, (0, 1)) if train else forward, layer, x)


def compile_layer(
    devices: Sequence[jax.Device], config: jmoe.MoEConfig, num_tokens: int, **keywords: Any
) -> Compiled:
    """Compiles what `lower_layer` returns for a mesh of `devices`, with the same keywords."""
    return lower_layer(_mesh(devices), config, num_tokens, **keywords).compile()


def abstract_layer(config: jmoe.MoEConfig, parallel: ExpertParallel, **keywords: Any) -> jmoe.MoE:
    """Returns a layer whose variables have shapes and shardings, but no data.

    The axes of `parallel.mesh` must be of type Auto. The keywords go to `jmoe.MoE`.
    """
    layer = nnx.eval_shape(lambda: jmoe.MoE(config, rngs=nnx.Rngs(0), **keywords))
    layer.parallel = parallel
    for path, variable in nnx.to_flat_state(nnx.state(layer)):
        spec = spec_for(parallel, path[1]) if path[0] == "experts" else PartitionSpec()
        variable.set_value(variable.get_value().update(sharding=NamedSharding(parallel.mesh, spec)))
    return layer


def compile_peer(
    device: jax.Device, config: jmoe.MoEConfig, num_tokens: int, matmul: Callable[..., jax.Array]
) -> Compiled:
    """Compiles the training step of `compile_layer` for `sorted_layer`, the baseline.

    `matmul` is the other library's grouped matmul, called as `matmul(rows, w, group_sizes)`.
    """
    e, h, i = config.num_experts, config.hidden_size, config.intermediate_size

    def loss(x: jax.Array, router: jax.Array, *weights: jax.Array) -> jax.Array:
        routing = config.routing(jnp.dot(x, router, preferred_element_type=jnp.float32))
        return jnp.sum(sorted_layer(matmul, x, routing, list(weights)).astype(jnp.float32) ** 2)

    shapes = (num_tokens, h), (h, e), (e, h, i), (e, h, i), (e, i, h)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    return compile_for([device], jax.grad(loss, range(len(arrays))), *arrays)


def temporary_mib(compiled: Compiled) -> float:
    """Returns the MiB that a program needs beyond its arguments and results."""
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def _mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), ("expert",))
