"""Equality for the frozen dataclasses that users subclass and that `jax.jit` caches programs by."""

import dataclasses
from typing import Any


class ComparedByState:
    """Makes a dataclass with `eq=False` compare by its type and by all of its attributes.

    The `__eq__` that a dataclass generates looks only at the declared fields. Two instances of a
    subclass that sets an attribute of its own would be equal, and `jax.jit` would run the program
    of the first for the second.
    """

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(self) is type(other) else NotImplemented

    def __hash__(self: Any) -> int:
        return hash(tuple(getattr(self, field.name) for field in dataclasses.fields(self)))
