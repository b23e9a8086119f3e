"""Builds a `jmoe.MoE` from a model's stored tensors."""

import functools
import warnings
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jmoe.config import MoEConfig
from jmoe.interop.families.passed_over import warn_of_passed_over_keys
from jmoe.interop.mapping.derived import DecodedMatrix
from jmoe.interop.mapping.find import PROJECTIONS, StoredLayer
from jmoe.interop.mapping.scale_values import check_static_scales
from jmoe.interop.mapping.slices import LazyArray
from jmoe.nn import metadata
from jmoe.nn.layer import MoE
from jmoe.nn.parts import fork_routing_stream, write_weights
from jmoe.nn.precision import recipes_of
from jmoe.parallel.expert_parallel import ExpertParallel, initial_slots, size_of
from jmoe.quant.array import QuantizedArray
from jmoe.quant.elements import INTEGER_ELEMENTS
from jmoe.quant.formats import takes_static_scale
from jmoe.quant.recipes import Recipe, RecipeLike
from jmoe.sharding.specs import check_blocks, spec_for
from jmoe.utils.checks import check_float_dtype
from jmoe.utils.meshes import fitted
from jmoe.weights import ExpertWeights, check_stored_format

# A pytree of a layer's arrays, by path in its state, such as "experts.up". A quantized matrix is
# one `QuantizedArray`.
Arrays = dict[str, Any]
# The attributes of a layer that hold the routed experts and the shared expert.
PARTS = ("experts", "shared")
# From each static activation scale in a layer to the matrices that multiply that activation.
SCALED_INPUTS = {"input_scale": ("gate", "up"), "hidden_scale": ("down",)}


@jax.transfer_guard("allow")
def read_layer(
    stored: StoredLayer,
    *,
    recipe: RecipeLike = None,
    shared_recipe: RecipeLike = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    dequantize: bool = False,
    rngs: nnx.Rngs | None = None,
) -> MoE:
    """Returns a layer that holds a copy of the stored arrays. The keywords are `load_moe`'s."""
    if param_dtype is not None:
        check_float_dtype("param_dtype", param_dtype)
    warn_of_passed_over_keys(stored.tensors.source, stored.tensors.hf_config, stored.config)
    stored.check_scales()
    if recipe is not None and shared_recipe is None and _excludes_shared_expert(stored):
        shared_recipe = Recipe()
    layer = abstract_layer(
        stored.config,
        recipe=recipe,
        shared_recipe=shared_recipe,
        backend=backend,
        parallel=parallel,
        dtype=dtype,
    )
    recipes = dict(zip(PARTS, recipes_of(layer), strict=True))
    sources: Arrays = stored.arrays | _static_scales(stored, recipes)
    if not dequantize:
        _check_formats(stored, recipes, parallel)
        _warn_of_decoded_matrices(stored)
    else:
        _warn_of_new_integer_scales(stored, recipes)
    if parallel is not None and layer.slot_experts is not None:
        sources["slot_experts"] = initial_slots(parallel, stored.config.num_experts)
    arrays = {}
    for path, source in sources.items():
        is_parameter = isinstance(source, LazyArray) and not source.exact
        put = functools.partial(to_devices, path, param_dtype if is_parameter else None, parallel)
        arrays[path] = jax.tree.map(put, source)
        if path in PROJECTIONS and len(source.shape) == 3:  # A layer holds these only as floats.
            arrays[path] = _as_floats(arrays[path], param_dtype)
    fill_layer(layer, arrays, nnx.Rngs(0) if rngs is None else rngs)
    if dequantize:
        layer.dequantize(np.float32 if param_dtype is None else param_dtype)
    layer.eval()
    return layer


def _excludes_shared_expert(stored: StoredLayer) -> bool:
    """Returns whether the routed experts are quantized, and the shared expert is not."""
    has_shared = "shared.up" in stored.arrays
    return has_shared and bool(stored.format_of("experts.up")) and not stored.format_of("shared.up")


def _as_floats(single: jax.Array | QuantizedArray, dtype: DTypeLike | None) -> jax.Array:
    """Returns the one matrix in `single [1, N, K]`, on the devices that hold it."""
    dtype = np.float32 if dtype is None else dtype
    return (single.dequantize(dtype) if isinstance(single, QuantizedArray) else single)[0]


def abstract_layer(
    config: MoEConfig,
    *,
    recipe: RecipeLike,
    backend: str,
    shared_recipe: RecipeLike = None,
    parallel: ExpertParallel | None = None,
    dtype: DTypeLike | None = None,
) -> MoE:
    """Returns a layer whose arrays are only shapes, so that no weights are drawn or allocated."""
    # Unlike `nnx.eval_shape`, this does not look the logical axis names up in the mesh.
    return jax.eval_shape(
        lambda: MoE(
            config,
            recipe=recipe,
            shared_recipe=shared_recipe,
            backend=backend,
            parallel=parallel,
            dtype=dtype,
            rngs=nnx.Rngs(0),
        )
    )


def fill_layer(layer: MoE, arrays: Arrays, rngs: nnx.Rngs) -> None:
    """Gives an `abstract_layer` its arrays and, if it trains with noise, a stream from `rngs`."""
    for path, array in arrays.items():
        part, _, name = path.rpartition(".")
        if part not in PARTS:
            owner = getattr(layer, part) if part else layer
            setattr(owner, name, type(getattr(owner, name))(array))
    for part in PARTS:
        if (module := getattr(layer, part)) is not None:
            write_weights(module, _weights_of(arrays, part))
    metadata.annotate(layer)
    if layer.rngs is not None:
        layer.rngs = fork_routing_stream(rngs)


