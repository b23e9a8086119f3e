"""The cases of `kernels.py`. Each checks its result, and is timed only if that is right."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from benchmarks.common.bare_kernel import kernel_product, kernel_term
from benchmarks.common.shapes import SHAPES
from jmoe.backends import registry
from jmoe.backends.grouped.permute import sort_by_expert, take_or_zero
from jmoe.pallas_kernels.api import Kernels
from jmoe.pallas_kernels.base import Target
from jmoe.pallas_kernels.interpret import Interpreter
from jmoe.quant.operands import deferred, widen
from jmoe.quant.recipes import as_recipe
from jmoe.reference.tolerances import tolerance

_TURN = 0.05  # Seconds of back-to-back calls in each of five turns.


class Result(NamedTuple):
    """Useful FLOPs, and the bytes that must be moved at the least."""

    error: float | None
    seconds: float
    flops: int
    num_bytes: float

    def cells(self, baseline: float) -> str:
        error = "" if self.error is None else f"{self.error:.1e}"
        return (
            f"{error} | {1e3 * self.seconds:.3f} | {self.flops / self.seconds / 1e12:.1f} "
            f"| {self.num_bytes / self.seconds / 1e9:.0f} | {baseline / self.seconds:.2f}"
        )


@dataclasses.dataclass(frozen=True)
class Product:
    """`[rows, k] x [num_experts, n, k]`, with each row's expert drawn at random."""

    num_experts: int
    rows: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.k} by {self.num_experts} x {self.n}"

    @property
    def ids(self) -> np.ndarray:
        return np.sort(np.random.default_rng(0).integers(self.num_experts, size=self.rows))

    @property
    def sizes(self) -> jax.Array:
        return jnp.asarray(np.bincount(self.ids, minlength=self.num_experts), jnp.int32)

    def operands(self) -> tuple[jax.Array, jax.Array]:
        return _normal(0, self.rows, self.k), _normal(1, self.num_experts, self.n, self.k)

    def check(self, y: jax.Array, recipe: str | None = None) -> float:
        """The error against float32 products of the rounded operands, one expert at a time."""
        (x, w), formats, ids = self.operands(), as_recipe(recipe), self.ids

        @jax.jit
        def expected(x: jax.Array, w: jax.Array) -> jax.Array:
            x = widen(deferred(x, formats.activations), jnp.float32)
            w = widen(deferred(w, formats.weights), jnp.float32)

            def add(e: jax.Array, total: jax.Array) -> jax.Array:
                return jnp.where(ids[:, None] == e, jnp.dot(x, w[e].T, precision="highest"), total)

            return jax.lax.fori_loop(0, len(w), add, jnp.zeros(y.shape))

        return _checked(y, expected(x, w), tolerance(jnp.bfloat16).output)

    def result(self, error: float | None, seconds: float, itemsize: int = 2) -> Result:
        read = (self.rows + len(set(self.ids)) * self.n) * self.k * itemsize
        flops = 2 * self.rows * self.n * self.k
        return Result(error, seconds, flops, read + 2 * self.rows * self.n)


@dataclasses.dataclass(frozen=True)
class Layer:
    """`fused_moe` with both passes and master weights, or forward with frozen weights."""

    shape: str
    num_tokens: int
    recipe: str | None
    train: bool

    def __str__(self) -> str:
        passes = "training" if self.train else "forward"
        return f"{self.shape}, {self.num_tokens} tokens, {self.recipe or 'bfloat16'}, {passes}"


def describe_machine(dry_run: bool) -> str:
    device = jax.devices()[0]
    if device.platform != "gpu" and not dry_run:
        raise RuntimeError("jax finds no GPU; pass --dry-run to try the script on a CPU")
    warning = ". A dry run's times mean nothing." if dry_run else ""
    return f"jax {jax.__version__} on {device.device_kind}{warning}"


def dense(product: Product) -> Result:
    """All rows by one expert: the limit of the tensor cores, but not of the memory."""
    x, w = product.operands()
    seconds = _seconds(functools.partial(jax.jit(lambda x, w: x @ w.T), x, w[0]))
    return dataclasses.replace(product, num_experts=1).result(None, seconds)


