"""Finds the tensors of a quantized matrix, and checks them against the layouts of its config."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jmoe.interop.files.checkpoint import TensorSource
from jmoe.interop.mapping.declared import Declared, declared_layouts
from jmoe.interop.mapping.derived import decoded, multiplied
from jmoe.interop.mapping.layouts import LAYOUTS, Layout
from jmoe.interop.mapping.lookup import (
    common_dtype,
    first_name,
    is_present,
    missing_tensor_error,
    renamed,
)
from jmoe.interop.mapping.packing import PackedArray, Packing
from jmoe.interop.mapping.slices import Conversion, LazyArray, TensorSlice, unchanged
from jmoe.interop.mapping.stored_scales import (
    GLOBAL_SCALES,
    INPUT_SCALES,
    find_scalars,
    find_scales,
    scale_kind,
)
from jmoe.quant.array import QuantizedArray
from jmoe.quant.elements import ELEMENTS
from jmoe.quant.formats import Format, has_global_scale, has_zero_point
from jmoe.utils.checks import FLOAT_DTYPES

# Each different pair of a layout's name for the codes and one of its names for the scales.
_NAMES = list(dict.fromkeys((each.codes, (name,)) for each in LAYOUTS for name in each.scales))


class StoredQuantization(NamedTuple):
    """A quantized matrix as a model stores it.

    Attributes:
      matrix: A `QuantizedArray` `[E, out, in]` whose leaves are `LazyArray`s, or a `DecodedMatrix`.
      input_scale: The static scale `[E]` of the activations that the matrix multiplies, if stored.
      input_element: The type of the codes that this scale is for. It is `None` if the scale is for
        activations that were smoothed, which jmoe's never are.
      names: The names of all its tensors.
    """

    matrix: QuantizedArray | LazyArray
    input_scale: LazyArray | None
    input_element: str | None
    names: set[str]


def find_quantization(tensors: TensorSource, where: TensorSlice) -> StoredQuantization | None:
    """Finds and checks the codes and scales that stand in for the float matrix at `where`.

    Returns `None` if the model has no codes for the matrix.
    """
    if not (named := [pair for pair in _NAMES if _scales_of(tensors, where, *pair)]):
        _check_no_codes_without_scales(tensors, where)
        return None
    declared, errors = declared_layouts(tensors), []
    for layout in declared.layouts:
        if _has_dtypes(tensors, where, layout):
            try:
                return _find_parts(tensors, where, layout)
            except ValueError as error:
                errors.append(f"{error} (the tensors were read as {layout.name})")
    if declared.unsupported:
        raise ValueError(
            f"{tensors.source} is quantized as {' and as '.join(declared.unsupported)}, which jmoe "
            "does not read; load the unquantized model, or dequantize this one with the tool that "
            "made it" + "".join(f". Otherwise {error}" for error in errors[:1])
        )
    if errors:
        raise ValueError(errors[0])
    codes, (scales,) = named[0]
    raise _undeclared_error(tensors, renamed(where, codes), renamed(where, scales), declared)


def fits(tensors: TensorSource, where: TensorSlice, layout: Layout) -> bool:
    """Returns whether the model holds the matrix at `where` in a layout."""
    try:
        return _has_dtypes(tensors, where, layout) and bool(_find_parts(tensors, where, layout))
    except ValueError:
        return False


def check_not_quantized(tensors: TensorSource, where: TensorSlice) -> None:
    """Names packed codes that stand in for an array that must be floats, such as a router."""
    if name := next(iter(_packed_codes(tensors, where)), None):
        raise ValueError(
            f"{tensors.source} has {name!r}, but jmoe reads only the experts' matrices as codes; "
            "quantize the model again, and leave that module out"
        )


def _packed_codes(tensors: TensorSource, where: TensorSlice) -> dict[str, Layout]:
    """Returns by name those codes of the first expert that do not have the float matrix's name."""
    names = {first_name(where, each.codes): each for each in LAYOUTS if each.codes != "{tensor}"}
    return {name: layout for name, layout in names.items() if name in tensors.names}


def _check_no_codes_without_scales(tensors: TensorSource, where: TensorSlice) -> None:
    """Names the missing scales of packed codes, where the floats would be reported missing."""
    for name, layout in _packed_codes(tensors, where).items():
        raise missing_tensor_error(tensors, first_name(where, layout.scales[0]), repr(name))


def _scales_of(
    tensors: TensorSource, where: TensorSlice, codes: str, scales: tuple[str, ...]
) -> TensorSlice | None:
    """Returns the slice of a matrix's scales, if its codes and scales have a layout's names."""
    if first_name(where, codes) not in tensors.names:
        return None
    slices = (renamed(where, pattern) for pattern in scales)
    return next((each for each in slices if is_present(tensors, each)), None)


