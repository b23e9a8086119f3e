"""Says where each of a layer's arrays lies within the stored tensors, and reads it lazily."""

import dataclasses
from collections.abc import Callable
from typing import Literal, TypeVar

import jax
import numpy as np

from jmoe.activations import is_gated
from jmoe.config import (
    MoEConfig,
    extra_shapes,
    num_choices,
    num_logits,
    routed_size,
    router_shape,
    shared_activation_of,
)
from jmoe.interop.family import Naming
from jmoe.interop.files.checkpoint import TensorSource

Shape = tuple[int, ...]
Conversion = Callable[[np.ndarray], np.ndarray]
Array = TypeVar("Array", np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True)
class TensorSlice:
    """The part of one or more stored tensors that holds one of a layer's arrays.

    For example, `experts.up [E, I, H]` may be E tensors `[I, H]`, or the second half of the rows of
    one tensor `[E, 2 * I, H]`. The pickle of a patched model names this class and its fields.

    Attributes:
      name: The tensor's name. It contains `{expert}` if each expert has a tensor of its own.
      shape: The array's shape in the layer.
      half: If the tensor holds both gate and up, 0 for gate and 1 for up. For a vector that is
        stored beside another layer's, which of the two it is. Otherwise `None`.
      interleaved: Whether such a tensor alternates between the rows of gate and up.
      transposed: Whether the tensor's last two axes are swapped.
      first_expert: What `{expert}` stands for in the name of the layer's first expert.
    """

    name: str
    shape: Shape
    half: Literal[0, 1] | None = None
    interleaved: bool = False
    transposed: bool = False
    first_expert: int = 0

    @property
    def is_per_expert(self) -> bool:
        """Whether each expert has a tensor of its own."""
        return "{expert}" in self.name

    @property
    def names(self) -> list[str]:
        """The names of the tensors: one for each expert, or one in all."""
        count = self.shape[0] if self.is_per_expert else 1
        return [self.name_of(expert) for expert in range(count)]

    def name_of(self, expert: int) -> str:
        """Returns the name of the tensor that holds one of the layer's experts."""
        return self.name.replace("{expert}", str(self.first_expert + expert))

    @property
    def stored_shape(self) -> Shape:
        """The shape of one whole tensor, with a leading axis of 1 if it holds a single expert."""
        if self.half is not None and len(self.shape) == 1:
            return (2, *self.shape)
        shape = [1 if self.is_per_expert else self.shape[0], *self.shape[1:]]
        if self.half is not None:
            shape[1] *= 2
        if self.transposed:
            shape[-2:] = shape[-1], shape[-2]
        return tuple(shape)

    @property
    def rows(self) -> range | None:
        """This array's rows in a tensor that holds both gate and up, or else `None`."""
        if self.half is None:
            return None
        if self.interleaved:
            return range(self.half, 2 * self.shape[1], 2)
        return range(self.half * self.shape[1], (self.half + 1) * self.shape[1])

    def fits(self, found: Shape) -> bool:
        """Returns whether a tensor of shape `found` can be read as `stored_shape`.

        It may have a leading axis of 1 more or less, or merge the experts' axis with their rows.
        """
        shape = self.stored_shape
        merged = (shape[0] * shape[1], *shape[2:]) if len(shape) == 3 else shape
        return found in (shape, (1, *shape), merged) or (1, *found) == shape

    def select(self, tensor: Array) -> Array:
        """Returns this slice of one tensor, with the layer's order of axes.

        The result has `shape`, with a leading axis of 1 if the tensor holds a single expert. For a
        NumPy array it is a view, so assigning to it changes the tensor. torch tensors work too.
        """
        tensor = tensor.reshape(self.stored_shape)
        if self.transposed:
            tensor = tensor.swapaxes(-1, -2)
        if self.half is not None and len(self.shape) == 1:
            return tensor[self.half]
        rows = self.rows
        return tensor if rows is None else tensor[:, rows.start : rows.stop : rows.step]

    def shape_error(self, name: str, found: Shape) -> ValueError:
        """Returns the error for the tensor `name`, whose shape `found` does not fit."""
        shape = self.stored_shape
        return ValueError(
            f"{name!r} has shape {list(found)}, but config.json calls for "
            f"{list(shape[1:] if shape[0] == 1 else shape)}; "
            "check that the config belongs to these weights"
        )


