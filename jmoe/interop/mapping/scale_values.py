"""Checks the values of a checkpoint's scales.

A quantizer that never reached an expert can leave it a scale of 0, inf or NaN. Under `jit` nothing
could report that, and one such static scale spoils the tokens of every expert.
"""

import jax
import numpy as np

from jmoe.interop.mapping.quantized import powers_of_two
from jmoe.interop.mapping.slices import LazyArray
from jmoe.quant.array import QuantizedArray
from jmoe.quant.elements import ELEMENTS
from jmoe.quant.scales import SMALLEST_SCALE


def check_weight_scales(matrix: QuantizedArray) -> None:
    """Requires usable scales of a stored matrix, whose leaves are `LazyArray`s.

    Some tools give a block of zeros a scale of zero, and some give INT4 blocks a negative one.
    """
    codes, *all_scales = jax.tree.leaves(matrix)
    for scales in all_scales:
        for expert in range(scales.shape[0]):
            values = _values(scales, expert)
            is_bad = ~np.isfinite(values) | ((values < 0) & (matrix.format.element != "int4"))
            if is_bad.any() or not (values.any() or _is_zero(matrix, codes[expert])):
                problem = "NaN, inf, zero or a negative number"
                raise _error(scales, expert, problem, "quantize the model again")


def check_static_scales(scales: LazyArray) -> None:
    """Requires that each expert's static scale of activations is finite and above zero."""
    for expert in range(scales.shape[0]):
        if not SMALLEST_SCALE <= (value := float(_values(scales, expert))) < np.inf:
            remedy = "load without recipe=, and then call jmoe.apply_recipe and layer.calibrate"
            raise _error(scales, expert, f"a scale of {value}", remedy)


def _values(scales: LazyArray, expert: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = np.asarray(scales[expert])
        return powers_of_two(values) if values.dtype == np.uint8 else values.astype(np.float32)


def _is_zero(matrix: QuantizedArray, codes: np.ndarray) -> bool:
    element = ELEMENTS[matrix.format.element]
    return not element.load(jax.device_put(codes), matrix.shape[-1]).any()


def _error(scales: LazyArray, expert: int, problem: str, remedy: str) -> ValueError:
    name = scales.where.name.replace("{expert}", str(expert))
    which = "" if scales.where.is_per_expert or scales.shape[0] == 1 else f" for expert {expert}"
    return ValueError(
        f"{name!r} of {scales.tensors.source} holds {problem}{which}, and a scale must be finite "
        f"and above zero; {remedy}"
    )
