"""Where each of a layer's arrays lies within the stored tensors."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from jmoe.activations import is_gated
from jmoe.config import MoEConfig, num_choices
from jmoe.interop.family import Naming
from jmoe.interop.files.checkpoint import Tensors

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of one array.

    Attributes:
      name: The stored tensor's, with `{expert}` if there is one for each index of the first axis.
      shape: The array's shape in the layer.
      half: If the tensor holds gate and up along the second axis, which of them this is.
      interleaved, transposed: As in `Naming`.
    """

    name: str
    shape: Shape
    half: Literal[0, 1] | None = None
    interleaved: bool = False
    transposed: bool = False

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.name

    @property
    def names(self) -> list[str]:
        count = self.shape[0] if self.is_per_expert else 1
        return [self.name.replace("{expert}", str(expert)) for expert in range(count)]

    @property
    def stored_shape(self) -> Shape:
        """The shape of one tensor, with an axis for its experts even if it holds only one."""
        shape = [1 if self.is_per_expert else self.shape[0], *self.shape[1:]]
        if self.half is not None:
            shape[1] *= 2
        if self.transposed:
            shape[-2:] = shape[-1], shape[-2]
        return tuple(shape)

    @property
    def rows(self) -> range | None:
        """The array's part of the second axis of a tensor that holds gate and up."""
        if self.half is None:
            return None
        if self.interleaved:
            return range(self.half, 2 * self.shape[1], 2)
        return range(self.half * self.shape[1], (self.half + 1) * self.shape[1])

    def fits(self, found: Shape) -> bool:
        """Whether a tensor has that shape, but for a leading 1 or experts stacked as rows."""
        shape = self.stored_shape
        stacked = (shape[0] * shape[1], *shape[2:]) if len(shape) == 3 else shape
        return found in (shape, (1, *shape), stacked) or (1, *found) == shape

    def window(self, tensor: Any) -> Any:
        """The array's part of a tensor, in the layer's order of axes. In NumPy it is a view."""
        tensor = tensor.reshape(self.stored_shape)
        if self.transposed:
            tensor = tensor.swapaxes(-1, -2)
        rows = self.rows
        return tensor if rows is None else tensor[:, rows.start : rows.stop : rows.step]

    def mismatch(self, name: str, found: Shape) -> ValueError:
        """The error for a tensor that does not fit."""
        shape = self.stored_shape
        return ValueError(
            f"{name!r} has shape {list(found)}, but config.json calls for "
            f"{list(shape[1:] if shape[0] == 1 else shape)}; "
            "check that the config belongs to these weights"
        )


def unchanged(array: np.ndarray) -> np.ndarray:
    """The conversion of a tensor that needs none."""
    return array


@dataclasses.dataclass(frozen=True)
class Piece:
    """One of a layer's arrays, read from its tensors when it is indexed along the first axis.

    Attributes:
      dtype: The dtype in the layer.
      as_bytes: Whether the tensors are read as bytes, whatever their dtype.
      decode, encode: Elementwise, from stored values to those in the layer, and back.
      exact: Whether writing must widen the tensor's dtype sooner than round a value.
    """

    tensors: Tensors
    slot: Slot
    dtype: np.dtype
    as_bytes: bool = False
    decode: Callable[[np.ndarray], np.ndarray] = unchanged
    encode: Callable[[np.ndarray], np.ndarray] = unchanged
    exact: bool = False

    @property
    def shape(self) -> Shape:
        return self.slot.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def window(self, tensor: np.ndarray) -> np.ndarray:
        """A view of this array's part of one of its tensors."""
        return self.slot.window(tensor.view(np.uint8) if self.as_bytes else tensor)

    def __getitem__(self, index: int) -> np.ndarray:
        window = self.window(self.tensors.read(self.slot.name.replace("{expert}", str(index))))
        return self.decode(window[0 if self.slot.is_per_expert else index, ...])

    def whole(self) -> np.ndarray:
        """All of a small array."""
        return np.array([self[index] for index in range(self.shape[0])], self.dtype)


def array_shapes(config: MoEConfig) -> dict[str, Shape]:
    """The shape of each array that a config calls for, by its path in the layer's state."""
    hidden, choices = config.hidden_size, num_choices(config)
    shapes: dict[str, Shape] = {"router.weight": (choices, hidden)}
    shapes |= {"router.bias": (choices,)} if config.router_bias else {}
    shapes |= {"router.selection_bias": (choices,)} if config.selection_bias else {}
    shapes |= {"shared_gate": (1, hidden)} if config.shared_gate else {}
    parts = {"experts": (config.num_experts, config.intermediate_size)}
    if config.shared_intermediate_size:
        parts["shared"] = (1, config.shared_intermediate_size)
    for part, (count, width) in parts.items():
        sizes = {"gate": (width, hidden)} if is_gated(config.activation) else {}
        for matrix, size in (sizes | {"up": (width, hidden), "down": (hidden, width)}).items():
            shapes[f"{part}.{matrix}"] = (count, *size)
            if config.expert_bias:
                shapes[f"{part}.{matrix}_bias"] = (count, size[0])
    return shapes


def make_slot(naming: Naming, path: str, shape: Shape, prefix: str = "") -> Slot:
    """The place that a naming gives to the array at `path`."""
    if path not in naming.tensors:
        raise ValueError(
            f"the family's config calls for {path!r}, but its Naming has no tensor for it; add one"
        )
    name = naming.tensors[path]
    half: Literal[0, 1] | None = None
    if sum(other == name for other in naming.tensors.values()) > 1:
        half = 0 if ".gate" in path else 1
    return Slot(prefix + name, shape, half, naming.interleaved, path in naming.transposed)
