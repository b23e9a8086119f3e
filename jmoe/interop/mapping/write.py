"""Works out how a model's tensors must change to hold the arrays of a `jmoe.MoE`."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jmoe.activations import as_function
from jmoe.config import MoEConfig, shared_activation_of
from jmoe.interop.mapping.derived import DecodedMatrix, is_shared_by_experts, read_expert
from jmoe.interop.mapping.find import PROJECTIONS, StoredLayer
from jmoe.interop.mapping.lookup import common_dtype
from jmoe.interop.mapping.read import PARTS, SCALED_INPUTS, Arrays, served_scale
from jmoe.interop.mapping.siblings import sibling_of
from jmoe.interop.mapping.slices import LazyArray
from jmoe.nn import extras
from jmoe.nn.layer import MoE
from jmoe.nn.lora import has_adapter
from jmoe.nn.parts import read_weights
from jmoe.nn.placement import by_expert
from jmoe.nn.precision import recipes_of
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format
from jmoe.quant.fused import shares_scale
from jmoe.quant.grid import covering_scale, matrix_scale, requantize
from jmoe.quant.recipes import Recipe

# The fields of `MoEConfig` that may differ between a layer and the model that it is saved into.
_TRAINING_ONLY = ("capacity_factor", "input_jitter")
_ROUTER_ARRAYS = ("weight", "bias", "selection_bias")

Update = tuple[LazyArray, np.ndarray]  # A stored array, and the values that it must come to hold.


def check_layer(stored: StoredLayer, layer: MoE) -> None:
    """Checks that `layer` has the stored layer's config, so that it can be saved in its place."""
    if not isinstance(layer, MoE):
        raise TypeError(f"layer {stored.index} must be a jmoe.MoE, not {type(layer).__name__}")
    if name := differing_field(layer.config, stored.config):
        raise ValueError(
            f"the layer has {name}={getattr(layer.config, name)!r}, but layer {stored.index} of "
            f"{stored.tensors.source} has {getattr(stored.config, name)!r}; pass a layer with "
            "that model's config"
        )


@jax.transfer_guard("allow")
def check_siblings(stored: StoredLayer, layers: Mapping[int, MoE]) -> None:
    """Requires that two layers from one module agree on the shared expert that it holds once."""
    sibling = sibling_of(stored.tensors.hf_config, stored.index)
    if sibling is None or sibling not in layers:
        return
    ours, theirs = (jax.tree.leaves(layers[index].shared) for index in (stored.index, sibling))
    pairs = zip(map(to_host, ours), map(to_host, theirs), strict=False)
    if len(ours) != len(theirs) or not all(a.tobytes() == b.tobytes() for a, b in pairs):
        raise ValueError(
            f"layers {stored.index} and {sibling} have different shared experts, and the model has "
            "one for both; tie them with `second.shared = first.shared`"
        )


def differing_field(ours: MoEConfig, theirs: MoEConfig) -> str | None:
    """Returns the name of a field in which two configs differ outside training, if there is one."""
    for name in (field.name for field in dataclasses.fields(theirs)):
        one, other = getattr(ours, name), getattr(theirs, name)
        if name == "activation":
            one, other = as_function(one), as_function(other)
        elif name == "shared_activation":
            one, other = (as_function(shared_activation_of(each)) for each in (ours, theirs))
        if one != other and name not in _TRAINING_ONLY:
            return name
    return None


