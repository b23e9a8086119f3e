"""Building a layer from a block's arrays, and taking the arrays out of a layer again."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jmoe.config import MoEConfig
from jmoe.interop.mapping.find import Block
from jmoe.interop.mapping.slices import Piece
from jmoe.nn.layer import MoE
from jmoe.nn.parts import fork_routing_stream, read_weights, write_weights
from jmoe.nn.placement import by_expert
from jmoe.parallel.expert_parallel import ExpertParallel, initial_slots, size_of
from jmoe.quant.formats import takes_static_scale
from jmoe.quant.recipes import Recipe, RecipeLike, as_recipe
from jmoe.sharding.specs import check_blocks, spec_for
from jmoe.utils.checks import check_float_dtype
from jmoe.utils.meshes import fitted
from jmoe.weights import ExpertWeights, check_stored_format

Arrays = dict[str, Any]  # By path in the layer's state, such as "experts.up".
PARTS = ("experts", "shared")
# The matrices that multiply the activations that each static scale is for.
SCALED_INPUTS = {"input_scale": ("gate", "up"), "hidden_scale": ("down",)}


def read_layer(
    block: Block,
    *,
    recipe: RecipeLike = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    dequantize: bool = False,
    rngs: nnx.Rngs | None = None,
) -> MoE:
    """A layer with a copy of a block's arrays. The keywords are those of `load_moe`."""
    if param_dtype is not None:
        check_float_dtype("param_dtype", param_dtype)
    layer = empty_layer(
        block.config, recipe=recipe, backend=backend, parallel=parallel, dtype=dtype
    )
    sources = block.pieces | _static_scales(block, as_recipe(recipe))
    if not dequantize:
        _check_codes(block, as_recipe(recipe), parallel)
    if parallel is not None and layer.slot_experts is not None:
        sources["slot_experts"] = initial_slots(parallel, block.config.num_experts)
    arrays = {}
    for path, source in sources.items():
        is_parameter = isinstance(source, Piece) and not source.exact
        place = functools.partial(_place, path, param_dtype if is_parameter else None, parallel)
        arrays[path] = jax.tree.map(place, source)
    fill_layer(layer, arrays, nnx.Rngs(0) if rngs is None else rngs)
    if dequantize:
        layer.dequantize(np.float32 if param_dtype is None else param_dtype)
    layer.eval()
    return layer


def _check_codes(block: Block, recipe: Recipe, parallel: ExpertParallel | None) -> None:
    """Requires stored formats that the layer can run, before any of its weights is read."""
    for path, piece in block.pieces.items():
        check_stored_format(repr(block.slots[path].names[0]), piece, recipe)
    if parallel is not None:
        width = block.config.intermediate_size // size_of(parallel, parallel.tensor_axis)
        check_blocks(parallel, weights_of(block.pieces, "experts"), recipe, width)


def _static_scales(block: Block, recipe: Recipe) -> Arrays:
    """The stored scales of activations, where the recipe rounds them as the producer did."""
    scales, format = {}, recipe.activations
    if format is None or not takes_static_scale(format):
        return {}
    for part in PARTS:
        for name, matrices in SCALED_INPUTS.items():
            found = [
                block.input_scales[path].whole()
                for path in (f"{part}.{matrix}" for matrix in matrices)
                if path in block.input_scales
                and block.pieces[path].format.element == format.element
            ]
            if found:
                scales[f"{part}.{name}"] = np.max(found, axis=0)
    return scales


def _place(
    path: str, dtype: DTypeLike | None, parallel: ExpertParallel | None, source: Any
) -> jax.Array:
    """Copies an array to its devices, each of which reads only its own part.

    Args:
      path: The path in the layer's state of the array, or of the matrix that it is a part of.
      dtype: What to cast it to, if anything.
      parallel: How the layer is spread, or `None` for the default device.
      source: An array or a `Piece`. It is read one index of its first axis at a time.
    """
    part, _, name = path.partition(".")
    rows, spec = np.arange(source.shape[0]), PartitionSpec()
    if parallel is not None and part == "experts":
        rows, spec = initial_slots(parallel, len(rows)), spec_for(parallel, name)
    shape = (len(rows), *source.shape[1:])
    dtype = jax.dtypes.canonicalize_dtype(source.dtype if dtype is None else dtype)

    def read(index: tuple[slice, ...] | None) -> np.ndarray:
        index = index or (slice(None),) * len(shape)
        shard = np.empty([len(range(n)[i]) for n, i in zip(shape, index, strict=True)], dtype)
        for position, row in enumerate(rows[index[0]]):
            shard[position] = source[row][index[1:]]
        return shard

    if parallel is None:
        # Waiting frees the host's copy before the next array is read.
        return jax.device_put(read(None)).block_until_ready()
    sharding = NamedSharding(parallel.mesh, fitted(spec, shape, parallel.mesh))
    return jax.make_array_from_callback(shape, sharding, read).block_until_ready()


def empty_layer(config: MoEConfig, **keywords: Any) -> MoE:
    """A layer whose arrays are only shapes."""
    return nnx.eval_shape(lambda: MoE(config, rngs=nnx.Rngs(0), **keywords))


def fill_layer(layer: MoE, arrays: Arrays, rngs: nnx.Rngs) -> None:
    """Gives an empty layer its arrays."""
    for path, array in arrays.items():
        part, _, name = path.rpartition(".")
        if part not in PARTS:
            owner = getattr(layer, part) if part else layer
            setattr(owner, name, type(getattr(owner, name))(array))
    for part in PARTS:
        if (module := getattr(layer, part)) is not None:
            write_weights(module, weights_of(arrays, part))
    if layer.rngs is not None:
        layer.rngs = fork_routing_stream(rngs)


def weights_of(arrays: Arrays, part: str) -> ExpertWeights:
    """The arrays of the routed or the shared experts."""
    named = {path.partition(".")[2]: a for path, a in arrays.items() if path.startswith(f"{part}.")}
    return ExpertWeights(**named)


def layer_arrays(layer: MoE) -> Arrays:
    """A layer's weights, with each expert once and in order wherever its copies live."""
    state = by_expert(layer, nnx.state(layer))
    layer = nnx.clone(layer)
    nnx.update(layer, state)
    variables = {f"router.{name}": getattr(layer.router, name) for name in _ROUTER}
    variables["shared_gate"] = layer.shared_gate
    arrays = {path: v.get_value() for path, v in variables.items() if v is not None}
    for part in PARTS:
        if (module := getattr(layer, part)) is not None:
            named = vars(read_weights(module)).items()
            arrays |= {f"{part}.{name}": array for name, array in named if array is not None}
    return arrays


_ROUTER = ("weight", "bias", "selection_bias")
