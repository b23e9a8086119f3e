"""The grouped GEMMs on a CPU. The kernels multiply, and XLA applies the epilogues."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.backends.base import Backend, BackendContext, ExpertsSpec
from jmoe.backends.cpu import epilogues, library, operands, primitive
from jmoe.backends.cpu.calls import (
    CombineCall,
    CombineOperands,
    GatherCall,
    WgradCall,
)
from jmoe.backends.grouped.base import BiasAndWeight, Epilogue, GroupedGemm, Stage, WgradOperand
from jmoe.backends.grouped.mlp import GroupedMlp
from jmoe.backends.grouped.permute import Permutation, take, window
from jmoe.backends.xla import gemm as xla
from jmoe.quant.array import QuantizedArray
from jmoe.quant.operands import MaybeQuantized, Operand, View
from jmoe.quant.rounding import encode_rows
from jmoe.utils.meshes import zeros_varying_like

# A long forward pass takes this many rows at a time, which bounds its memory. The rows are sorted
# by expert, so few experts' weights are read twice.
WINDOW_ROWS = 4096


@dataclasses.dataclass(frozen=True)
class CpuGemm(GroupedGemm):
    """The GEMMs of the `cpu` backend.

    Attributes:
      may_fall_back: Whether a program that cannot call the kernels gets XLA's loops, or an error.
    """

    may_fall_back: bool
    reads_views: ClassVar[bool] = True

    def unsupported_reason(self, spec: ExpertsSpec) -> str | None:
        if spec.device.device_kind != "cpu":
            return f"it needs a CPU, and the device is {spec.device.device_kind!r}"
        if failure := library.load().failure:
            return failure
        if spec.partitioned:
            return (
                "the compiler cannot split a kernel over a mesh; "
                "pass parallel=ExpertParallel(mesh), or call the layer inside shard_map"
            )
        recipe = spec.recipe
        for format in filter(None, (*spec.weight_formats, recipe.activations, recipe.gradients)):
            if format.element not in operands.ELEMENTS or format.scale not in operands.SCALES:
                return f"it has no kernel for {format.element} codes with {format.scale} scales"
        return None

    def gather_gemm(
        self,
        x: MaybeQuantized,
        weights: Sequence[Operand],
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        exact = jnp.dtype(xla.exact_dtype(x, weights))
        views = [w for w in weights if isinstance(w, View)]

        def multiply(*stacks: Operand) -> list[jax.Array]:
            bases, axes = zip(*map(_base_and_axis, stacks), strict=True)
            return self._run(GatherCall(exact, axes[0], dtype), perm, x, bases)

        if not views:
            results = multiply(*weights)
        elif views[0].rows is None:
            results = [multiply(w)[0] for w in weights]
        else:
            assert [view.base.shape for view in views] == [views[0].base.shape] * len(weights)
            # Gate and up lie in one tensor, so one GEMM computes both.
            (fused,) = multiply(views[0])
            results = [view.select(fused) for view in views]
        return epilogues.apply_at_once(epilogue, results, perm)

    def gemm_combine(
        self,
        rows: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
        earlier: jax.Array | None = None,
    ) -> jax.Array:
        """See `GroupedGemm`. The kernel adds its result to `earlier [T, N]`, in place."""
        assert isinstance(epilogue.function, BiasAndWeight)
        row_weights = epilogue.per_row if epilogue.function.weighs else None
        base, axis = _base_and_axis(weight)
        terms = CombineOperands([rows], [base], row_weights, epilogue.per_expert, earlier)
        return self._run(CombineCall(dtype, axis), perm, terms)[0]

    def fused_mlp(
        self, x: MaybeQuantized, first: Stage, second: Stage, perm: Permutation, dtype: np.dtype
    ) -> tuple[jax.Array, Any] | None:
        """Takes a long batch through the MLP in windows of rows, unless its results are saved."""
        format = first.epilogue.format
        if perm.num_rows <= WINDOW_ROWS or (isinstance(x, QuantizedArray) and format is None):
            return None
        types, tree = jax.tree.flatten(
            jax.eval_shape(lambda: self.gather_gemm(x, first.weights, perm, first.epilogue, dtype))
        )
        if len(types) > 1:
            return None
        size = -(-perm.num_rows // -(-perm.num_rows // WINDOW_ROWS))

        def add_window(index: jax.Array, total: jax.Array) -> jax.Array:
            part, rows = window(perm, index * size, size), index * size + jnp.arange(size)
            up, down = (
                dataclasses.replace(stage.epilogue, per_row=take(stage.epilogue.per_row, rows))
                for stage in (first, second)
            )
            (hidden,) = jax.tree.leaves(self.gather_gemm(x, first.weights, part, up, dtype))
            hidden = encode_rows(hidden, format) if format else hidden
            return self.gemm_combine(hidden, second.weights[0], part, down, dtype, total)

        shape = perm.num_tokens, second.weights[0].shape[1]
        total = zeros_varying_like(perm.sizes, shape, jnp.float32)
        count = -(-jnp.minimum(perm.sizes.sum(), perm.num_rows) // size)
        return lax.fori_loop(0, count, add_window, total), jax.tree.unflatten(tree, [None])

    def gather_dgrad(
        self,
        dy: MaybeQuantized,
        weight: Operand,
        perm: Permutation,
        epilogue: Epilogue,
        dtype: np.dtype,
    ) -> Any:
        # The result is stored before XLA applies the epilogue, and usually as float32: float16
        # could overflow, and rounding to bfloat16 before a quantization would flip codes.
        as_bfloat16 = dtype == jnp.bfloat16 and not isinstance(dy, QuantizedArray)
        call = GatherCall(dtype, 0, dtype if as_bfloat16 else jnp.dtype(jnp.float32))
        return epilogues.apply_in_windows(epilogue, self._run(call, perm, dy, [weight]), perm)

    def dgrad_combine(
        self,
        rows: Sequence[MaybeQuantized],
        weights: Sequence[Operand],
        perm: Permutation,
        dtype: np.dtype,
    ) -> jax.Array:
        terms = CombineOperands(list(rows), list(weights))
        return self._run(CombineCall(dtype, 0), perm, terms)[0]

    def wgrad(
        self,
        cotangent: WgradOperand,
        activation: WgradOperand,
        perm: Permutation,
        dtype: np.dtype,
        out_dtype: np.dtype,
    ) -> jax.Array:
        call = WgradCall(dtype, out_dtype)
        return self._run(call, perm, cotangent, activation)[0]

    def bias_gradient(
        self, cotangent: WgradOperand, row_weights: jax.Array, perm: Permutation
    ) -> jax.Array:
        row, dtype = WgradOperand(row_weights[:, None], False, None), jnp.dtype(jnp.float32)
        return self.wgrad(row, cotangent, perm, dtype, dtype)[:, 0]

    def _run(self, call: primitive.Call, *arguments: Any) -> list[jax.Array]:
        return primitive.run(call, *arguments, may_fall_back=self.may_fall_back)


def create(context: BackendContext) -> Backend:
    """Creates the `cpu` backend."""
    return GroupedMlp(CpuGemm(may_fall_back=not context.is_named))


def _base_and_axis(weight: Operand) -> tuple[Operand, int]:
    """Returns the array that a forward GEMM reads, and the axis of a matrix that it contracts."""
    if isinstance(weight, View):
        return weight.base, 0 if weight.is_transposed else 1
    return weight, 1
