"""The changes to a block's tensors that make them hold a layer's arrays."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.activations import as_function
from jmoe.interop.mapping.find import Block
from jmoe.interop.mapping.read import PARTS, SCALED_INPUTS, Arrays, layer_arrays
from jmoe.interop.mapping.slices import Piece
from jmoe.nn.layer import MoE
from jmoe.quant import blocks
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format, takes_static_scale
from jmoe.quant.rounding import quantize, static_scale

_TRAINING_ONLY = ("capacity_factor", "input_jitter")


def check_layer(block: Block, layer: MoE) -> None:
    """Requires a layer that the block's config and tensors can stand for."""
    if not isinstance(layer, MoE):
        raise TypeError(f"layer {block.layer} must be a jmoe.MoE, not {type(layer).__name__}")
    for name in (field.name for field in dataclasses.fields(block.config)):
        ours, theirs = getattr(layer.config, name), getattr(block.config, name)
        if name == "activation":
            ours, theirs = as_function(ours), as_function(theirs)
        if ours != theirs and name not in _TRAINING_ONLY:
            raise ValueError(
                f"the layer has {name}={ours!r}, but layer {block.layer} of "
                f"{block.tensors.source} has {theirs!r}; pass a layer with that model's config"
            )


def edited_tensors(block: Block, layer: MoE) -> dict[str, np.ndarray]:
    """Those of a block's tensors that must change, in their stored layout, dtype and format."""
    check_layer(block, layer)
    pairs = list(_pairs(block, jax.tree.map(_on_host, layer_arrays(layer))))
    edited: dict[str, np.ndarray] = {}
    for piece, array in pairs:
        for name, values in _by_tensor(piece, array):
            tensor = edited[name] if name in edited else block.tensors.read(name)
            if not _holds(piece, tensor, values):
                edited[name] = _with_values(piece, name, tensor, values)
    # Where gate and up share one stored scale, the second has now overwritten the first.
    for piece, array in pairs:
        for name, values in _by_tensor(piece, array) if piece.exact else ():
            stored = piece.decode(piece.window(edited[name])) if name in edited else values
            found, wanted = stored.astype(np.float32), values.astype(np.float32)
            if not np.allclose(found, wanted, rtol=1e-6, atol=0, equal_nan=True):
                raise ValueError(
                    f"{name!r} is one scale for gate and up, but the layer has two; "
                    "call layer.dequantize() first"
                )
    return edited


def quantize_together(matrices: list[Any], format: Format) -> list[QuantizedArray]:
    """Quantizes gate and up. Engines fuse them, so a scale for a whole matrix must cover both."""
    scale = None
    if takes_static_scale(format):
        largest = [blocks.largest_magnitude(jnp.asarray(w), (-2, -1)) for w in matrices]
        scale = static_scale(jnp.stack(largest).max(axis=0), format)
    return [quantize(w, format, scale=scale) for w in matrices]


def check_finite(name: str, array: Any) -> None:
    """Requires weights that quantizing would not turn into whole blocks of NaN."""
    if not jnp.isfinite(array).all():
        raise ValueError(f"{name!r} holds NaN or inf, which cannot be quantized; mend the weights")


def _pairs(block: Block, arrays: Arrays) -> Iterator[tuple[Piece, Any]]:
    """Each stored piece, with the array that it must come to hold."""
    for path, stored in block.pieces.items():
        if tuple(arrays[path].shape) != stored.shape:
            raise ValueError(
                f"the layer's {path} has shape {list(arrays[path].shape)}, but "
                f"{block.slots[path].names[0]!r} needs {list(stored.shape)}; pass a single layer"
            )
    for part in PARTS:
        for scale, matrices in SCALED_INPUTS.items():
            paths = [path for m in matrices if (path := f"{part}.{m}") in block.pieces]
            arrays |= _in_stored_format(block, {path: arrays[path] for path in paths})
            if f"{part}.{scale}" in arrays:
                yield from _static_scale_pairs(block, paths, arrays[f"{part}.{scale}"])
    for path, stored in block.pieces.items():
        yield from zip(jax.tree.leaves(stored), jax.tree.leaves(arrays[path]), strict=True)


def _in_stored_format(block: Block, matrices: Arrays) -> Arrays:
    """Quantizes the floats whose place holds codes."""
    floats: dict[Format, Arrays] = {}
    for path, w in matrices.items():
        name, format = block.slots[path].names[0], getattr(block.pieces[path], "format", None)
        if isinstance(w, QuantizedArray):
            if w.format != format:
                raise ValueError(
                    f"the layer's {path} holds codes in format '{w.format}', but {name!r} holds "
                    f"{format or 'floats'}; call layer.dequantize() first, and to change a "
                    "checkpoint's format use quantize_checkpoint"
                )
        elif format is not None:
            floats.setdefault(format, {})[path] = w
    quantized: Arrays = {}
    for format, group in floats.items():
        quantized |= _quantize_each_expert(group, format)
    return quantized


def _quantize_each_expert(matrices: Arrays, format: Format) -> Arrays:
    """One at a time, since a layer that was spread over a mesh may not fit on one device."""
    experts = []
    for together in zip(*matrices.values(), strict=True):
        for path, w in zip(matrices, together, strict=True):
            check_finite(path, w)
        experts.append(jax.device_get(quantize_together(list(together), format)))
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *experts)
    return dict(zip(matrices, stacked, strict=True))


def _static_scale_pairs(block: Block, paths: list[str], scale: Any) -> list[tuple[Piece, Any]]:
    if not all(path in block.input_scales for path in paths):
        raise ValueError(
            f"the layer is calibrated, but {block.slots[paths[0]].names[0]!r} has no static scale "
            "to hold the result; drop the scales with jmoe.apply_recipe(layer, None)"
        )
    pieces = [block.input_scales[path] for path in paths]
    if np.array_equal(np.max([piece.whole() for piece in pieces], axis=0), scale):
        return []
    return [(piece, scale) for piece in pieces]


def _on_host(array: Any) -> np.ndarray:
    if not getattr(array, "is_fully_addressable", True) and not array.is_fully_replicated:
        raise ValueError(
            "the layer lies partly on other hosts; replicate it with jax.device_put, "
            "and write it from one process"
        )
    return np.asarray(array)


def _by_tensor(piece: Piece, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    names = piece.slot.names
    return zip(names, np.split(array, len(names)), strict=True)


def _holds(piece: Piece, tensor: np.ndarray, values: np.ndarray) -> bool:
    """Compares bits, so that NaN and the sign of zero count."""
    stored = piece.decode(piece.window(tensor)).astype(values.dtype, copy=False)
    bits = f"u{values.itemsize}"
    return np.array_equal(stored.view(bits), values.view(bits))


def _with_values(piece: Piece, name: str, tensor: np.ndarray, values: np.ndarray) -> np.ndarray:
    values = piece.encode(values)
    with np.errstate(over="ignore"):
        rounded = values.astype(piece.window(tensor).dtype)
    if piece.exact and not np.array_equal(rounded, values) and values.dtype == np.float32:
        tensor, rounded = tensor.astype(np.float32), values
    if rounded.dtype != values.dtype and (np.isinf(rounded) & ~np.isinf(values)).any():
        raise ValueError(
            f"{name!r} is stored as {tensor.dtype.name}, and the layer has values past its range; "
            "use a source with a wider dtype"
        )
    tensor = tensor.copy()
    piece.window(tensor)[...] = rounded
    return tensor