def unchanged(array: np.ndarray) -> np.ndarray:
    """Returns its argument: the `Conversion` for values that are stored as the layer holds them."""
    return array


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """One of a layer's arrays, still in its tensors. Indexing the first axis reads one expert.

    Attributes:
      tensors: The model that holds the tensors.
      where: Where the array lies in them.
      dtype: The array's dtype in the layer.
      as_bytes: Whether to read the tensors as uint8, whatever their dtype. Packed 4-bit codes and
        UE8M0 scales are read so.
      decode: Converts stored values, elementwise, to the values in the layer.
      encode: The inverse of `decode`.
      exact: Whether the values must never be rounded, as for scales and the selection bias.
        Loading then ignores `param_dtype`, and saving stores float32 if the tensor's own dtype
        cannot hold the values.
    """

    tensors: TensorSource
    where: TensorSlice
    dtype: np.dtype
    as_bytes: bool = False
    decode: Conversion = unchanged
    encode: Conversion = unchanged
    exact: bool = False

    @property
    def shape(self) -> Shape:
        return self.where.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def select(self, tensor: np.ndarray) -> np.ndarray:
        """Returns a view of this array's part of one of its tensors, not yet decoded."""
        return self.where.select(tensor.view(np.uint8) if self.as_bytes else tensor)

    def __getitem__(self, index: int) -> np.ndarray:
        part = self.select(self.tensors.read(self.where.name_of(index)))
        return self.decode(part[0 if self.where.is_per_expert else index, ...])

    def with_values(self, tensor: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Returns a copy of one of the tensors, in which `select` finds `values`."""
        tensor = tensor.copy()
        self.select(tensor)[...] = values
        return tensor

    def as_stored(self, values: np.ndarray) -> "tuple[LazyArray, np.ndarray]":
        """Returns the array to write, and its values, for this array to come to hold `values`."""
        return self, values

    def materialize(self) -> np.ndarray:
        """Reads the whole array into host memory. It is meant for small arrays, such as scales."""
        return np.array([self[index] for index in range(self.shape[0])], self.dtype)


def array_shapes(config: MoEConfig) -> dict[str, Shape]:
    """Returns the shape of each array that a config calls for, by its path in the layer's state."""
    choices = num_choices(config)
    shapes: dict[str, Shape] = {"router.weight": router_shape(config)}
    shapes |= {"router.bias": (num_logits(config),)} if config.router_bias else {}
    shapes |= {"router.selection_bias": (choices,)} if config.selection_bias else {}
    shapes |= {"shared_gate": (1, config.hidden_size)} if config.shared_gate else {}
    shapes |= extra_shapes(config)
    parts = {"experts": (config.num_experts, config.intermediate_size, routed_size(config))}
    if size := config.shared_intermediate_size:
        parts["shared"] = (config.num_shared_logits or 1, size, config.hidden_size)
    for part, (num_experts, intermediate, hidden) in parts.items():
        activation = config.activation if part == "experts" else shared_activation_of(config)
        matrices = {"gate": (intermediate, hidden)} if is_gated(activation) else {}
        matrices |= {"up": (intermediate, hidden), "down": (hidden, intermediate)}
        for matrix, (out_size, in_size) in matrices.items():
            shapes[f"{part}.{matrix}"] = (num_experts, out_size, in_size)
            if config.expert_bias:
                shapes[f"{part}.{matrix}_bias"] = (num_experts, out_size)
    return shapes


def make_slice(naming: Naming, path: str, shape: Shape, prefix: str = "") -> TensorSlice:
    """Returns where `naming` puts the array at `path`, which has `shape` in the layer.

    `prefix` goes before the tensor's name. Without it, the name is relative to the MoE module.
    """
    if path not in naming.tensors:
        raise ValueError(
            f"the family's config calls for {path!r}, but its Naming has no tensor for it; add one"
        )
    name = naming.tensors[path]
    half: Literal[0, 1] | None = None
    if sum(other == name for other in naming.tensors.values()) > 1:
        half = 0 if ".gate" in path else 1
    return TensorSlice(prefix + name, shape, half, naming.interleaved, path in naming.transposed)
