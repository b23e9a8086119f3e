"""A layer's arrays that follow from stored tensors by more than slicing and unpacking."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jmoe.interop.mapping.packing import from_pairs, to_pairs
from jmoe.interop.mapping.slices import Conversion, LazyArray, Shape, TensorSlice
from jmoe.quant.array import QuantizedArray
from jmoe.quant.elements import ELEMENTS


@dataclasses.dataclass(frozen=True, kw_only=True)
class DerivedArray(LazyArray):
    """An array that is computed from a stored one.

    Attributes:
      source: The stored array.
      num_experts: The length of the first axis, which may exceed the source's.
      read: Returns the part of the expert with some index.
      undo: Converts values of the whole array to values of the source.
    """

    source: LazyArray
    num_experts: int
    read: Callable[[int], np.ndarray]
    undo: Conversion

    @property
    def shape(self) -> Shape:
        return self.num_experts, *self.source.shape[1:]

    def __getitem__(self, index: int) -> np.ndarray:
        return self.read(index)

    def as_stored(self, values: np.ndarray) -> tuple[LazyArray, np.ndarray]:
        return self.source.as_stored(self.undo(values))


def _derived(
    source: LazyArray, num_experts: int, read: Callable[[int], np.ndarray], undo: Conversion
) -> DerivedArray:
    stored = source.tensors, source.where, source.dtype
    return DerivedArray(
        *stored, exact=source.exact, source=source, num_experts=num_experts, read=read, undo=undo
    )


def shared_by_experts(scale: LazyArray, num_experts: int) -> LazyArray:
    """Repeats for each expert the one scale that a stack of experts has."""

    def undo(values: np.ndarray) -> np.ndarray:
        if (values != values[0]).any():
            raise ValueError(
                f"{scale.where.name!r} is one scale for all experts, but the layer has several; "
                "call layer.dequantize() first, or for a static scale layer.calibrate(x)"
            )
        return values[:1]

    return _derived(scale, num_experts, lambda _: scale[0], undo)


def is_shared_by_experts(array: object) -> bool:
    """Returns whether an array is a result of `shared_by_experts`."""
    return isinstance(array, DerivedArray) and array.source.shape[0] < array.num_experts


def multiplied(scales: LazyArray, factors: LazyArray) -> LazyArray:
    """Multiplies float32 `scales` by each expert's factor. Saving changes only the scales."""

    def read(index: int) -> np.ndarray:
        with np.errstate(all="ignore"):  # The checks of scales report what this would.
            return scales[index].astype(np.float32) * factors[index].astype(np.float32)

    def undo(values: np.ndarray) -> np.ndarray:
        old, by_expert = scales.materialize(), factors.materialize()
        return np.where(values == old * by_expert, old, values / by_expert)

    return _derived(scales, scales.shape[0], read, undo)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodedMatrix(LazyArray):
    """A stored matrix that no format can hold, and that a layer therefore holds as floats.

    Either the columns that share a scale are not neighbours, or each column has a factor.

    Attributes:
      codes: The matrix with its columns in `order` and without their factors. Its leaves are
        `LazyArray`s.
      order: `[E, K]`, the column of the matrix that each column of `codes` is.
      factors: float32 `[E, K]`, the factor of each column of the matrix.
    """

    codes: QuantizedArray
    order: np.ndarray
    factors: np.ndarray

    def __getitem__(self, index: int) -> np.ndarray:
        in_place = read_floats(self.codes, index)[:, np.argsort(self.order[index])]
        return in_place * self.factors[index]

    def as_floats_of_codes(self, floats: np.ndarray) -> np.ndarray:
        """Converts the matrix `[E, N, K]` to the float32 values that `codes` must come to hold."""
        result = np.empty(floats.shape, np.float32)
        for index, (order, factors) in enumerate(zip(self.order, self.factors, strict=True)):
            old, new = read_floats(self.codes, index), floats[index][:, order]
            # Dividing would round a value that has not changed off its code.
            is_same = new == (old * factors[order]).astype(new.dtype)
            result[index] = np.where(is_same, old, new.astype(np.float32) / factors[order])
        return result


def decoded(
    q: QuantizedArray, where: TensorSlice, order: np.ndarray, factors: np.ndarray
) -> DecodedMatrix:
    """Returns the float matrix at `where`, whose stored codes have their columns in place."""
    stored, *others = jax.tree.leaves(q)
    is_in_pairs = ELEMENTS[q.format.element].per_byte == 2

    def take(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return to_pairs(from_pairs(values)[:, columns]) if is_in_pairs else values[:, columns]

    def undo(values: np.ndarray) -> np.ndarray:
        return np.stack(list(map(take, values, np.argsort(order))))

    values = _derived(stored, len(order), lambda index: take(stored[index], order[index]), undo)
    codes = jax.tree.unflatten(jax.tree.structure(q), [values, *others])
    return DecodedMatrix(
        stored.tensors, where, np.dtype(np.float32), codes=codes, order=order, factors=factors
    )


def read_expert(q: QuantizedArray, index: int) -> QuantizedArray:
    """Reads one expert `[N, K]` of a matrix whose leaves are `LazyArray`s into host memory."""
    return jax.tree.map(lambda lazy: np.asarray(lazy[index], lazy.dtype), q)


@jax.transfer_guard("allow")
def read_floats(array: LazyArray | QuantizedArray, index: int) -> np.ndarray:
    """Reads one expert of any stored matrix as floats. Codes become float32."""
    if isinstance(array, QuantizedArray):
        return np.asarray(read_expert(array, index).dequantize())
    return array[index]
