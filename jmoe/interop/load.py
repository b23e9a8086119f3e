"""From a checkpoint's tensors to a layer."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jmoe.checks import FLOAT_DTYPES, check_count
from jmoe.config import MoEConfig
from jmoe.interop.checkpoint import Checkpoint, Source
from jmoe.interop.families import Family, Naming, Settings, family_of
from jmoe.nn.layer import MoE
from jmoe.nn.parts import fork_routing_stream
from jmoe.parallel import ExpertParallel
from jmoe.quant.recipes import RecipeLike
from jmoe.weights import MATRICES


def moe_layers(source: Source, *, revision: str | None = None) -> list[int]:
    """The indices of a model's MoE layers, from its config alone.

    Args:
      source: A folder, or a Hugging Face model id.
      revision: For a model id, the branch, tag or commit.
    """
    return _moe_layers(Settings(Checkpoint(source, revision).config))


def _moe_layers(settings: Settings) -> list[int]:
    family = family_of(settings)
    return [
        i for i in range(settings.count("num_hidden_layers")) if family.is_moe_layer(settings, i)
    ]


def load_moe(
    source: Source,
    layer: int,
    *,
    revision: str | None = None,
    recipe: RecipeLike = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    rngs: nnx.Rngs | None = None,
) -> MoE:
    """Loads one layer's MoE block, in evaluation mode. It computes what transformers' block does.

    Args:
      source: A folder, or a Hugging Face model id, of which only the shards needed are downloaded.
      layer: The index of the decoder layer.
      revision: For a model id, the branch, tag or commit.
      recipe, backend, parallel, dtype: As in `MoE`. Each device reads only its own experts.
      param_dtype: The dtype to cast the parameters to. `None` keeps the stored ones.
      rngs: For a model that trains with noise, its source. By default `nnx.Rngs(0)`.
    """
    check_count("layer", layer, minimum=0)
    checkpoint = Checkpoint(source, revision)
    settings = Settings(checkpoint.config)
    if layer not in (layers := _moe_layers(settings)):
        raise ValueError(
            f"layer {layer} of {checkpoint.source} is not an MoE layer; choose from {layers}"
        )
    family = family_of(settings)
    config = family.config(settings)
    module = nnx.eval_shape(
        lambda: MoE(
            config,
            recipe=recipe,
            backend=backend,
            parallel=parallel,
            dtype=dtype,
            param_dtype=np.float32 if param_dtype is None else param_dtype,
            rngs=nnx.Rngs(0),
        )
    )

    block = _Block(checkpoint, family, config, layer)
    mesh, axis = (parallel.mesh, parallel.expert_axis) if parallel else (None, None)
    module.router.weight = _parameter(list(block.router()), param_dtype, mesh, None)
    for name in MATRICES:
        setattr(module.experts, name, _parameter(block.experts(name), param_dtype, mesh, axis))
    if module.rngs is not None:
        module.rngs = fork_routing_stream(nnx.Rngs(0) if rngs is None else rngs)
    module.eval()
    return module


class _Block:
    """The tensors of one layer's block, each checked against the config when it is read."""

    def __init__(
        self, checkpoint: Checkpoint, family: Family, config: MoEConfig, layer: int
    ) -> None:
        self._checkpoint, self._config, self._layer = checkpoint, config, layer

        def num_found(naming: Naming) -> int:
            return len(self._names(naming) & checkpoint.files.keys())

        self._naming = max(family.namings, key=num_found)
        prefix = self._naming.block.format(layer=layer)
        present = {name for name in checkpoint.files if name.startswith(prefix)}
        if unknown := sorted(present - self._names(self._naming)):
            raise ValueError(
                f"{checkpoint.source} has {unknown[0]!r} in an MoE block, which its config does "
                "not call for; jmoe will not leave a tensor out, and reads unquantized checkpoints"
            )

    def router(self) -> np.ndarray:
        """`[E, H]`."""
        return self._read(self._naming.router, (self._config.num_experts, self._config.hidden_size))

    def experts(self, matrix: str) -> list[np.ndarray]:
        """Each expert's gate, up or down."""
        config, naming, name = self._config, self._naming, getattr(self._naming, matrix)
        rows, columns = config.intermediate_size, config.hidden_size
        if matrix == "down":
            rows, columns = columns, rows
        is_fused = matrix != "down" and naming.gate == naming.up
        shape = (2 * rows if is_fused else rows, columns)
        if "{expert}" in name:
            tensors = [self._read(name, shape, expert) for expert in range(config.num_experts)]
        else:
            tensors = list(self._read(name, (config.num_experts, *shape)))
        return [tensor[-rows:] if matrix == "up" else tensor[:rows] for tensor in tensors]

    def _names(self, naming: Naming) -> set[str]:
        return {
            (naming.block + name).format(layer=self._layer, expert=expert)
            for name in (naming.router, naming.gate, naming.up, naming.down)
            for expert in range(self._config.num_experts)
        }

    def _read(self, name: str, shape: tuple[int, ...], expert: int = 0) -> np.ndarray:
        name = (self._naming.block + name).format(layer=self._layer, expert=expert)
        tensor = self._checkpoint.read(name)
        if tensor.dtype.name not in FLOAT_DTYPES:
            raise ValueError(
                f"{name!r} has dtype {tensor.dtype.name}; jmoe reads {', '.join(FLOAT_DTYPES)}"
            )
        if tensor.shape != shape:
            raise ValueError(
                f"{name!r} has shape {list(tensor.shape)}, but config.json calls for "
                f"{list(shape)}; check that the config belongs to these weights"
            )
        return tensor


def _parameter(
    parts: list[np.ndarray], dtype: DTypeLike | None, mesh: Mesh | None, axis: str | None
) -> nnx.Param:
    """Stacks one array for each expert. Sharded over `axis`, a device reads only its own."""
    dtype = jax.dtypes.canonicalize_dtype(dtype or jnp.result_type(*{p.dtype for p in parts}))

    def stack(index: tuple[slice, ...] | None) -> np.ndarray:
        return np.stack(parts[index[0]] if index else parts, dtype=dtype, casting="unsafe")

    if mesh is None:
        return nnx.Param(jax.device_put(stack(None)))
    shape, placement = (len(parts), *parts[0].shape), NamedSharding(mesh, PartitionSpec(axis))
    return nnx.Param(jax.make_array_from_callback(shape, placement, stack))
