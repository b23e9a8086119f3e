"""The cases that `kernels.py` runs: a single grouped matmul by each contender, or a whole layer.

Each case first checks its result, and raises if that is wrong. Only then is it timed.
"""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from benchmarks.common.bare_kernel import kernel_gemm, kernel_term
from benchmarks.common.shapes import SHAPES
from jmoe.backends import registry
from jmoe.backends.grouped.permute import permute, take_or_zero
from jmoe.pallas_kernels.api import Kernels
from jmoe.pallas_kernels.base import Target
from jmoe.pallas_kernels.interpret import Interpreter
from jmoe.quant.operands import dequantize, quantize_lazily
from jmoe.quant.recipes import as_recipe
from jmoe.reference.tolerances import tolerance

Output = TypeVar("Output")

_TURN_SECONDS = 0.05  # A case is timed in five turns of back-to-back calls, each about this long.


class Result(NamedTuple):
    """The measurement of one case.

    Attributes:
      error: The relative L2 error of the result, or `None` for a baseline that is not checked.
      seconds: The median time of a call.
      flops: The useful FLOPs of a call, without any padding.
      num_bytes: The bytes that a call cannot avoid moving.
    """

    error: float | None
    seconds: float
    flops: int
    num_bytes: float

    def cells(self, baseline: float) -> str:
        """Formats the last five cells of a table row. `baseline` is the seconds to compare with."""
        error = "" if self.error is None else f"{self.error:.1e}"
        return (
            f"{error} | {1e3 * self.seconds:.3f} | {self.flops / self.seconds / 1e12:.1f} "
            f"| {self.num_bytes / self.seconds / 1e9:.0f} | {baseline / self.seconds:.2f}"
        )


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A grouped matmul of `[rows, k]` by `[num_experts, n, k]`. Each row's expert is random."""

    num_experts: int
    rows: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.k} by {self.num_experts} x {self.n}"

    @property
    def ids(self) -> np.ndarray:
        """The expert of each row, in ascending order."""
        return np.sort(np.random.default_rng(0).integers(self.num_experts, size=self.rows))

    @property
    def sizes(self) -> jax.Array:
        """The number of rows of each expert."""
        return jnp.asarray(np.bincount(self.ids, minlength=self.num_experts), jnp.int32)

    def operands(self) -> tuple[jax.Array, jax.Array]:
        return _normal(0, self.rows, self.k), _normal(1, self.num_experts, self.n, self.k)

    def check(self, y: jax.Array, recipe: str | None = None) -> float:
        """Returns the error of `y` against a float32 matmul, with the rounding of `recipe`."""
        (x, w), formats, ids = self.operands(), as_recipe(recipe), self.ids

        @jax.jit
        def expected(x: jax.Array, w: jax.Array) -> jax.Array:
            x = dequantize(quantize_lazily(x, formats.activations), jnp.float32)
            w = dequantize(quantize_lazily(w, formats.weights), jnp.float32)

            def add(e: jax.Array, total: jax.Array) -> jax.Array:
                return jnp.where(ids[:, None] == e, jnp.dot(x, w[e].T, precision="highest"), total)

            return jax.lax.fori_loop(0, len(w), add, jnp.zeros(y.shape))

        return _checked(y, expected(x, w), tolerance(jnp.bfloat16).output)

    def result(self, error: float | None, seconds: float, itemsize: int = 2) -> Result:
        """Adds the FLOPs and the bytes to a measurement. `itemsize` is that of the operands."""
        read = (self.rows + len(set(self.ids)) * self.n) * self.k * itemsize
        flops = 2 * self.rows * self.n * self.k
        return Result(error, seconds, flops, read + 2 * self.rows * self.n)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A call of `fused_moe` with the sizes of `SHAPES[shape]`.

    With `train` it runs both passes, and quantizes float weights at each call. Otherwise it runs
    the forward pass on weights that are already quantized.
    """

    shape: str
    num_tokens: int
    recipe: str | None
    train: bool

    def __str__(self) -> str:
        passes = "training" if self.train else "forward"
        return f"{self.shape}, {self.num_tokens} tokens, {self.recipe or 'bfloat16'}, {passes}"


def describe_machine(dry_run: bool) -> str:
    """Names jax's version and the device, which must be a GPU unless this is a dry run."""
    device = jax.devices()[0]
    if device.platform != "gpu" and not dry_run:
        raise RuntimeError("jax finds no GPU; pass --dry-run to try the script on a CPU")
    warning = ". A dry run's times mean nothing." if dry_run else ""
    return f"jax {jax.__version__} on {device.device_kind}{warning}"


