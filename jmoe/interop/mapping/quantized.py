"""Recognizing a quantized matrix, in any of the spellings that its producers have."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jmoe.interop.files.checkpoint import Tensors
from jmoe.interop.mapping.slices import Piece, Shape, Slot, unchanged
from jmoe.quant import blocks
from jmoe.quant.array import QuantizedArray
from jmoe.quant.elements import ELEMENTS
from jmoe.quant.formats import Format, has_global_scale
from jmoe.utils.checks import FLOAT_DTYPES

_FLOAT32, _UINT8 = np.dtype(np.float32), np.dtype(np.uint8)
_TENSOR, _CHANNEL, _SQUARE, _MX, _NV = (None, None), (1, None), (128, 128), (1, 32), (1, 16)
_MODELOPT = {"FP8": _TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": _CHANNEL, "MXFP8": _MX}
_MODELOPT |= {"FP8_PB_WO": _SQUARE}
_FP8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_SCALES = dict.fromkeys(FLOAT_DTYPES, "float32") | {"float8_e4m3fn": "e4m3"}
_SCALES |= {"uint8": "ue8m0", "float8_e8m0fnu": "ue8m0"}


class _Spelling(NamedTuple):
    """Names made from the float tensor's name, `{tensor}`, and from that of its `{module}`."""

    codes: str
    scales: str
    elements: dict[str, str]  # By the dtype of the codes.
    always_out_in: bool = False  # Whatever the float tensor's order of axes.


_PLAIN = _FP8 | {"uint8": "e2m1", "int8": "e2m1"}
_SPELLINGS = (
    _Spelling("{tensor}", "{tensor}_scale_inv", _PLAIN),
    _Spelling("{tensor}", "{tensor}_scale", _PLAIN),
    _Spelling("{tensor}", "{module}.scale", _PLAIN),
    _Spelling("{tensor}_packed", "{tensor}_scale", {"uint8": "e2m1", "int32": "int4"}),
    _Spelling("{tensor}_blocks", "{tensor}_scales", {"uint8": "e2m1"}, always_out_in=True),
)


def _reciprocal(x: np.ndarray) -> np.ndarray:
    return np.float32(1) / x.astype(np.float32)


# compressed-tensors divides by its global scales, and the others multiply.
_GLOBAL_SCALES = {"{tensor}_scale_2": unchanged, "{tensor}_global_scale": _reciprocal}
_INPUT_SCALES = {
    "{module}.input_scale": unchanged,
    "{module}.activation_scale": unchanged,
    "{tensor}_activation_scale": unchanged,
    "{module}.input_global_scale": _reciprocal,
}


class Found(NamedTuple):
    """A quantized matrix.

    Attributes:
      matrix: A `QuantizedArray` whose leaves are `Piece`s.
      input_scale: The static scale of the activations that it multiplies, `[E]`.
      names: All of its tensors.
    """

    matrix: QuantizedArray
    input_scale: Piece | None
    names: set[str]


def find_codes(tensors: Tensors, slot: Slot) -> Found | None:
    """The matrix in a slot, if it is stored with scales."""
    for spelling in _SPELLINGS:
        values, scales = _named(slot, spelling.codes), _named(slot, spelling.scales)
        if values.names[0] in tensors.names and _is_present(tensors, scales):
            break
    else:
        return None
    if spelling.always_out_in:
        values, scales = (dataclasses.replace(s, transposed=False) for s in (values, scales))
    dtype = common_dtype(tensors, values)
    if dtype.name not in spelling.elements:
        first = next(i for i, name in enumerate(scales.names) if name in tensors.names)
        raise ValueError(
            f"{values.names[first]!r} has dtype {dtype.name}, so nothing uses its scale "
            f"{scales.names[first]!r}; remove the scale, or restore the codes that it belongs to"
        )
    element = spelling.elements[dtype.name]
    format, scale_piece = _scales(tensors, scales, element)
    is_relative = has_global_scale(format)
    global_scale = _scalars(tensors, slot, _GLOBAL_SCALES, (1, 1)) if is_relative else None
    if is_relative and global_scale is None:
        suffix = "_global_scale" if spelling.codes.endswith("_packed") else "_scale_2"
        raise missing(tensors, slot.names[0] + suffix, "NVFP4")
    parts: Any = _values(tensors, values, element), scale_piece, global_scale
    input_scale = _scalars(tensors, slot, _INPUT_SCALES, ())
    names = {name for piece in (*parts, input_scale) if piece for name in piece.slot.names}
    names |= set(_named(slot, "{tensor}_shape").names)
    matrix = QuantizedArray(parts[0], parts[1], format, global_scale=parts[2])
    return Found(matrix, input_scale, names)