def _has_dtypes(tensors: TensorSource, where: TensorSlice, layout: Layout) -> bool:
    """Returns whether a matrix's codes and scales have the names and the dtypes of a layout."""
    return (
        (scales := _scales_of(tensors, where, layout.codes, layout.scales)) is not None
        and common_dtype(tensors, renamed(where, layout.codes)).name in layout.dtypes
        and scale_kind(tensors, scales) in layout.scale_kinds
    )


def _undeclared_error(
    tensors: TensorSource, codes: TensorSlice, scales: TensorSlice, declared: Declared
) -> ValueError:
    """Returns the error for tensors that have the names of some layouts, but of none declared."""
    first = next(i for i, name in enumerate(scales.names) if name in tensors.names)
    dtype, name, scale = common_dtype(tensors, codes).name, codes.names[first], scales.names[first]
    if dtype in FLOAT_DTYPES:
        return ValueError(
            f"{name!r} has dtype {dtype}, so nothing uses its scale {scale!r}; remove the scale, "
            "or restore the codes that it belongs to"
        )
    allowed = ", ".join(dict.fromkeys(layout.name for layout in declared.layouts))
    return ValueError(
        f"{name!r} has dtype {dtype} and scales of {tensors.read(scale).dtype.name}, which fits "
        f"none of the layouts that the quantization config of {tensors.source} allows ({allowed}); "
        "restore the config that came with the weights"
    )


def _find_parts(tensors: TensorSource, where: TensorSlice, layout: Layout) -> StoredQuantization:
    """Checks all tensors of the matrix at `where`, whose names and dtypes are those of `layout`."""
    stored = where
    if layout.axes is not None:
        stored = dataclasses.replace(where, transposed=layout.axes == "in, out")
    codes = _find_codes(tensors, renamed(stored, layout.codes), layout)
    named = _scales_of(tensors, stored, layout.codes, layout.scales)
    assert named is not None
    format, scales = find_scales(tensors, named, layout)
    zero_points = _find_zero_points(tensors, stored, scales.where, layout)
    outer = _find_outer_scale(tensors, where, layout, format)
    # These pytree leaves stand in for JAX arrays until `read_layer` maps over them.
    leaves: Any = codes, multiplied(scales, outer) if outer and layout.outer_scale else scales
    others: dict[str, Any] = {"global_scale": outer} if has_global_scale(format) else {}
    others |= {"zero_points": zero_points} if has_zero_point(format) else {}
    q = QuantizedArray(leaves[0], leaves[1], format, **others)

    input_scale = find_scalars(tensors, where, INPUT_SCALES, ())
    arrays = filter(None, (*jax.tree.leaves(q), outer, zero_points, input_scale))
    names = {name for array in arrays for name in array.where.names}
    names |= _other_names(tensors, where, layout)
    order = _column_order(tensors, where, layout, format)
    factors = _column_factors(tensors, where, layout)
    if (order == np.arange(where.shape[-1])).all() and (factors == 1).all():
        return StoredQuantization(q, input_scale, layout.input_element or format.element, names)
    return StoredQuantization(decoded(q, where, order, factors), input_scale, None, names)


