"""Seeded inputs and comparisons that several test files share."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.backends.cpu import library
from jmoe.testing import relative_error

ROOT = Path(__file__).parents[1]
CONFIG = jmoe.MoEConfig(
    hidden_size=48, intermediate_size=20, num_experts=8, routing=jmoe.routing.TopK(2)
)
QWEN3 = jmoe.MoEConfig(
    hidden_size=2048, intermediate_size=768, num_experts=128, routing=jmoe.routing.TopK(8)
)
PALLAS_BACKENDS = [
    "tpu",
    pytest.param(
        "hopper",
        marks=pytest.mark.skipif(
            jax.version.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2: make test-kernels"
        ),
    ),
]
# The `backend` fixture turns each of these into "cpu", with that instruction set forced.
CPU_BACKENDS = [f"cpu-{name}" for name in library.load().instruction_sets]
DISPATCHES = ["all_to_all", "ragged", "low_latency", "all_gather", "replicated", "split_active"]


def rare(*values, unless=False, **keywords):
    """Marks a case of a parametrized test that runs only under `--exhaustive`."""
    return pytest.param(*values, marks=[] if unless else [pytest.mark.exhaustive], **keywords)


def on_mesh(shape, axis_type=jax.sharding.AxisType.Auto, **keywords):
    """Returns an `ExpertParallel` over (expert,) or over (data, expert, tensor)."""
    names = ("expert",) if len(shape) == 1 else ("data", "expert", "tensor")
    if len(shape) > 1:
        keywords |= {"data_axes": ("data",), "tensor_axis": "tensor"}
    mesh = jax.make_mesh(shape, names, axis_types=(axis_type,) * len(shape))
    return jmoe.parallel.ExpertParallel(mesh, **keywords)


def routings(shape, num_experts):
    """Returns, for each load that matters, a call's keywords that give each token two experts."""
    count = int(np.prod(shape))
    noise = np.random.default_rng(0).gumbel(size=(count, num_experts))
    zipf = np.argsort(1.2 * np.log(1 + np.arange(num_experts)) - noise, axis=1)[:, :2]
    real = np.ones(count, bool)
    cases = {
        "even": (np.arange(2 * count) % num_experts, real),
        "zipf": (zipf, real),
        "all to one": (np.full((count, 2), num_experts - 1), real),
        "masked rank": (zipf, np.arange(count) > count // 2),
    }
    return {
        name: {"expert_ids": ids.reshape(*shape, 2).astype(np.int32), "mask": mask.reshape(shape)}
        for name, (ids, mask) in cases.items()
    }


def normal(*shape, seed=0, dtype=np.float32, scale=1.0):
    """Draws a NumPy array that depends only on the seed and the shape."""
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def random_weights(e, i, h, *, dtype=np.float32, gated=True, biases=False):
    """Draws `e` experts of intermediate size `i` and hidden size `h`."""
    arrays = {
        "gate": normal(e, i, h, seed=1, dtype=dtype, scale=h**-0.5) if gated else None,
        "up": normal(e, i, h, seed=2, dtype=dtype, scale=h**-0.5),
        "down": normal(e, h, i, seed=3, dtype=dtype, scale=i**-0.5),
    }
    for seed, (name, w) in enumerate(dict(arrays).items()):
        if biases and w is not None:
            arrays[f"{name}_bias"] = normal(*w.shape[:2], seed=seed, dtype=dtype, scale=0.5)
    return jmoe.ExpertWeights(**arrays)


def random_routing(t, e, k, seed=0):
    """Draws `k` distinct experts of `e`, and their weights, for each of `t` tokens."""
    rng = np.random.default_rng(seed)
    ids = np.argsort(rng.random((t, e)), axis=1)[:, :k].astype(np.int32)
    return jmoe.Routing(ids, rng.uniform(0.1, 1, (t, k)).astype(np.float32))


def scalar_experts(*factors, size=1):
    """Makes experts that multiply a positive input by their factor, under `activation="relu"`."""
    eye = np.eye(size, dtype=np.float32)
    return jmoe.ExpertWeights(
        up=np.stack([eye] * len(factors)), down=np.stack([np.float32(f) * eye for f in factors])
    )


def make_layer(config=CONFIG, *, seed=0, **keywords):
    """Makes a layer whose biases are not zero. Keywords go to the config or the layer."""
    fields = {field.name for field in dataclasses.fields(config)}
    config = dataclasses.replace(config, **{n: keywords.pop(n) for n in fields & set(keywords)})
    layer = jmoe.MoE(config, rngs=nnx.Rngs(seed), **keywords)
    for path, variable in nnx.to_flat_state(nnx.state(layer)):
        if path[-1].endswith("bias"):
            old = variable.get_value()
            new = normal(*old.shape, seed=len(path[-1]), dtype=old.dtype, scale=0.3)
            variable.set_value(jax.device_put(new, old.sharding if old.committed else None))
    return layer


def abstract_qwen3(backend, recipe=None, frozen=False):
    """Returns the shapes of a layer of Qwen3-30B-A3B, with quantized weights if `frozen`."""

    def make():
        layer = jmoe.MoE(
            QWEN3, recipe=recipe, backend=backend, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
        )
        if frozen:
            layer.quantize()
        return layer

    return nnx.eval_shape(make)


def with_gradients(function, **keywords):
    """Turns a `fused_moe` into a function that gives the output and every gradient by name."""

    def run(x, routing, weights, cotangent):
        def call(x, routing_weights, weights):
            changed = dataclasses.replace(routing, weights=routing_weights)
            return function(x, changed, weights, **keywords)

        y, pull_back = jax.vjp(call, x, routing.weights, weights)
        dx, d_routing, dw = pull_back(cotangent.astype(y.dtype))
        gradients = {n: w for n, w in vars(dw).items() if w is not None and "scale" not in n}
        return {"output": y, "x": dx, "routing": d_routing, **gradients}

    return run


def _loss(layer, x, keywords):
    y, stats = layer(x, **keywords)
    terms = stats.balance_loss + stats.sequence_balance_loss + 0.1 * stats.z_loss
    return jnp.sum(jnp.sin(y.astype(jnp.float32))) + terms, (y, stats)


gradient_step = jax.jit(nnx.grad(_loss, argnums=(0, 1), has_aux=True))


def layer_gradients(layer, x, **keywords):
    """Returns the output, the statistics, and the gradients of a loss with every balance term."""
    gradients, (y, stats) = gradient_step(layer, x, keywords)
    return jax.device_get((y, stats, gradients))


def assert_close(actual, expected, bound=1e-5):
    """Compares two pytrees, leaf by leaf, in relative L2."""
    leaves = jax.tree.leaves_with_path(actual)
    assert leaves
    for (path, a), b in zip(leaves, jax.tree.leaves(expected), strict=True):
        error = relative_error(a, b)
        assert error <= bound, f"{jax.tree_util.keystr(path)}: {error:.3g} > {bound}"


def assert_within(actual, expected, tolerance):
    """Compares two results of `with_gradients`."""
    assert_close(actual["output"], expected["output"], tolerance.output)
    assert_close(actual, expected, tolerance.gradient)


def median_token_error(actual, expected):
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    return np.median(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def all_finite(tree):
    return all(np.isfinite(np.asarray(x, np.float32)).all() for x in jax.tree.leaves(tree))
