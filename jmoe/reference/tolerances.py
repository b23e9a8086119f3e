"""How far jmoe may be from the reference."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jmoe.quant.recipes import RecipeLike, as_recipe, formats_of
from jmoe.utils.checks import check_float_dtype


class Tolerance(NamedTuple):
    """Bounds on the relative L2 error against `jmoe.reference`."""

    output: float
    gradient: float


# Under a recipe, a value next to a rounding boundary may land on the other code.
_TOLERANCES = {
    "float32": Tolerance(1e-5, 1e-5),
    "bfloat16": Tolerance(1e-2, 1e-2),
    "float16": Tolerance(2e-3, 2e-3),
    "recipe": Tolerance(2e-2, 5e-2),
}


def tolerance(dtype: DTypeLike, recipe: RecipeLike = None) -> Tolerance:
    """The bounds that jmoe keeps when it computes in `dtype` under `recipe`."""
    check_float_dtype("dtype", dtype)
    name = jax.dtypes.canonicalize_dtype(dtype).name
    return _TOLERANCES["recipe" if formats_of(as_recipe(recipe)) else name]


def relative_error(actual: Any, expected: Any) -> float:
    """`|actual - expected| / |expected|` in the L2 norm. 0 if they are equal, NaN if either is."""
    actual, expected = (
        np.asarray(actual).astype(np.float64),
        np.asarray(expected).astype(np.float64),
    )
    if actual.shape != expected.shape:
        raise ValueError(f"shapes {actual.shape} and {expected.shape} differ; compare equal ones")
    difference = np.linalg.norm(actual - expected)
    with np.errstate(divide="ignore", invalid="ignore"):
        return 0.0 if difference == 0 else float(difference / np.linalg.norm(expected))