def _find_codes(tensors: TensorSource, where: TensorSlice, layout: Layout) -> LazyArray:
    """Checks the shapes of a matrix's codes. `where` has the float matrix's shape `[E, N, K]`.

    4-bit codes are read as bytes `[E, N, K / 2]`, whichever integer dtype they are packed in.
    """
    element = ELEMENTS[layout.element]
    per_byte, dtype = element.per_byte, np.dtype(element.dtype)
    if per_byte > 1 and ((where.transposed and not layout.packing) or where.shape[-1] % per_byte):
        raise ValueError(
            f"{where.names[0]!r} holds 4-bit codes of a transposed or odd-sized matrix, whose "
            "packing jmoe does not know; load the unquantized model"
        )
    if layout.packing is not None:
        return _packed(tensors, where, dtype, layout.packing, in_pairs=per_byte > 1)
    where = dataclasses.replace(where, shape=(*where.shape[:2], where.shape[-1] // per_byte))
    for name in where.names:
        tensor = tensors.read(name)
        found = tensor.shape
        if tensor.ndim == 4:  # gpt-oss gives each block an axis of its own.
            found = (*found[:2], found[2] * found[3])
        if not (found and where.fits((*found[:-1], found[-1] * tensor.itemsize))):
            in_words = (*where.shape[:2], where.shape[-1] // tensor.itemsize)
            raise dataclasses.replace(where, shape=in_words).shape_error(name, tensor.shape)
    return LazyArray(tensors, where, dtype, as_bytes=per_byte > 1)


def _packed(
    tensors: TensorSource, where: TensorSlice, dtype: np.dtype, packing: Packing, *, in_pairs: bool
) -> LazyArray:
    """Checks the shapes of tensors that hold `where.shape` numbers of `dtype` in words."""
    array = PackedArray(tensors, where, dtype, packing=packing, in_pairs=in_pairs)
    words = array.words(common_dtype(tensors, where))
    for name in words.names:
        if not words.fits(found := tensors.read(name).shape):
            raise words.shape_error(name, found)
    return array


def _find_zero_points(
    tensors: TensorSource, where: TensorSlice, grid: TensorSlice, layout: Layout
) -> LazyArray | None:
    """Finds a zero point for each scale of `grid`. A symmetric layout's must change nothing."""
    if layout.zero_points is None or (packing := layout.zero_point_packing) is None:
        return None
    grid = dataclasses.replace(grid, name=renamed(where, layout.zero_points).name)
    is_symmetric = not ELEMENTS[layout.element].has_zero_point
    if is_symmetric and not is_present(tensors, grid):
        return None
    if (dtype := common_dtype(tensors, grid).name) not in layout.dtypes:
        raise ValueError(
            f"{grid.names[0]!r} has dtype {dtype}; store zero points as the codes are, in "
            f"{layout.dtypes[0]}"
        )
    zero_points = _packed(tensors, grid, np.dtype(np.uint8), packing, in_pairs=False)
    middle = 2 ** (packing.bits - 1)
    if is_symmetric and any((zero_points[i] != middle).any() for i in range(grid.shape[0])):
        raise ValueError(
            f"{grid.name!r} holds zero points other than {middle}, but the quantization config of "
            f"{tensors.source} calls the weights symmetric; restore the one that came with them"
        )
    return zero_points


def _find_outer_scale(
    tensors: TensorSource, where: TensorSlice, layout: Layout, format: Format
) -> LazyArray | None:
    """Finds the scale `[E, 1, 1]` that multiplies all of a matrix's others, if it has one."""
    patterns: dict[str, Conversion]
    if layout.outer_scale is not None:
        patterns, usual = {layout.outer_scale: unchanged}, layout.outer_scale
    elif has_global_scale(format):
        is_packed = layout.codes.endswith("_packed")
        patterns, usual = GLOBAL_SCALES, "{tensor}" + ("_global_scale" if is_packed else "_scale_2")
    else:
        return None
    if (scale := find_scalars(tensors, where, patterns, (1, 1))) is None:
        raise missing_tensor_error(tensors, first_name(where, usual), layout.name)
    return scale


def _other_names(tensors: TensorSource, where: TensorSlice, layout: Layout) -> set[str]:
    """Returns the names of a matrix's tensors that no array of a layer comes from."""
    patterns = filter(None, ("{tensor}_shape", layout.groups, layout.column_scales))
    names = {name for pattern in patterns for name in renamed(where, pattern).names}
    if layout.codes.endswith("qweight"):  # AutoGPTQ gives every module a bias, if only of zeros.
        biases = (name for name in renamed(where, "{module}.bias").names if name in tensors.names)
        names |= {name for name in biases if not tensors.read(name).any()}
    return names


def _by_column(tensors: TensorSource, where: TensorSlice, pattern: str | None) -> LazyArray | None:
    """Finds tensors that hold a number for each column of a matrix, as `[E, K]`."""
    if pattern is None or not is_present(tensors, named := renamed(where, pattern)):
        return None
    where = TensorSlice(named.name, (where.shape[0], where.shape[-1]))
    dtype = common_dtype(tensors, where)
    for name in where.names:
        if not where.fits(found := tensors.read(name).shape):
            raise where.shape_error(name, found)
    return LazyArray(tensors, where, dtype)


def _column_order(
    tensors: TensorSource, where: TensorSlice, layout: Layout, format: Format
) -> np.ndarray:
    """Returns `[E, K]`, the columns of each expert in the order of the blocks that they are in."""
    experts, _, columns = where.shape
    in_place, size = np.arange(columns), format.block[1] or columns
    if (stored := _by_column(tensors, where, layout.groups)) is None:
        if layout.is_reordered and layout.groups is not None and size < columns:
            raise missing_tensor_error(tensors, first_name(where, layout.groups))
        return np.broadcast_to(in_place, (experts, columns))
    groups = stored.materialize()
    if (np.sort(groups) != in_place // size).any():
        raise ValueError(
            f"{stored.where.name!r} does not put {size} columns into each block, as the "
            "quantization config says; check that the config belongs to these weights"
        )
    return np.argsort(groups, kind="stable")


def _column_factors(tensors: TensorSource, where: TensorSlice, layout: Layout) -> np.ndarray:
    """Returns `[E, K]`, the factor of each column. It is 1 where the input is not smoothed."""
    if (stored := _by_column(tensors, where, layout.column_scales)) is None:
        return np.broadcast_to(np.float32(1), (where.shape[0], where.shape[-1]))
    factors = stored.materialize().astype(np.float32)
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise ValueError(
            f"{stored.where.name!r} of {tensors.source} holds a factor that is not finite and "
            "above zero; quantize the model again"
        )
    return factors
