"""`QuantizedArray`, the one type that holds quantized weights, activations and gradients."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmoe.quant import blocks
from jmoe.quant.elements import ELEMENTS, inf_as_nan
from jmoe.quant.formats import Format, has_global_scale, has_zero_point
from jmoe.quant.scales import SCALE_KINDS
from jmoe.utils.checks import check_array, check_float_dtype
from jmoe.utils.meshes import sharded_alike
from jmoe.utils.tracing import standard_promotion, without_gradient

FROZEN_CODES = (
    "a gradient was asked of a QuantizedArray, whose codes are frozen; differentiate with respect "
    "to the other arguments only, or train float master weights (`q.dequantize()`) with `recipe=`"
)


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray:
    """An array `[..., N, K]` that is held as codes and scales: `value = code * scale`. A pytree.

    `jmoe.quant.quantize` makes one from floats. Call this constructor for codes that exist already,
    such as those of a checkpoint.

    Args:
      values: The codes. 8-bit codes are `[..., N, K]` in their own dtype. 4-bit codes are uint8
        `[..., N, ceil(K / 2)]`, with the even column in the low four bits.
      scales: One scale for each block `(n, k)` of the format, `[..., ceil(N / n), ceil(K / k)]`.
        They are float32, uint8 exponents with a bias of 127, or `float8_e4m3fn`, as the format
        says.
      format: The format of the codes and the scales.
      global_scale: For NVFP4, float32 `[..., 1, 1]` or `[..., N, 1]`, which multiplies the scales.
      zero_points: For the elements `"uint4"` and `"uint8"`, uint8 in the shape of `scales`. Each is
        the code that stands for zero, and is subtracted from the codes of its block.
      num_columns: K. It is needed only when 4-bit codes have an odd number of columns.

    Example:
      >>> codes = np.array([[1, 2], [3, 4]], jnp.float8_e4m3fn)
      >>> scales = np.float32([[0.5], [10]])  # One for each row.
      >>> q = jmoe.quant.QuantizedArray(codes, scales, jmoe.quant.FP8_CHANNEL)
      >>> q.dequantize().tolist()
      [[0.5, 1.0], [30.0, 40.0]]
    """

    zero_points: jax.Array | None = None  # The first release's pickles lack this attribute.

    def __init__(
        self,
        values: jax.Array,
        scales: jax.Array,
        format: Format,
        *,
        global_scale: jax.Array | None = None,
        num_columns: int | None = None,
        zero_points: jax.Array | None = None,
    ) -> None:
        check_format(format)
        check_array("values", values)
        check_array("scales", scales)
        if values.ndim < 2:
            raise ValueError(f"values has shape {list(values.shape)}; expected [..., N, K]")
        per_byte = ELEMENTS[format.element].per_byte
        stored_columns = values.shape[-1] * per_byte
        self.values, self.scales, self.global_scale = values, scales, global_scale
        self.format, self.zero_points = format, zero_points
        # The number of unused codes at the end of a row: 1 for 4-bit codes with an odd K.
        self._padding = 0 if num_columns is None else stored_columns - num_columns
        if not 0 <= self._padding < per_byte:
            raise ValueError(f"num_columns={num_columns}, but values holds {stored_columns} a row")
        self._check_parts()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape `[..., N, K]` of the dequantized array."""
        *leading, stored = self.values.shape
        return (*leading, stored * ELEMENTS[self.format.element].per_byte - self._padding)

    @property
    def nbytes(self) -> int:
        """The number of bytes in the codes, all scales and any zero points."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Converts the array back to floats.

        Args:
          dtype: The dtype of the result. A value past its range saturates.

        Returns:
          `code * scale`, or `(code - zero point) * scale`, in the shape `[..., N, K]`.
        """
        check_float_dtype("dtype", dtype)
        return sharded_alike(lambda q: _dequantize_jit(q, jnp.dtype(dtype)), self)

    def __repr__(self) -> str:
        shape = list(self.shape) if hasattr(self.values, "shape") else self.values
        return f"QuantizedArray({shape}, {self.format})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Format, int]]:
        names = ("values", "scales", "global_scale", "zero_points")
        parts = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return parts, (self.format, self._padding)

    @classmethod
    def tree_unflatten(cls, static: tuple[Format, int], parts: Any) -> QuantizedArray:
        # Transformations put arbitrary objects in the leaves, so this skips the checks.
        self = object.__new__(cls)
        self.format, self._padding = static
        self.values, self.scales, self.global_scale, self.zero_points = parts
        return self

    def _check_parts(self) -> None:
        """Requires the dtypes and the shapes of scales that the format prescribes."""
        format = self.format
        dtypes = ELEMENTS[format.element].dtype, SCALE_KINDS[format.scale].dtype
        for name, dtype in zip(("values", "scales"), dtypes, strict=True):
            if (found := getattr(self, name).dtype) != dtype:
                raise TypeError(
                    f"{name} has dtype {found}, but format '{format}' stores them as "
                    f"{jnp.dtype(dtype).name}; cast numbers, or `.view` raw bytes, to that dtype"
                )
        grid = blocks.grid_shape(self.shape, format.block)
        if self.scales.shape != grid:
            raise ValueError(
                f"scales has shape {list(self.scales.shape)}, but an array {list(self.shape)} in "
                f"format '{format}' needs {list(grid)}; pass one scale for each block, counting "
                "partial blocks at the edges, or the format that these scales were made for"
            )
        allowed = [(*grid[:-2], 1, 1), (*grid[:-1], 1)] if has_global_scale(format) else [None]
        if getattr(self.global_scale, "shape", self.global_scale) not in allowed:
            wanted = f"of shape {list(allowed[0])}" if allowed[0] else "None"
            raise ValueError(f"format '{format}' needs global_scale to be {wanted}")
        zero_points = self.zero_points
        if not has_zero_point(format) and zero_points is not None:
            raise ValueError(f"format '{format}' needs zero_points to be None")
        found = getattr(zero_points, "shape", None), getattr(zero_points, "dtype", None)
        if has_zero_point(format) and found != (grid, jnp.uint8):
            raise ValueError(f"format '{format}' needs zero_points of uint8 and shape {list(grid)}")


