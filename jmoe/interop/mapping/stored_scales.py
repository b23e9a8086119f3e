"""Finds the scales of a quantized matrix among a model's tensors, and checks their shapes."""

import dataclasses

import ml_dtypes
import numpy as np

from jmoe.interop.files.checkpoint import TensorSource
from jmoe.interop.mapping.derived import shared_by_experts
from jmoe.interop.mapping.layouts import Layout
from jmoe.interop.mapping.lookup import common_dtype, is_present, renamed
from jmoe.interop.mapping.slices import Conversion, LazyArray, Shape, TensorSlice, unchanged
from jmoe.quant import blocks
from jmoe.quant.formats import Format
from jmoe.utils.checks import FLOAT_DTYPES

_FLOAT32, _UINT8 = np.dtype(np.float32), np.dtype(np.uint8)
# From the dtype of stored scales to `Format.scale`.
_SCALE_KINDS = dict.fromkeys(FLOAT_DTYPES, "float32") | {"float8_e4m3fn": "e4m3"}
_SCALE_KINDS |= {"uint8": "ue8m0", "float8_e8m0fnu": "ue8m0"}


def _reciprocal(x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):  # The checks of scales report these.
        return np.float32(1) / x.astype(np.float32)


# From a name's pattern to the conversion of its value, which is the same in both directions.
# compressed-tensors divides by its global scales, where jmoe and the other tools multiply.
GLOBAL_SCALES: dict[str, Conversion] = {
    "{tensor}_scale_2": unchanged,
    "{tensor}_weight_scale_2": unchanged,
    "{tensor}_global_scale": _reciprocal,
}
INPUT_SCALES: dict[str, Conversion] = {
    "{module}.input_scale": unchanged,
    "{module}.input_scale_2": unchanged,
    "{tensor}_input_scale": unchanged,
    "{module}.activation_scale": unchanged,
    "{tensor}_activation_scale": unchanged,
    "{module}.input_global_scale": _reciprocal,
}


def scale_kind(tensors: TensorSource, where: TensorSlice) -> str:
    """Returns the `Format.scale` that the dtype of some scales stands for."""
    if (dtype := common_dtype(tensors, where).name) not in _SCALE_KINDS:
        raise ValueError(
            f"{where.names[0]!r} has dtype {dtype}; a scale is one of {list(_SCALE_KINDS)}"
        )
    return _SCALE_KINDS[dtype]


def find_scales(
    tensors: TensorSource, where: TensorSlice, layout: Layout
) -> tuple[Format, LazyArray]:
    """Checks that a matrix's scales fit one of a layout's blocks.

    Args:
      tensors: The model.
      where: A slice with the name of the scales and the shape `[E, N, K]` of the matrix.
      layout: The layout of the matrix.

    Returns:
      The format, and the scales `[E, ceil(N / n), ceil(K / k)]` for its blocks of n by k.
    """
    kind, first = scale_kind(tensors, where), where.names[0]
    grids = {block: _scale_grid(where, block) for block in layout.blocks}
    found = tensors.read(first).shape
    if kind == "float32" and (None, None) in grids and _is_one_for_all(tensors, where):
        scale = LazyArray(tensors, TensorSlice(where.name, (1, 1, 1)), _FLOAT32, exact=True)
        return _format(layout, (None, None), kind), shared_by_experts(scale, where.shape[0])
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

    dtype = _FLOAT32 if kind == "float32" else common_dtype(tensors, where)
    scales = LazyArray(tensors, grid, dtype, exact=True)
    if kind == "ue8m0":
        scales = LazyArray(tensors, grid, _UINT8, as_bytes=True, exact=True)
    elif kind == "float32" and _are_ue8m0_as_floats(scales):
        kind = "ue8m0"
        scales = LazyArray(tensors, grid, _UINT8, decode=_exponents, encode=powers_of_two)
    return _format(layout, block, kind), scales


def find_scalars(
    tensors: TensorSource, where: TensorSlice, patterns: dict[str, Conversion], shape: Shape
) -> LazyArray | None:
    """Finds one float32 for each expert of the matrix at `where`, under any of the `patterns`.

    Returns an array `[E, *shape]`, or `None` if no pattern matches a tensor.
    """
    for pattern, convert in patterns.items():
        if not is_present(tensors, named := renamed(where, pattern)):
            continue
        is_shared = _is_one_for_all(tensors, named)
        scalars = TensorSlice(named.name, (1 if is_shared else where.shape[0], *shape))
        if (dtype := common_dtype(tensors, scalars)).name not in FLOAT_DTYPES:
            raise ValueError(f"{scalars.names[0]!r} has dtype {dtype.name}; store it as float32")
        for name in scalars.names:
            if tensors.read(name).size != scalars.stored_shape[0]:
                raise scalars.shape_error(name, tensors.read(name).shape)
        found = LazyArray(tensors, scalars, _FLOAT32, decode=convert, encode=convert, exact=True)
        return shared_by_experts(found, where.shape[0]) if is_shared else found
    return None


def powers_of_two(exponents: np.ndarray) -> np.ndarray:
    """Converts UE8M0 scales, which are uint8 exponents with a bias of 127, to float32."""
    return exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def _exponents(scales: np.ndarray) -> np.ndarray:
    """Returns the exponent bits of float scales, which undoes `powers_of_two`."""
    return (scales.astype(np.float32).view(np.uint32) >> 23).astype(np.uint8)


def _format(layout: Layout, block: blocks.Block, kind: str) -> Format:
    return Format(layout.element, block, kind)  # type: ignore[arg-type]


def _is_one_for_all(tensors: TensorSource, where: TensorSlice) -> bool:
    """Returns whether a stack of several experts has a single number, as ModelOpt gives it."""
    return not where.is_per_expert and where.shape[0] > 1 and tensors.read(where.name).size == 1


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
