"""Checks the values of a checkpoint's scales.

A quantizer that never reached an expert can leave it a scale of 0, inf or NaN. Under `jit` nothing
could report that, and one such static scale spoils the tokens of every expert.
"""

from typing import Any

import jax
import numpy as np

from jmoe.interop.mapping.declared import quant_method
from jmoe.interop.mapping.derived import read_expert
from jmoe.interop.mapping.slices import LazyArray
from jmoe.interop.mapping.stored_scales import powers_of_two
from jmoe.quant import blocks
from jmoe.quant.array import QuantizedArray, centered_codes
from jmoe.quant.elements import INTEGER_ELEMENTS
from jmoe.quant.scales import SMALLEST_SCALE


def check_weight_scales(matrix: QuantizedArray) -> None:
    """Requires usable scales of a stored matrix, whose leaves are `LazyArray`s.

    Some tools give a block of zeros a scale of zero, and some give integers a negative one.
    """
    all_scales: list[Any] = [matrix.scales, matrix.global_scale]
    is_float = matrix.format.element not in INTEGER_ELEMENTS
    for scales in filter(None, all_scales):
        for expert in range(scales.shape[0]):
            values = _values(scales, expert)
            is_bad = ~np.isfinite(values) | ((values < 0) & is_float)
            if is_bad.any() or not (values.any() or _is_zero(matrix, expert)):
                problem = "NaN, inf, zero or a negative number"
                method = quant_method(scales.tensors.quantization)
                remedy = "quantize the model again" + (f" with {method}" if method else "")
                raise _error(scales, expert, problem, remedy)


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


def _is_zero(matrix: QuantizedArray, expert: int) -> bool:
    q = jax.device_put(read_expert(matrix, expert))
    return not blocks.join(centered_codes(q), q.shape).any()


def _error(scales: LazyArray, expert: int, problem: str, remedy: str) -> ValueError:
    name = scales.where.name.replace("{expert}", str(expert))
    which = (
        "" if scales.where.is_per_expert or scales.where.shape[0] == 1 else f" for expert {expert}"
    )
    return ValueError(
        f"{name!r} of {scales.tensors.source} holds {problem}{which}, and a scale must be finite "
        f"and above zero; {remedy}"
    )
