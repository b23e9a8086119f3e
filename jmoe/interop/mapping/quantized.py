"""Recognizes a quantized matrix in a checkpoint, whichever tool wrote it.

A quantized matrix is stored as a tensor of codes and a tensor of scales. NVFP4 adds a global scale,
and some checkpoints add a static scale for the matrix's input. Each tool names these differently.
"""

import dataclasses
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jmoe.interop.files.checkpoint import TensorSource
from jmoe.interop.mapping.scale_blocks import allowed_blocks
from jmoe.interop.mapping.slices import Conversion, LazyArray, Shape, TensorSlice, unchanged
from jmoe.quant import blocks
from jmoe.quant.array import QuantizedArray
from jmoe.quant.elements import ELEMENTS
from jmoe.quant.formats import Format, has_global_scale
from jmoe.utils.checks import FLOAT_DTYPES

_FLOAT32, _UINT8 = np.dtype(np.float32), np.dtype(np.uint8)
# From the dtype of stored scales to `Format.scale`.
_SCALE_KINDS = dict.fromkeys(FLOAT_DTYPES, "float32") | {"float8_e4m3fn": "e4m3"}
_SCALE_KINDS |= {"uint8": "ue8m0", "float8_e8m0fnu": "ue8m0"}


class _Convention(NamedTuple):
    """One way of naming the codes and scales of a matrix.

    Attributes:
      codes, scales: Patterns for the two names. `{tensor}` is the name that the float matrix would
        have, and `{module}` is that name without its final ".weight".
      elements: From the dtype of the stored codes to `Format.element`.
      always_out_in: Whether the codes are `[out, in]` even if the float matrix is transposed.
    """

    codes: str
    scales: str
    elements: dict[str, str]
    always_out_in: bool = False


_FP8_OR_FP4 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "uint8": "e2m1", "int8": "e2m1"}
_CONVENTIONS = (
    # transformers and DeepSeek-V3.
    _Convention("{tensor}", "{tensor}_scale_inv", _FP8_OR_FP4),
    # vLLM, ModelOpt, and the FP8 formats of compressed-tensors.
    _Convention("{tensor}", "{tensor}_scale", _FP8_OR_FP4),
    # DeepSeek-V4.
    _Convention("{tensor}", "{module}.scale", _FP8_OR_FP4),
    # The 4-bit formats of compressed-tensors.
    _Convention("{tensor}_packed", "{tensor}_scale", {"uint8": "e2m1", "int32": "int4"}),
    # gpt-oss.
    _Convention("{tensor}_blocks", "{tensor}_scales", {"uint8": "e2m1"}, always_out_in=True),
)


def _reciprocal(x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):  # The checks of scales report these.
        return np.float32(1) / x.astype(np.float32)


# From a name's pattern to the conversion of its value, which is the same in both directions.
# compressed-tensors divides by its global scales, where jmoe and the other tools multiply.
_GLOBAL_SCALES: dict[str, Conversion] = {
    "{tensor}_scale_2": unchanged,
    "{tensor}_global_scale": _reciprocal,
}
_INPUT_SCALES: dict[str, Conversion] = {
    "{module}.input_scale": unchanged,
    "{module}.activation_scale": unchanged,
    "{tensor}_activation_scale": unchanged,
    "{module}.input_global_scale": _reciprocal,
}


class StoredQuantization(NamedTuple):
    """A quantized matrix as a model stores it.

    Attributes:
      matrix: A `QuantizedArray` `[E, out, in]` whose leaves are `LazyArray`s.
      input_scale: The static scale `[E]` of the activations that the matrix multiplies, if stored.
      names: The names of all its tensors.
    """

    matrix: QuantizedArray
    input_scale: LazyArray | None
    names: set[str]


