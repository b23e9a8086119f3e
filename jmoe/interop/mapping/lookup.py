"""Looks up the tensors that a slice names in a model."""

import dataclasses

import numpy as np

from jmoe.interop.files.checkpoint import TensorSource
from jmoe.interop.mapping.slices import TensorSlice
from jmoe.utils.checks import FLOAT_DTYPES


def renamed(where: TensorSlice, pattern: str) -> TensorSlice:
    """Returns the same slice of the tensors that one of a `Layout`'s patterns names."""
    name = pattern.format(tensor=where.name, module=where.name.removesuffix(".weight"))
    return dataclasses.replace(where, name=name)


def first_name(where: TensorSlice, pattern: str = "{tensor}") -> str:
    """Returns the first name of `renamed(where, pattern)`, without listing every expert's."""
    return renamed(where, pattern).name.replace("{expert}", "0")


def is_present(tensors: TensorSource, where: TensorSlice) -> bool:
    """Returns whether the model has at least one of a slice's tensors."""
    return any(name in tensors.names for name in where.names)


def missing_tensor_error(
    tensors: TensorSource, name: str, needed_by: str = "its config"
) -> ValueError:
    """Returns the error for a model that lacks the tensor `name`."""
    return ValueError(
        f"{tensors.source} has no tensor {name!r}, which {needed_by} calls for; "
        "download or save the model again"
    )


def common_dtype(tensors: TensorSource, where: TensorSlice) -> np.dtype:
    """Returns the dtype that a slice's tensors share, after checking that all are present.

    Experts in different float dtypes give float32. Any other mixture is an error.
    """
    dtypes = {}
    for name in where.names:
        if name not in tensors.names:
            raise missing_tensor_error(tensors, name)
        dtypes[tensors.read(name).dtype] = name
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if all(dtype.name in FLOAT_DTYPES for dtype in dtypes):
        return np.dtype(np.float32)
    found = " and ".join(f"{name!r} is {dtype.name}" for dtype, name in dtypes.items())
    raise ValueError(f"{found}, but a layer holds all experts in one format; quantize all or none")