def ours(product: Product, recipe: str | None, tile: tuple[int, int] | None = None) -> Result:
    """The kernel alone, on operands that are already rounded and padded, as those of down are."""
    tile_rows, columns = tile or (128 if product.rows > 16 * product.num_experts else 16, None)
    device, (x, w) = jax.devices()[0], product.operands()
    target = Target(device.device_kind, getattr(device, "core_count", 2), columns)
    ids = jnp.asarray(product.ids[:, None], jnp.int32)
    layout = sort_by_expert(ids, product.num_experts, alignment=tile_rows, expected_size=1)
    term = jax.jit(kernel_term, static_argnums=2)(take_or_zero(x, layout.tokens), w, recipe)
    kernel = functools.partial(kernel_product, Kernels("hopper", target, _interpreter()), tile_rows)
    call = functools.partial(jax.jit(kernel), term, layout.sizes)
    error = product.check(call()[layout.rows[:, 0]], recipe)
    return product.result(error, _seconds(call), term.x.values.dtype.itemsize)


def ragged_dot(product: Product) -> Result:
    x, w = product.operands()
    call = functools.partial(jax.jit(jax.lax.ragged_dot), x, w.mT, product.sizes)
    return product.result(product.check(call()), _seconds(call))


def ragged_dot_mgpu(product: Product) -> Result:
    """The better of two of the settings that its own tuning loop tries."""
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    (x, w), results = product.operands(), []
    for block_m in (64, 128):
        settings = {"block_n": 128, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": 1}
        kernel = functools.partial(ragged_dot, block_m=block_m, transpose_rhs=True, **settings)
        call = functools.partial(jax.jit(kernel), x, w, group_sizes=product.sizes)
        results.append(product.result(product.check(call()), _seconds(call)))
    return min(results, key=lambda result: result.seconds)


def torch_grouped_mm(product: Product) -> Result:
    import torch

    x, w = (torch.from_dlpack(array) for array in jax.block_until_ready(product.operands()))
    ends = torch.from_dlpack(product.sizes).cumsum(0, dtype=torch.int32)
    call = functools.partial(torch._grouped_mm, x, w.mT, offs=ends)
    error = product.check(jnp.asarray(call().float().cpu().numpy()))
    return product.result(error, _seconds(call, wait=lambda y: y[0, 0].item()))


def whole_layer(layer: Layer, backend: str) -> Result:
    """Checks the output and every gradient against `xla`, which the tests hold to the oracle."""
    (x, routing, weights), call = _layer_arguments(layer), _layer_call(layer, backend)
    error = None
    if backend != "xla":
        bounds, expected = tolerance(jnp.bfloat16, layer.recipe), _layer_call(layer, "xla")()
        pairs = zip(*map(jax.tree.leaves, (call(), expected)), strict=True)
        error = max(_checked(*pair, bounds[i > 0]) for i, pair in enumerate(pairs))
    passes, share = (
        3 if layer.train else 1,
        len(np.unique(routing.expert_ids)) / weights.up.shape[0],
    )
    flops = 6 * routing.expert_ids.size * weights.up.shape[1] * weights.up.shape[2]
    num_bytes = share * sum(w.nbytes for w in jax.tree.leaves(weights)) + 2 * x.nbytes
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
    def run(x: jax.Array, routing: jmoe.Routing, weights: jmoe.ExpertWeights) -> Any:
        def forward(x: jax.Array, slot_weights: jax.Array, weights: Any) -> jax.Array:
            slots = jmoe.Routing(routing.expert_ids, slot_weights)
            return jmoe.fused_moe(x, slots, weights, recipe=layer.recipe, backend=backend)

        if not layer.train:
            return forward(x, routing.weights, weights)
        y, pull_back = jax.vjp(forward, x, routing.weights, weights)
        return y, pull_back(x)

    arguments = _layer_arguments(layer)
    with registry.interpreter(_interpreter()):
        return functools.partial(jax.jit(run).lower(*arguments).compile(), *arguments)


def _interpreter() -> Interpreter | None:
    return Interpreter(detect_races=False) if jax.default_backend() == "cpu" else None


def _normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(jnp.bfloat16)


def _checked(actual: jax.Array, expected: jax.Array, bound: float) -> float:
    """The relative L2 error, computed on the device."""
    actual, expected = (x.astype(jnp.float32).ravel() for x in (actual, expected))
    error = float(jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected))
    if not error <= bound:
        raise ArithmeticError(f"the result is off by {error:.2%}, and the bound is {bound:.0%}")
    return error


def _seconds(call: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready) -> float:
    """The median time of a call, with launches overlapped as in a model."""

    def turn(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / count

    wait(call())
    count = min(int(_TURN / turn(1)), 200) + 1
    return statistics.median(turn(count) for _ in range(5))