@jax.transfer_guard("allow")
@jax.disable_jit(False)  # Quantizing holds a NaN constant, at which `debug_nans` would stop.
def changed_tensors(
    stored: StoredLayer, layer: MoE, earlier: Mapping[str, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """Returns, by name, the new content of each stored tensor that differs from `layer`.

    The results have the stored layout, dtype and format. The model itself is not changed. A
    tensor that is among the `earlier` changes, which were another layer's, starts from those.
    """
    check_layer(stored, layer)
    arrays = jax.tree.map(to_host, _layer_arrays(layer))
    pairs = _updates(stored, arrays, recipes_of(layer))
    updates = [lazy.as_stored(array) for lazy, array in pairs]
    changed = {name: tensor for name, tensor in (earlier or {}).items() if name in stored.names}
    for lazy, array in updates:
        for name, values in _split_by_tensor(lazy, array):
            tensor = changed[name] if name in changed else stored.tensors.read(name)
            if not _already_holds(lazy, tensor, values):
                changed[name] = _with_values(lazy, name, tensor, values)
    for lazy, array in updates:
        if lazy.exact:
            _check_not_overwritten(lazy, array, changed)
    return changed


def check_finite(name: str, array: jax.Array | np.ndarray) -> None:
    """Refuses weights with NaN or inf, which quantizing would spread over a whole block."""
    is_finite = jnp.isfinite(array).all()
    if not isinstance(is_finite, jax.core.Tracer) and not is_finite:
        raise ValueError(f"{name!r} holds NaN or inf, which cannot be quantized; mend the weights")


def _layer_arrays(layer: MoE) -> Arrays:
    """Returns a layer's arrays with each expert once and in order, whatever its placement."""
    if has_adapter(layer):
        raise ValueError(
            "the layer has a LoRA adapter, for which a model's tensors have no place; call "
            "layer.merge_lora() first, or write the adapter with jmoe.interop.save_adapter"
        )
    state = by_expert(layer, nnx.state(layer))
    layer = nnx.clone(layer)
    nnx.update(layer, state)
    variables = {f"router.{name}": getattr(layer.router, name) for name in _ROUTER_ARRAYS}
    variables["shared_gate"] = layer.shared_gate
    arrays = {path: v.get_value() for path, v in variables.items() if v is not None}
    arrays |= extras.read(layer)
    for part in PARTS:
        if (module := getattr(layer, part)) is not None:
            named = vars(read_weights(module)).items()
            arrays |= {f"{part}.{name}": array for name, array in named if array is not None}
    paths = (".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(layer, nnx.Param)))
    if others := [path for path in paths if path not in arrays]:
        warnings.warn(
            f"the model has no tensors for the layer's parameters {others}, so they are left out; "
            "merge them into its weights, or save them apart",
            stacklevel=2,
        )
    return arrays


def to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        raise ValueError(
            "the layer lies partly on other hosts; replicate it with jax.device_put, "
            "and write it from one process"
        )
    return np.asarray(array)


def _updates(
    stored: StoredLayer, arrays: Arrays, recipes: tuple[Recipe, Recipe]
) -> Iterator[Update]:
    """Pairs each stored array with the layer's, after quantizing floats whose place holds codes."""
    singles = [p for p in PROJECTIONS if p in arrays and len(stored.arrays[p].shape) == 3]
    arrays |= {path: arrays[path][None] for path in singles}
    for path, old in stored.arrays.items():
        if tuple(arrays[path].shape) != old.shape:
            raise ValueError(
                f"the layer's {path} has shape {list(arrays[path].shape)}, but "
                f"{stored.slices[path].names[0]!r} needs {list(old.shape)}; pass a single layer"
            )
    if any(isinstance(old, DecodedMatrix) for old in stored.arrays.values()):
        stored = _as_codes(stored, arrays)
        # No recipe rounds such a matrix as its codes are rounded.
        routed, shared = (dataclasses.replace(recipe, weights=None) for recipe in recipes)
        recipes = routed, shared
    for path in singles:
        arrays |= _to_stored_format(stored, {path: arrays[path]}, Recipe())
    for part, recipe in zip(PARTS, recipes, strict=True):
        for scale, matrices in SCALED_INPUTS.items():
            paths = [path for m in matrices if (path := f"{part}.{m}") in stored.arrays]
            arrays |= _to_stored_format(stored, {path: arrays[path] for path in paths}, recipe)
            if f"{part}.{scale}" in arrays:
                values = arrays[f"{part}.{scale}"]
                yield from _static_scale_updates(stored, paths, scale, values, recipe)
    for path, old in stored.arrays.items():
        yield from zip(jax.tree.leaves(old), jax.tree.leaves(arrays[path]), strict=True)


def _as_codes(stored: StoredLayer, arrays: Arrays) -> StoredLayer:
    """Replaces each `DecodedMatrix` by its codes, and its floats in `arrays` by theirs."""
    stored = copy.copy(stored)
    for path, old in stored.arrays.items():
        if isinstance(old, DecodedMatrix) and not isinstance(arrays[path], QuantizedArray):
            arrays[path] = old.as_floats_of_codes(arrays[path])
            stored.arrays = stored.arrays | {path: old.codes}
    return stored


def _to_stored_format(stored: StoredLayer, matrices: Arrays, recipe: Recipe) -> Arrays:
    """Quantizes those float `matrices` that the model stores quantized, and returns only those.

    `matrices` is one fused set: gate and up, or down. Codes must be in the stored format.
    """
    floats_by_format: dict[Format, Arrays] = {}
    for path, w in matrices.items():
        name, format = stored.slices[path].names[0], stored.format_of(path)
        if isinstance(w, QuantizedArray):
            if w.format != format:
                raise ValueError(
                    f"the layer's {path} holds codes in format '{w.format}', but {name!r} holds "
                    f"{format or 'floats'}; call layer.dequantize() first, and to change a "
                    "checkpoint's format use quantize_checkpoint"
                )
        elif format is not None:
            floats_by_format.setdefault(format, {})[path] = w
    _check_shared_scale(stored, matrices)
    quantized: Arrays = {}
    for format, floats in floats_by_format.items():
        quantized |= _quantize_each_expert(stored, floats, is_trained=format == recipe.weights)
    return quantized


def _check_shared_scale(stored: StoredLayer, matrices: Arrays) -> None:
    """Requires codes with one scale for a fused set, wherever the model has one."""
    codes = {path: w for path, w in matrices.items() if isinstance(w, QuantizedArray)}
    formats = [w.format for w in codes.values()]
    if len(codes) < 2 or formats[0] != formats[1] or not shares_scale(formats[0]):
        return
    old: list[Any] = [stored.arrays[path] for path in codes]
    scales: list[Any] = list(map(matrix_scale, old))
    was_shared = np.equal(*(lazy.materialize() for lazy in scales))
    gate, up = map(matrix_scale, codes.values())
    if (was_shared & (gate != up)).any():
        raise ValueError(
            f"{stored.slices[min(codes)].names[0]!r} has one scale for gate and up, as engines "
            "need, but the layer has two; call layer.dequantize() first"
        )


def _quantize_each_expert(stored: StoredLayer, matrices: Arrays, *, is_trained: bool) -> Arrays:
    """Quantizes one expert at a time, since a sharded layer may not fit on one device.

    If the layer `is_trained` in the stored format, a block that has changed is rounded exactly as
    its recipe rounds it, with a float32 scale. Otherwise the stored scales change as little as
    they can, and keep their dtype.
    """
    old: list[Any] = [stored.arrays[path] for path in matrices]
    scale_dtype = np.dtype(np.float32)
    if not is_trained and old[0].format.scale == "float32":
        scale_dtype = common_dtype(stored.tensors, old[0].scales.where)
    for path, stack in matrices.items():
        for w in stack:
            check_finite(path, w)
    options: dict[str, Any] = {"keeps_near": not is_trained, "scale_dtype": scale_dtype}
    if is_shared_by_experts(shared := matrix_scale(old[0])):
        amax = max(float(np.abs(w).max()) for stack in matrices.values() for w in stack)
        options["fixed_scale"] = covering_scale(amax, shared[0].item(), old[0].format)
    experts = []
    for index, floats in enumerate(zip(*matrices.values(), strict=True)):
        grids = [read_expert(q, index) for q in old]
        experts.append(jax.device_get(requantize(list(floats), grids, **options)))
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *experts)
    return dict(zip(matrices, stacked, strict=True))


def _static_scale_updates(
    stored: StoredLayer, paths: list[str], name: str, scale: np.ndarray, recipe: Recipe
) -> list[Update]:
    """Stores the layer's static `scale [E]`, called `name`, with each matrix at `paths`."""
    element = recipe.activations and recipe.activations.element
    if not all(stored.input_elements.get(path, "") == element for path in paths):
        raise ValueError(
            f"the layer is calibrated, but {stored.slices[paths[0]].names[0]!r} has no static "
            f"scale for {element} codes; drop the scales with jmoe.apply_recipe(layer, None)"
        )
    old = [stored.input_scales[path] for path in paths]
    # Loading took the largest of several scales. If that is unchanged, all stay as stored.
    if np.array_equal(served_scale(name, old), scale):
        return []
    return [(lazy, scale) for lazy in old]


def _split_by_tensor(lazy: LazyArray, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Pairs the name of each of `lazy`'s tensors with the experts of `array` that go into it."""
    names = lazy.where.names
    return zip(names, np.split(array, len(names)), strict=True)


def _already_holds(lazy: LazyArray, tensor: np.ndarray, values: np.ndarray) -> bool:
    """Returns whether `tensor` holds `values` bit for bit, so that NaN and -0.0 compare rightly."""
    old = lazy.decode(lazy.select(tensor)).astype(values.dtype, copy=False)
    bits = f"u{values.itemsize}"
    return np.array_equal(old.view(bits), values.view(bits))


def _with_values(lazy: LazyArray, name: str, tensor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns a copy of the tensor `name` in which `lazy`'s part holds `values`."""
    values = lazy.encode(values)
    with np.errstate(over="ignore"):
        rounded = values.astype(lazy.select(tensor).dtype)
    if lazy.exact and not np.array_equal(rounded, values) and values.dtype == np.float32:
        tensor, rounded = tensor.astype(np.float32), values
    if rounded.dtype != values.dtype and (np.isinf(rounded) & ~np.isinf(values)).any():
        raise ValueError(
            f"{name!r} is stored as {tensor.dtype.name}, and the layer has values past its range; "
            "use a source with a wider dtype"
        )
    return lazy.with_values(tensor, rounded)


def _check_not_overwritten(
    lazy: LazyArray, array: np.ndarray, changed: dict[str, np.ndarray]
) -> None:
    """Checks that a scale survived. If gate and up share a stored scale, only one value can."""
    for name, values in _split_by_tensor(lazy, array):
        if name in changed:
            found = lazy.decode(lazy.select(changed[name])).astype(np.float32)
            if not np.allclose(found, values.astype(np.float32), rtol=1e-6, atol=0, equal_nan=True):
                raise ValueError(
                    f"{name!r} is one scale for gate and up, but the layer has two; "
                    "call layer.dequantize() first"
                )