def dense(matmul: Matmul) -> Result:
    """Times all rows by one expert, which shows the tensor cores' limit but not the memory's."""
    x, w = matmul.operands()
    seconds = _seconds(functools.partial(jax.jit(lambda x, w: x @ w.T), x, w[0]))
    return dataclasses.replace(matmul, num_experts=1).result(None, seconds)


def ours(matmul: Matmul, recipe: str | None, tile: tuple[int, int] | None = None) -> Result:
    """Times jmoe's kernel alone, on operands that are already quantized and padded, as for down.

    `tile` is `(tile_m, tile_n)`. Without it, the kernel chooses `tile_n`.
    """
    tile_m, tile_n = tile or (128 if matmul.rows > 16 * matmul.num_experts else 16, None)
    device, (x, w) = jax.devices()[0], matmul.operands()
    target = Target(device.device_kind, getattr(device, "core_count", 2), tile_n)
    ids = jnp.asarray(matmul.ids[:, None], jnp.int32)
    perm = permute(ids, matmul.num_experts, tile_m=tile_m, rows_per_expert=1)
    term = jax.jit(kernel_term, static_argnums=2)(take_or_zero(x, perm.tokens), w, recipe)
    kernel = functools.partial(kernel_gemm, Kernels("hopper", target, _interpreter()), tile_m)
    call = functools.partial(jax.jit(kernel), term, perm.sizes)
    error = matmul.check(call()[perm.rows[:, 0]], recipe)
    return matmul.result(error, _seconds(call), term.lhs.values.dtype.itemsize)


def ragged_dot(matmul: Matmul) -> Result:
    """Times `jax.lax.ragged_dot`."""
    x, w = matmul.operands()
    call = functools.partial(jax.jit(jax.lax.ragged_dot), x, w.mT, matmul.sizes)
    return matmul.result(matmul.check(call()), _seconds(call))