def missing(tensors: Tensors, name: str, needed_by: str = "its config") -> ValueError:
    """The error for a tensor that is not there."""
    return ValueError(
        f"{tensors.source} has no tensor {name!r}, which {needed_by} calls for; "
        "download or save the model again"
    )


def common_dtype(tensors: Tensors, slot: Slot) -> np.dtype:
    """The dtype of a slot's tensors, which must all be there. Floats may differ in width."""
    dtypes = {}
    for name in slot.names:
        if name not in tensors.names:
            raise missing(tensors, name)
        dtypes[tensors.read(name).dtype] = name
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if all(dtype.name in FLOAT_DTYPES for dtype in dtypes):
        return _FLOAT32
    found = " and ".join(f"{name!r} is {dtype.name}" for dtype, name in dtypes.items())
    raise ValueError(f"{found}, but a layer holds all experts in one format; quantize all or none")


def _named(slot: Slot, pattern: str) -> Slot:
    name = pattern.format(tensor=slot.name, module=slot.name.removesuffix(".weight"))
    return dataclasses.replace(slot, name=name)


def _is_present(tensors: Tensors, slot: Slot) -> bool:
    return any(name in tensors.names for name in slot.names)


def _values(tensors: Tensors, slot: Slot, element: str) -> Piece:
    per_byte = ELEMENTS[element].per_byte
    if per_byte > 1 and (slot.transposed or slot.shape[-1] % per_byte):
        raise ValueError(
            f"{slot.names[0]!r} holds 4-bit codes of a transposed or odd-sized matrix, whose "
            "packing jmoe does not know; load the unquantized model"
        )
    slot = dataclasses.replace(slot, shape=(*slot.shape[:2], slot.shape[-1] // per_byte))
    for name in slot.names:
        tensor = tensors.read(name)
        found = tensor.shape
        if tensor.ndim == 4:  # gpt-oss gives each block an axis of its own.
            found = (*found[:2], found[2] * found[3])
        if not (found and slot.fits((*found[:-1], found[-1] * tensor.itemsize))):
            words = (*slot.shape[:2], slot.shape[-1] // tensor.itemsize)
            raise dataclasses.replace(slot, shape=words).mismatch(name, tensor.shape)
    return Piece(tensors, slot, np.dtype(ELEMENTS[element].dtype), as_bytes=per_byte > 1)


def _fits_loosely(slot: Slot, found: Shape) -> bool:
    """Producers leave out, or add, axes of size 1 in scales."""
    if len(found) == len(slot.stored_shape) - (slot.stored_shape[0] == 1):
        return slot.fits(found)
    return [n for n in found if n != 1] == [n for n in slot.stored_shape if n != 1]


def _scales(tensors: Tensors, slot: Slot, element: str) -> tuple[Format, Piece]:
    """The format and the scales of the matrix whose shape `slot` has."""
    dtype, first = common_dtype(tensors, slot), slot.names[0]
    if (kind := _SCALES.get(dtype.name)) is None:
        raise ValueError(f"{first!r} has dtype {dtype.name}; a scale is one of {list(_SCALES)}")
    grids = {block: _grid(slot, block) for block in _allowed_blocks(tensors, element, kind)}
    found = tensors.read(first).shape
    block = next((b for b, grid in grids.items() if _fits_loosely(grid, found)), next(iter(grids)))
    rows = block[0] or 1
    if slot.half is not None and rows > 1 and (slot.interleaved or slot.shape[1] % rows):
        raise ValueError(
            f"{first!r} has blocks of {rows} rows that hold parts of both gate and up; "
            "quantize the two apart, or with blocks of one row"
        )
    grid = grids[block]
    for name in grid.names:
        if not _fits_loosely(grid, found := tensors.read(name).shape):
            raise grid.mismatch(name, found)

    piece = Piece(tensors, grid, _FLOAT32 if kind == "float32" else dtype, exact=True)
    if kind == "ue8m0":
        piece = Piece(tensors, grid, _UINT8, as_bytes=True, exact=True)
    elif kind == "float32" and _are_widened_exponents(piece):
        kind, piece = "ue8m0", Piece(tensors, grid, _UINT8, decode=_exponents, encode=powers_of_two)
    return Format(element, block, kind), piece  # type: ignore[arg-type]


def _are_widened_exponents(piece: Piece) -> bool:
    """DeepSeek stores UE8M0 scales as float32."""
    if piece.tensors.quantization.get("scale_fmt") != "ue8m0":
        return False
    scales = piece.whole()
    return np.array_equal(scales, powers_of_two(_exponents(scales)))


def _exponents(scales: np.ndarray) -> np.ndarray:
    return (scales.astype(np.float32).view(np.uint32) >> 23).astype(np.uint8)


def powers_of_two(exponents: np.ndarray) -> np.ndarray:
    """UE8M0 scales as float32."""
    return exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def _grid(slot: Slot, block: blocks.Block) -> Slot:
    half = None if block[0] is None else slot.half
    return dataclasses.replace(slot, shape=blocks.grid_shape(slot.shape, block), half=half)


def _allowed_blocks(tensors: Tensors, element: str, kind: str) -> list[blocks.Block]:
    """Blocks come from the config, because with partial blocks the shapes do not settle them."""
    if element == "e2m1":
        return [_NV if kind == "e4m3" else _MX]
    try:
        declared = _declared_blocks(tensors.quantization, 4 if element == "int4" else 8)
        declared = [Format("e4m3", block).block for block in declared]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"the quantization config of {tensors.source} does not state its blocks "
            f"({type(error).__name__}: {error}); restore the one that came with the weights"
        ) from None
    if element == "int4":
        return declared or [(1, 128), _CHANNEL]
    return declared or ([_MX, _SQUARE] if kind == "ue8m0" else [_TENSOR, _CHANNEL, _SQUARE])


def _declared_blocks(config: dict[str, Any], bits: int) -> list[Any]:
    config = config.get("quantization", config)
    found = [config["weight_block_size"]] if config.get("weight_block_size") else []
    for entry in (config, *(config.get("quantized_layers") or {}).values()):
        if bits == 8 and entry.get("quant_algo") in _MODELOPT:
            found.append(_MODELOPT[entry["quant_algo"]])
    for group in (config.get("config_groups") or {}).values():
        if (weights := group.get("weights")) and weights["num_bits"] == bits:
            if weights.get("block_structure"):
                found.append(weights["block_structure"])
            elif (weights.get("group_size") or 0) > 0:
                found.append((1, weights["group_size"]))
            else:
                found.append(_CHANNEL if weights.get("strategy") == "channel" else _TENSOR)
    return found


def _scalars(
    tensors: Tensors, slot: Slot, spellings: dict[str, Callable[..., np.ndarray]], shape: Shape
) -> Piece | None:
    """One float32 for each expert, if any of the spellings is there."""
    for pattern, convert in spellings.items():
        scalars = Slot(_named(slot, pattern).name, (slot.shape[0], *shape))
        if not _is_present(tensors, scalars):
            continue
        if (dtype := common_dtype(tensors, scalars)).name not in FLOAT_DTYPES:
            raise ValueError(f"{scalars.names[0]!r} has dtype {dtype.name}; store it as float32")
        for name in scalars.names:
            if tensors.read(name).size != scalars.stored_shape[0]:
                raise scalars.mismatch(name, tensors.read(name).shape)
        return Piece(tensors, scalars, _FLOAT32, decode=convert, encode=convert, exact=True)
    return None