def find_quantization(tensors: TensorSource, where: TensorSlice) -> StoredQuantization | None:
    """Finds and checks the codes and scales that stand in for the float matrix at `where`.

    Returns `None` if no convention has both codes and scales for the matrix.
    """
    for convention in _CONVENTIONS:
        codes, scales = _renamed(where, convention.codes), _renamed(where, convention.scales)
        if codes.names[0] in tensors.names and _is_present(tensors, scales):
            break
    else:
        return None
    if convention.always_out_in:
        codes, scales = (dataclasses.replace(s, transposed=False) for s in (codes, scales))
    dtype = common_dtype(tensors, codes)
    if dtype.name not in convention.elements:
        first = next(i for i, name in enumerate(scales.names) if name in tensors.names)
        raise ValueError(
            f"{codes.names[first]!r} has dtype {dtype.name}, so nothing uses its scale "
            f"{scales.names[first]!r}; remove the scale, or restore the codes that it belongs to"
        )
    element = convention.elements[dtype.name]
    format, lazy_scales = _find_scales(tensors, scales, element)
    global_scale = None
    if has_global_scale(format):
        global_scale = _find_scalars(tensors, where, _GLOBAL_SCALES, (1, 1))
        if global_scale is None:
            suffix = "_global_scale" if convention.codes.endswith("_packed") else "_scale_2"
            raise missing_tensor_error(tensors, where.names[0] + suffix, "NVFP4")
    # These pytree leaves stand in for JAX arrays until `read_layer` maps over them.
    leaves: Any = _find_codes(tensors, codes, element), lazy_scales, global_scale
    input_scale = _find_scalars(tensors, where, _INPUT_SCALES, ())
    names = {name for array in (*leaves, input_scale) if array for name in array.where.names}
    names |= set(_renamed(where, "{tensor}_shape").names)  # compressed-tensors adds this to INT4.
    matrix = QuantizedArray(leaves[0], leaves[1], format, global_scale=leaves[2])
    return StoredQuantization(matrix, input_scale, names)


def missing_tensor_error(
    tensors: TensorSource, name: str, needed_by: str = "its config"
) -> ValueError:
    """Returns the error for a model that lacks the tensor `name`."""
    return ValueError(
        f"{tensors.source} has no tensor {name!r}, which {needed_by} calls for; "
        "download or save the model again"
    )


def common_dtype(tensors: TensorSource, where: TensorSlice) -> np.dtype:
    """Returns the dtype that a slice's tensors share, after checking that all are present.

    Experts in different float dtypes give float32. Any other mixture is an error.
    """
    dtypes = {}
    for name in where.names:
        if name not in tensors.names:
            raise missing_tensor_error(tensors, name)
        dtypes[tensors.read(name).dtype] = name
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if all(dtype.name in FLOAT_DTYPES for dtype in dtypes):
        return _FLOAT32
    found = " and ".join(f"{name!r} is {dtype.name}" for dtype, name in dtypes.items())
    raise ValueError(f"{found}, but a layer holds all experts in one format; quantize all or none")


def powers_of_two(exponents: np.ndarray) -> np.ndarray:
    """Converts UE8M0 scales, which are uint8 exponents with a bias of 127, to float32."""
    return exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def _exponents(scales: np.ndarray) -> np.ndarray:
    """Returns the exponent bits of float scales, which undoes `powers_of_two`."""
    return (scales.astype(np.float32).view(np.uint32) >> 23).astype(np.uint8)


def _renamed(where: TensorSlice, pattern: str) -> TensorSlice:
    """Returns the same slice of the tensors that a `_Convention`'s pattern names."""
    name = pattern.format(tensor=where.name, module=where.name.removesuffix(".weight"))
    return dataclasses.replace(where, name=name)


def _is_present(tensors: TensorSource, where: TensorSlice) -> bool:
    """Returns whether the model has at least one of a slice's tensors."""
    return any(name in tensors.names for name in where.names)


