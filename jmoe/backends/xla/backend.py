"""The `xla` backend, which runs on any device and accepts every call."""

from jmoe.backends.base import Backend, BackendContext
from jmoe.backends.grouped.mlp import GroupedMlp
from jmoe.backends.xla.gemm import XlaGemm


def create(context: BackendContext) -> Backend:
    """Creates the `xla` backend."""
    return GroupedMlp(XlaGemm())