def _weights_of(arrays: Arrays, part: str) -> ExpertWeights:
    """Collects the arrays of one of the `PARTS`."""
    named = {path.partition(".")[2]: a for path, a in arrays.items() if path.startswith(f"{part}.")}
    return ExpertWeights(**named)


def _check_formats(
    stored: StoredLayer, recipes: dict[str, Recipe], parallel: ExpertParallel | None
) -> None:
    """Checks that the stored formats suit the recipe and the mesh, before any weight is read."""
    for path, array in stored.arrays.items():
        if (part := path.partition(".")[0]) in PARTS and isinstance(array, QuantizedArray):
            name = repr(stored.slices[path].names[0])
            name += ", whose recipe shared_recipe= can set," if part == "shared" else ""
            check_stored_format(name, array, recipes[part])
    if parallel is not None:
        local_size = stored.config.intermediate_size // size_of(parallel, parallel.tensor_axis)
        check_blocks(
            parallel, _weights_of(stored.arrays, "experts"), recipes["experts"], local_size
        )


def _warn_of_decoded_matrices(stored: StoredLayer) -> None:
    """Warns of codes that become floats, and so take several times their memory."""
    if paths := [path for path, a in stored.arrays.items() if isinstance(a, DecodedMatrix)]:
        warnings.warn(
            f"{stored.tensors.source} reorders or scales the columns of {', '.join(paths)} (g_idx "
            "or pre_quant_scale), which no format of jmoe holds, so those load as floats; choose "
            "their dtype with param_dtype=, and pass dequantize=True to silence this",
            stacklevel=2,
        )


def _warn_of_new_integer_scales(stored: StoredLayer, recipes: dict[str, Recipe]) -> None:
    """Warns of a recipe that looks like the stored format, and yet changes every weight."""
    for path in stored.arrays:
        recipe, format = recipes.get(path.partition(".")[0]), stored.format_of(path)
        if recipe and format and format.element in INTEGER_ELEMENTS and format == recipe.weights:
            warnings.warn(
                f"recipe '{recipe}' chooses its scales anew, which moves the "
                f"{format.element.upper()} weights of {stored.tensors.source} by up to several "
                "percent; to train under the stored scales, use jmoe.round_to_grid",
                stacklevel=2,
            )
            return


def _static_scales(stored: StoredLayer, recipes: dict[str, Recipe]) -> Arrays:
    """Reads the static activation scales `[E]` that each part's recipe can use."""
    scales = {}
    for part, recipe in recipes.items():
        if (format := recipe.activations) is None or not takes_static_scale(format):
            continue
        for name, matrices in SCALED_INPUTS.items():
            found = [
                stored.input_scales[path]
                for path in (f"{part}.{matrix}" for matrix in matrices)
                if stored.input_elements.get(path) == format.element
            ]
            for each in found:
                check_static_scales(each)
            if found:
                scales[f"{part}.{name}"] = served_scale(name, found)
    return scales


def served_scale(name: str, stored: list[LazyArray]) -> np.ndarray:
    """Returns the static scale `[E]` that an engine makes of those of the `SCALED_INPUTS[name]`.

    That is the largest, over the matrices and over all experts. Each call takes the largest
    `input_scale` itself, so that one keeps each expert's own.
    """
    by_expert = np.max([each.materialize() for each in stored], axis=0)
    return by_expert if name == "input_scale" else np.full_like(by_expert, by_expert.max())


def to_devices(
    path: str,
    dtype: DTypeLike | None,
    parallel: ExpertParallel | None,
    source: LazyArray | np.ndarray,
) -> jax.Array:
    """Copies an array to its devices, reading for each device only that device's shard.

    Args:
      path: The array's path in the layer's state. For codes or scales, the path of their matrix.
      dtype: The dtype to cast to, or `None` to keep the source's.
      parallel: How the layer is sharded, or `None` for the default device.
      source: The array. It is read one expert at a time, which bounds the host's memory.

    Returns:
      The array. Under `parallel`, an array of the routed experts has a row for each slot.
    """
    part, _, name = path.partition(".")
    source_rows, spec = np.arange(source.shape[0]), PartitionSpec()
    if parallel is not None and part == "experts":
        source_rows, spec = initial_slots(parallel, len(source_rows)), spec_for(parallel, name)
    shape = (len(source_rows), *source.shape[1:])
    dtype = jax.dtypes.canonicalize_dtype(source.dtype if dtype is None else dtype)

    def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
        index = index or (slice(None),) * len(shape)
        shard = np.empty([len(range(n)[i]) for n, i in zip(shape, index, strict=True)], dtype)
        for position, row in enumerate(source_rows[index[0]]):
            shard[position] = source[row][index[1:]]
        return shard

    # Waiting for the transfer frees the host's copy before the next array is read.
    if parallel is None:
        return jax.device_put(read_shard(None)).block_until_ready()
    sharding = NamedSharding(parallel.mesh, fitted(spec, shape, parallel.mesh))
    return jax.make_array_from_callback(shape, sharding, read_shard).block_until_ready()