def _find_codes(tensors: TensorSource, where: TensorSlice, element: str) -> LazyArray:
    """Checks the shapes of a matrix's codes. `where` has the float matrix's shape `[E, N, K]`.

    4-bit codes are read as bytes `[E, N, K / 2]`, whichever integer dtype they are packed in.
    """
    per_byte = ELEMENTS[element].per_byte
    if per_byte > 1 and (where.transposed or where.shape[-1] % per_byte):
        raise ValueError(
            f"{where.names[0]!r} holds 4-bit codes of a transposed or odd-sized matrix, whose "
            "packing jmoe does not know; load the unquantized model"
        )
    where = dataclasses.replace(where, shape=(*where.shape[:2], where.shape[-1] // per_byte))
    for name in where.names:
        tensor = tensors.read(name)
        found = tensor.shape
        if tensor.ndim == 4:  # gpt-oss gives each block an axis of its own.
            found = (*found[:2], found[2] * found[3])
        if not (found and where.fits((*found[:-1], found[-1] * tensor.itemsize))):
            in_words = (*where.shape[:2], where.shape[-1] // tensor.itemsize)
            raise dataclasses.replace(where, shape=in_words).shape_error(name, tensor.shape)
    return LazyArray(tensors, where, np.dtype(ELEMENTS[element].dtype), as_bytes=per_byte > 1)


def _find_scales(
    tensors: TensorSource, where: TensorSlice, element: str
) -> tuple[Format, LazyArray]:
    """Works out a matrix's format from its scales, and checks their shapes.

    Args:
      tensors: The model.
      where: A slice with the name of the scales and the shape `[E, N, K]` of the matrix.
      element: The type of the matrix's codes.

    Returns:
      The format, and the scales `[E, ceil(N / n), ceil(K / k)]` for its blocks of n by k.
    """
    dtype, first = common_dtype(tensors, where), where.names[0]
    if (kind := _SCALE_KINDS.get(dtype.name)) is None:
        raise ValueError(
            f"{first!r} has dtype {dtype.name}; a scale is one of {list(_SCALE_KINDS)}"
        )
    grids = {block: _scale_grid(where, block) for block in allowed_blocks(tensors, element, kind)}
    found = tensors.read(first).shape
    # If no block fits, the first one gives the expected shape in the error below.
    block = next((b for b, grid in grids.items() if _scales_fit(grid, found)), next(iter(grids)))
    rows = block[0] or 1
    if where.half is not None and rows > 1 and (where.interleaved or where.shape[1] % rows):
        raise ValueError(
            f"{first!r} has blocks of {rows} rows that hold parts of both gate and up; "
            "quantize the two apart, or with blocks of one row"
        )
    grid = grids[block]
    for name in grid.names:
        if not _scales_fit(grid, found := tensors.read(name).shape):
            raise grid.shape_error(name, found)

    scales = LazyArray(tensors, grid, _FLOAT32 if kind == "float32" else dtype, exact=True)
    if kind == "ue8m0":
        scales = LazyArray(tensors, grid, _UINT8, as_bytes=True, exact=True)
    elif kind == "float32" and _are_ue8m0_as_floats(scales):
        kind = "ue8m0"
        scales = LazyArray(tensors, grid, _UINT8, decode=_exponents, encode=powers_of_two)
    return Format(element, block, kind), scales  # type: ignore[arg-type]


def _scale_grid(where: TensorSlice, block: blocks.Block) -> TensorSlice:
    """Returns the slice that holds one scale for each block of the matrix that `where` has."""
    half = None if block[0] is None else where.half  # A scale for all rows covers gate and up.
    return dataclasses.replace(where, shape=blocks.grid_shape(where.shape, block), half=half)


def _scales_fit(grid: TensorSlice, found: Shape) -> bool:
    """Returns whether scales of shape `found` fit `grid`. Tools add or drop axes of size 1."""
    if len(found) == len(grid.stored_shape) - (grid.stored_shape[0] == 1):
        return grid.fits(found)
    return [n for n in found if n != 1] == [n for n in grid.stored_shape if n != 1]


def _are_ue8m0_as_floats(scales: LazyArray) -> bool:
    """Returns whether float scales are declared as UE8M0, as DeepSeek's are, and truly are so."""
    if scales.tensors.quantization.get("scale_fmt") != "ue8m0":
        return False
    values = scales.materialize()
    return np.array_equal(values, powers_of_two(_exponents(values)))


def _find_scalars(
    tensors: TensorSource, where: TensorSlice, patterns: dict[str, Conversion], shape: Shape
) -> LazyArray | None:
    """Finds one float32 for each expert of the matrix at `where`, under any of the `patterns`.

    Returns an array `[E, *shape]`, or `None` if no pattern matches a tensor.
    """
    for pattern, convert in patterns.items():
        scalars = TensorSlice(_renamed(where, pattern).name, (where.shape[0], *shape))
        if not _is_present(tensors, scalars):
            continue
        if (dtype := common_dtype(tensors, scalars)).name not in FLOAT_DTYPES:
            raise ValueError(f"{scalars.names[0]!r} has dtype {dtype.name}; store it as float32")
        for name in scalars.names:
            if tensors.read(name).size != scalars.stored_shape[0]:
                raise scalars.shape_error(name, tensors.read(name).shape)
        return LazyArray(tensors, scalars, _FLOAT32, decode=convert, encode=convert, exact=True)
    return None