def check_format(format: object, name: str = "format") -> None:
    """Requires a `Format`."""
    if not isinstance(format, Format):
        raise TypeError(
            f"{name}={format!r} is not a Format; pass one such as jmoe.quant.FP8_BLOCK "
            "(names such as 'fp8_block' belong to recipes)"
        )


def scale_factors(
    scales: jax.Array, global_scale: jax.Array | None, format: Format
) -> tuple[jax.Array, ...]:
    """Returns float32 arrays whose product is the scale of each block, global scale included."""
    factors = SCALE_KINDS[format.scale].factors(scales)
    return factors if global_scale is None else (*factors, inf_as_nan(global_scale))


def spread_zero_points(zero_points: jax.Array | None) -> jax.Array | None:
    """Returns any zero points as float32 that broadcasts over what `blocks.split` gives."""
    return None if zero_points is None else blocks.spread(zero_points.astype(jnp.float32))


def centered_codes(q: QuantizedArray) -> jax.Array:
    """Returns the codes less any zero points, as float32 in the shape that `blocks.split` gives."""
    codes = blocks.split(ELEMENTS[q.format.element].load(q.values, q.shape[-1]), q.format.block)
    zero_points = spread_zero_points(q.zero_points)
    return codes if zero_points is None else codes - zero_points


def stored_codes(
    centered: jax.Array, zero_points: jax.Array | None, format: Format, shape: tuple[int, ...]
) -> jax.Array:
    """Undoes `centered_codes`, and returns the `values` of an array of `shape`."""
    spread = spread_zero_points(zero_points)
    codes = centered if spread is None else centered + spread
    return ELEMENTS[format.element].store(blocks.join(codes, shape))


def apply_scales(codes: jax.Array, factors: tuple[jax.Array, ...], dtype: DTypeLike) -> jax.Array:
    """Multiplies `centered_codes` by their `scale_factors`."""
    for factor in factors:
        codes = codes * blocks.spread(factor)
    # A value near the top of the dtype's range may have been rounded up past that range.
    limit = float(jnp.finfo(dtype).max)
    return jnp.clip(codes, -limit, limit).astype(dtype)


def dequantize(q: QuantizedArray, dtype: DTypeLike) -> jax.Array:
    """Returns `q` as floats, without the checks of `QuantizedArray.dequantize`.

    The caller must make sure that this function is never differentiated.
    """
    codes, factors = centered_codes(q), scale_factors(q.scales, q.global_scale, q.format)
    return blocks.join(apply_scales(codes, factors, dtype), q.shape)


_dequantize_jit = jax.jit(
    without_gradient(standard_promotion()(dequantize), FROZEN_CODES, (1,)), static_argnums=1
)
