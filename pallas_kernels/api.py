"""The front door of the kernels: epilogues on pytrees, and the choice to interpret."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.pallas_kernels.base import (
    Arrays,
    Factors,
    Gemm,
    Matrix,
    Operands,
    Output,
    Requantize,
    Schedule,
    Store,
    SumRows,
    Target,
    Term,
)
from jmoe.pallas_kernels.interpret import Interpreter, run_interpreted


@dataclasses.dataclass(frozen=True)
class RowSum:
    """An epilogue's result of which only each row's sum is kept."""

    tile: jax.Array


class Product(NamedTuple):
    """A product over rows, ready for a kernel."""

    gemm: Gemm
    operands: Operands
    tree: Any  # The structure of the epilogue's result.


def make_schedule(group_sizes: jax.Array, num_rows: int, tile_rows: int) -> Schedule:
    """The tiles of `num_rows` rows, from each expert's number of rows without its padding."""
    ends = jnp.cumsum(-(-group_sizes // tile_rows), dtype=jnp.int32)
    tiles = jnp.arange(num_rows // tile_rows)
    return Schedule(jnp.sum(tiles[:, None] >= ends[:-1], 1, dtype=jnp.int32), jnp.pad(ends, (1, 0)))


def make_product(
    terms: list[Term],
    schedule: Schedule,
    *,
    tile_rows: int,
    epilogue: Callable[[Arrays, Any, Any], Any],
    per_row: Any = None,
    per_expert: Any = None,
    tokens: jax.Array | None = None,
    transposed: bool = False,
    requantize: Requantize | None = None,
) -> Product:
    """Describes a product. The arguments are those of `Gemm` and `Operands`, except:

    Args:
      epilogue: An elementwise function of the list of products and of the pytrees `per_row` and
        `per_expert`. It returns a pytree of arrays and `RowSum`s.
      requantize: What becomes of the first of those arrays.
    """
    row_leaves, expert_leaves = jax.tree.leaves(per_row), jax.tree.leaves(per_expert)
    inputs_tree = jax.tree.structure((per_row, per_expert))
    outputs: list[Output] = []
    trees = []

    def on_leaves(products: Arrays, rows: Arrays, experts: Arrays) -> Arrays:
        result = epilogue(products, *jax.tree.unflatten(inputs_tree, rows + experts))
        leaves, tree = jax.tree.flatten(result)
        trees.append(tree)
        outputs[:] = [SumRows() if isinstance(x, RowSum) else Store(x.dtype) for x in leaves]
        return [x.tile if isinstance(x, RowSum) else x for x in leaves]

    width = terms[0].weights[0].values.shape[2 if transposed else 1]
    tile = jax.ShapeDtypeStruct((tile_rows, width), jnp.float32)
    counts = len(terms[0].weights), len(row_leaves), len(expert_leaves)
    jax.eval_shape(on_leaves, *([tile] * count for count in counts))
    operands = Operands(
        schedule,
        tokens,
        terms,
        [x.astype(jnp.float32) if x.ndim == 1 else x for x in row_leaves],
        [x.astype(jnp.float32) for x in expert_leaves],
    )
    kinds = (requantize or outputs[0], *outputs[1:])
    return Product(Gemm(tile_rows, width, transposed, on_leaves, kinds), operands, trees[0])


@dataclasses.dataclass(frozen=True)
class Kernels:
    """One architecture's kernels. Its Pallas is imported only when one is called.

    Attributes:
      interpreter: If given, they run on the CPU.
    """

    architecture: Literal["hopper", "tpu"]
    target: Target
    interpreter: Interpreter | None = None

    def multiply(self, product: Product) -> Any:
        """The epilogue's result for all rows."""
        kernel = functools.partial(self.load("gemm").multiply, product.gemm)
        return product.tree.unflatten(self._run(kernel, product.operands, _types(product)))

    def can_chain(self, first: Product, second: Product) -> bool:
        """Whether `chain` can run these."""
        return self.architecture == "tpu" and self.load("mlp").fits(first, second, self.target)

    def chain(self, first: Product, second: Product) -> tuple[Any, Any]:
        """Both results from one kernel. The first's first output, which is `None` in its result,
        takes the place of the second's left operand."""
        kernel = functools.partial(self.load("mlp").multiply, first.gemm, second.gemm)
        types = _types(first)[1:], _types(second)
        kept, results = self._run(kernel, (first.operands, second.operands), types)
        return first.tree.unflatten([None, *kept]), second.tree.unflatten(results)

    def weight_gradient(self, factors: Factors, dtype: np.dtype) -> jax.Array:
        """Each expert's product, `[E, N, K]`."""
        num_experts = len(factors.schedule.first_tiles) - 1
        shape = num_experts, factors.left.values.shape[1], factors.right.values.shape[1]
        kernel = functools.partial(self.load("weight_gradient").multiply, dtype)
        return self._run(kernel, factors, jax.ShapeDtypeStruct(shape, dtype))

    def load(self, name: str) -> Any:
        """A module of the architecture."""
        return importlib.import_module(f"jmoe.pallas_kernels.{self.architecture}.{name}")

    def _run(self, kernel: Callable[[Any, Target], Any], operands: Any, types: Any) -> Any:
        if self.interpreter is None:
            return kernel(operands, self.target)

        def interpreted(operands: Any, parameters: Any) -> Any:
            return kernel(operands, dataclasses.replace(self.target, interpret=parameters))

        return run_interpreted(self.architecture, self.interpreter, interpreted, operands, types)


def _types(product: Product) -> list[Any]:
    gemm = product.gemm
    num_rows = len(product.operands.schedule.tile_experts) * gemm.tile_rows

    def type_of(output: Output) -> Any:
        if isinstance(output, Store):
            return jax.ShapeDtypeStruct((num_rows, gemm.width), output.dtype)
        if isinstance(output, SumRows):
            return jax.ShapeDtypeStruct((num_rows,), jnp.float32)
        num_blocks = -(-gemm.width // (output.block or gemm.width))
        codes: Any = jax.ShapeDtypeStruct((num_rows, gemm.width), jnp.float8_e4m3fn)
        scales: Any = jax.ShapeDtypeStruct((num_rows, num_blocks), jnp.float32)
        return Matrix(codes, scales, (1, output.block))

    return [type_of(output) for output in gemm.outputs]
