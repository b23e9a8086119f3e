"""The Hopper and TPU backends: Pallas kernels forward, `xla` backward."""

import abc
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.layout import Layout, take, take_or_zero
from jmoe.backends.protocol import Epilogue, Problem
from jmoe.backends.xla import Xla
from jmoe.pallas_kernels.gemm import BLOCK, Kernel, Matrix, grouped_gemm
from jmoe.pallas_kernels.interpret import HOPPER_MINIMUM_JAX, Interpreter
from jmoe.quant.array import QuantizedArray, scale_factors
from jmoe.quant.formats import Format, has_global_scale
from jmoe.quant.operands import Operand, Stored, stored


@dataclasses.dataclass(frozen=True)
class Interpretation:
    """The settings of `jmoe.testing.interpret_kernels`."""

    detect_races: bool


@dataclasses.dataclass(frozen=True)
class _Pallas(abc.ABC):
    """Implements `Backend` around one architecture's kernel. XLA gathers and combines the rows."""

    interpretation: Interpretation | None

    target: ClassVar[Literal["hopper", "tpu"]]
    hardware: ClassVar[str]
    device_kinds: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]]
    # The functions that the kernel's compiler can lower. None is a product without an activation.
    activations: ClassVar[tuple[str | None, ...]] = (None, "silu", "gelu_tanh", "relu", "relu2")

    @abc.abstractmethod
    def kernel(self) -> Kernel:
        """Imports the kernel. Each architecture's Pallas is loaded only when it is used."""

    @property
    def backward(self) -> Xla:
        return Xla()

    def refusal(self, problem: Problem) -> str | None:
        if not self.interpretation and not re.search(self.device_kinds, problem.device_kind):
            return f"it needs {self.hardware}, and the device is {problem.device_kind!r}"
        if problem.partitioned:
            return "the compiler cannot split a kernel over the mesh (pass parallel=)"
        if problem.activation not in self.activations:
            return f"its kernel cannot fuse a {problem.activation} activation"
        if problem.activation_format is None and problem.weight_formats == {None}:
            if problem.dtype.name not in self.dtypes:
                return f"it multiplies {' or '.join(self.dtypes)}, not {problem.dtype.name}"
        elif not _is_fp8(problem.activation_format, (1, BLOCK)) or not all(
            _is_fp8(format, (BLOCK, BLOCK)) for format in problem.weight_formats
        ):
            return "its only quantized product is e4m3 1x128 activations by e4m3 128x128 weights"
        return None

    def to_rows(
        self, x: Stored, weights: Sequence[Operand], layout: Layout, epilogue: Epilogue
    ) -> Any:
        return self._multiply(take(x, layout.tokens), weights, layout, epilogue)

    def to_tokens(
        self, rows: Stored, weight: Operand, layout: Layout, epilogue: Epilogue, dtype: np.dtype
    ) -> jax.Array:
        narrowed = dataclasses.replace(
            epilogue, function=lambda *tiles: epilogue.function(*tiles).astype(dtype)
        )
        outputs = self._multiply(rows, [weight], layout, narrowed)
        return take_or_zero(outputs, layout.rows).sum(axis=1, dtype=jnp.float32)

    def _multiply(
        self, rows: Stored, weights: Sequence[Operand], layout: Layout, epilogue: Epilogue
    ) -> Any:
        x, settings = _as_matrix(rows), self.interpretation
        matrices = [_as_matrix(stored(w)) for w in weights]
        return grouped_gemm(
            self.kernel(),
            x,
            [Matrix(w.values.astype(x.values.dtype), w.scales) for w in matrices],
            layout.sizes,
            tile_rows=layout.alignment,
            epilogue=epilogue.function,
            per_row=epilogue.per_row,
            per_expert=epilogue.per_expert,
            interpreter=Interpreter(self.target, settings.detect_races) if settings else None,
        )


@dataclasses.dataclass(frozen=True)
class Hopper(_Pallas):
    """NVIDIA's sm_90a."""

    target = "hopper"
    hardware = "a Hopper GPU"
    device_kinds = r"\bG?H(100|200|800|20)\b"
    dtypes = ("bfloat16",)

    def kernel(self) -> Kernel:
        from jmoe.pallas_kernels.hopper.gemm import kernel

        return kernel

    def refusal(self, problem: Problem) -> str | None:
        reason = super().refusal(problem)
        if reason is None and jax.version.__version_info__ < HOPPER_MINIMUM_JAX:
            needed = ".".join(map(str, HOPPER_MINIMUM_JAX))
            return f"it needs jax {needed} or later, and this is jax {jax.__version__}"
        return reason

    def alignment(self, problem: Problem) -> int:
        return 128


@dataclasses.dataclass(frozen=True)
class Tpu(_Pallas):
    """TPU v5e and later."""

    target = "tpu"
    hardware = "a TPU of generation 5 or later"
    device_kinds = r"^TPU ?v?([5-9]|\d\d)"
    dtypes = ("bfloat16", "float32")

    def kernel(self) -> Kernel:
        from jmoe.pallas_kernels.tpu.gemm import kernel

        return kernel

    def refusal(self, problem: Problem) -> str | None:
        reason = super().refusal(problem)
        if reason is None and problem.dtype == jnp.float16:
            return "TPU kernels have no float16"
        return reason

    def alignment(self, problem: Problem) -> int:
        # 32 rows are one tile of 8-bit values. Taller tiles pay only when experts fill them.
        return next((rows for rows in (32, 64, 128) if problem.expected_size <= 2 * rows), 256)


def _is_fp8(format: Format | None, block: tuple[int, int]) -> bool:
    if format is None or has_global_scale(format):
        return False
    return (format.element, format.block) == ("e4m3", block)


def _as_matrix(operand: Stored) -> Matrix:
    if not isinstance(operand, QuantizedArray):
        return Matrix(operand)
    factors = scale_factors(operand.scales, None, operand.format)
    return Matrix(operand.values, functools.reduce(jnp.multiply, factors))