def ragged_dot_mgpu(matmul: Matmul) -> Result:
    """Times jax's Mosaic GPU example, with the better of two settings from its own tuning loop."""
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    (x, w), results = matmul.operands(), []
    for block_m in (64, 128):
        settings = {"block_n": 128, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": 1}
        kernel = functools.partial(ragged_dot, block_m=block_m, transpose_rhs=True, **settings)
        call = functools.partial(jax.jit(kernel), x, w, group_sizes=matmul.sizes)
        results.append(matmul.result(matmul.check(call()), _seconds(call)))
    return min(results, key=lambda result: result.seconds)


def torch_grouped_mm(matmul: Matmul) -> Result:
    """Times PyTorch's grouped matmul on the same arrays."""
    import torch

    x, w = (torch.from_dlpack(array) for array in jax.block_until_ready(matmul.operands()))
    ends = torch.from_dlpack(matmul.sizes).cumsum(0, dtype=torch.int32)
    call = functools.partial(torch._grouped_mm, x, w.mT, offs=ends)
    error = matmul.check(jnp.asarray(call().float().cpu().numpy()))
    return matmul.result(error, _seconds(call, wait=lambda y: y[0, 0].item()))


def whole_layer(layer: Layer, backend: str) -> Result:
    """Times a layer on one backend, after checking its output and gradients against `xla`.

    The test suite checks `xla` itself against the reference.
    """
    (x, routing, weights), call = _layer_arguments(layer), _layer_call(layer, backend)
    error = None
    if backend != "xla":
        bounds, expected = tolerance(jnp.bfloat16, layer.recipe), _layer_call(layer, "xla")()
        pairs = zip(*map(jax.tree.leaves, (call(), expected)), strict=True)
        error = max(_checked(*pair, bounds[i > 0]) for i, pair in enumerate(pairs))
    passes = 3 if layer.train else 1  # The backward pass costs as much as two forward passes.
    share_of_experts = len(np.unique(routing.expert_ids)) / weights.up.shape[0]
    flops = 6 * routing.expert_ids.size * weights.up.shape[1] * weights.up.shape[2]
    num_bytes = share_of_experts * sum(w.nbytes for w in jax.tree.leaves(weights)) + 2 * x.nbytes
    return Result(error, _seconds(call), passes * flops, passes * num_bytes)


@functools.lru_cache(1)
def _layer_arguments(layer: Layer) -> tuple[jax.Array, jmoe.Routing, jmoe.ExpertWeights]:
    config = SHAPES[layer.shape]
    e, i, h = config.num_experts, config.intermediate_size, config.hidden_size
    shapes = {"gate": (e, i, h), "up": (e, i, h), "down": (e, h, i)}
    weights = {n: _normal(seed, *s) * s[2] ** -0.5 for seed, (n, s) in enumerate(shapes.items())}
    if not layer.train and (format := as_recipe(layer.recipe).weights):
        weights = {name: jmoe.quant.quantize(w, format) for name, w in weights.items()}
    routing = config.routing(_normal(3, layer.num_tokens, e).astype(jnp.float32))
    return _normal(4, layer.num_tokens, h), routing, jmoe.ExpertWeights(**weights)


@functools.lru_cache(2)
def _layer_call(layer: Layer, backend: str) -> Callable[[], Any]:
    """Compiles the layer, and returns a call that gives its output and, in training, gradients."""

    def run(x: jax.Array, routing: jmoe.Routing, weights: jmoe.ExpertWeights) -> Any:
        def forward(
            x: jax.Array, routing_weights: jax.Array, weights: jmoe.ExpertWeights
        ) -> jax.Array:
            weighted = jmoe.Routing(routing.expert_ids, routing_weights)
            return jmoe.fused_moe(x, weighted, weights, recipe=layer.recipe, backend=backend)

        if not layer.train:
            return forward(x, routing.weights, weights)
        y, pull_back = jax.vjp(forward, x, routing.weights, weights)
        return y, pull_back(x)

    arguments = _layer_arguments(layer)
    with registry.interpreter(_interpreter()):
        return functools.partial(jax.jit(run).lower(*arguments).compile(), *arguments)


def _interpreter() -> Interpreter | None:
    """Returns the interpreter's settings in a dry run, and `None` on a GPU."""
    return Interpreter(detect_races=False) if jax.default_backend() == "cpu" else None


def _normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(jnp.bfloat16)


def _checked(actual: jax.Array, expected: jax.Array, bound: float) -> float:
    """Returns the relative L2 error, computed on the device, and raises if it exceeds `bound`."""
    actual, expected = (x.astype(jnp.float32).ravel() for x in (actual, expected))
    error = float(jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected))
    if not error <= bound:
        raise ArithmeticError(f"the result is off by {error:.2%}, and the bound is {bound:.0%}")
    return error


def _seconds(
    call: Callable[[], Output], wait: Callable[[Output], object] = jax.block_until_ready
) -> float:
    """Returns the median time of a call. Launches overlap as in a model, with one `wait` a turn."""

    def turn(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / count

    wait(call())
    count = min(int(_TURN_SECONDS / turn(1)), 200) + 1
    return statistics.median(turn(count) for _ in range(5))
