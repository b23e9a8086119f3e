"""Every GEMM of a training step is a kernel, unless `explain` says that it is left to XLA.

The steps are only traced. In the interpreters' context, a Pallas kernel is one `pure_callback`.
"""

import collections
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import CPU_BACKENDS, PALLAS_BACKENDS
from jax.extend.core import jaxprs_in_params

import jmoe
from jmoe.quant import FP8_BLOCK, FP8_TILE, MXFP8, Recipe

CONFIG = jmoe.MoEConfig(
    hidden_size=256, intermediate_size=128, num_experts=4, routing=jmoe.routing.TopK(2)
)
FP8_RECIPES = ["fp8_block", "fp8_block_ue8m0", "fp8_channel", "fp8_tensor"]
UNROUNDED_GRADIENTS = Recipe(FP8_BLOCK, FP8_TILE)
MXFP8_GRADIENTS = Recipe(FP8_BLOCK, FP8_TILE, MXFP8)
# The kernels behind each part that `explain` can name.
HIDDEN, INPUT, WEIGHTS = PARTS = {
    "the hidden activation's gradient": 1,
    "the input's gradient": 1,
    "the weights' gradients": 3,
}


def kind_of(equation):
    is_glue = re.search(
        r"\b(top_k|quantize_weights|quantize_rows)$", str(equation.source_info.name_stack)
    )
    return "glue" if is_glue else equation.primitive.name


def count_primitives(jaxpr):
    """Counts a jaxpr's primitives by name, apart from the kernels that route and quantize."""
    found = collections.Counter(map(kind_of, jaxpr.eqns))
    for equation in jaxpr.eqns:
        found += sum(map(count_primitives, jaxprs_in_params(equation.params)), type(found)())
    return found


def trace_step(backend, dtype, recipe, *, frozen=False, trains=nnx.Param):
    """Returns the primitives of a training step, and the parts that `explain` leaves to XLA."""

    def make():
        layer = jmoe.MoE(CONFIG, recipe=recipe, backend=backend, dtype=dtype, rngs=nnx.Rngs(0))
        if frozen:
            layer.quantize()
        return layer

    def loss(trained, x, rest):
        return nnx.merge(graph, trained, rest)(x)[0].astype(jnp.float32).sum()

    layer = nnx.eval_shape(make)
    graph, trained, rest = nnx.split(layer, trains, ...)
    with jmoe.testing.interpret_kernels():
        x = jax.ShapeDtypeStruct((8, 256), dtype)
        jaxpr = jax.make_jaxpr(jax.grad(loss, (0, 1)))(trained, x, rest).jaxpr
        return count_primitives(jaxpr), re.findall(r"^left to xla (.*?):", layer.explain(8), re.M)


def cases(backend, dtypes, recipes, *left_to_xla, frozen=False):
    marks = [pytest.mark.newest, *PALLAS_BACKENDS[1].marks] if backend == "hopper" else []
    return [
        pytest.param(backend, dtype, recipe, frozen, list(left_to_xla), marks=marks, id=name)
        for dtype in dtypes
        for recipe in recipes
        for name in [f"{backend}-{dtype}-{recipe}{'-frozen' * frozen}"]
    ]


ALL_KERNELS = [None, *FP8_RECIPES, "mxfp4", UNROUNDED_GRADIENTS]


@pytest.mark.parametrize(
    ("backend", "dtype", "recipe", "frozen", "left_to_xla"),
    [
        *cases("tpu", ["bfloat16", "float32"], ALL_KERNELS),
        *cases("tpu", ["bfloat16"], [MXFP8_GRADIENTS], WEIGHTS),
        *cases("tpu", ["bfloat16"], [MXFP8_GRADIENTS, "fp8_channel"], frozen=True),
        *cases("hopper", ["bfloat16", "float16"], ALL_KERNELS),
        *cases("hopper", ["bfloat16"], [MXFP8_GRADIENTS, "mxfp8", "nvfp4", "w4a8", "w4a16"]),
        *cases("hopper", ["float32"], FP8_RECIPES),
        *cases("hopper", ["float32"], ["fp8_block"], frozen=True),
        *cases("hopper", ["float32"], ["fp8_channel"], HIDDEN, INPUT, frozen=True),
        *cases("hopper", ["float32"], [UNROUNDED_GRADIENTS, MXFP8_GRADIENTS], *PARTS),
    ],
)
def test_pallas_backends(backend, dtype, recipe, frozen, left_to_xla):
    found, named = trace_step(backend, dtype, recipe, frozen=frozen)
    assert named == left_to_xla
    # The TPU's forward pass is one kernel, unless the hidden activation needs a pass of its own.
    forward = 1 if backend == "tpu" and recipe not in ("fp8_tensor", "mxfp4") else 2
    in_kernels = [part for part in PARTS if part not in named and not (frozen and part == WEIGHTS)]
    assert found["pure_callback"] == forward + sum(PARTS[part] for part in in_kernels)
    assert bool(found["while"]) == bool(named)  # A GEMM of `xla` is a loop.


@pytest.mark.skipif(not CPU_BACKENDS, reason="the CPU kernels were not built")
class TestCpu:
    @pytest.mark.parametrize(
        ("dtype", "recipe"),
        [
            *(("bfloat16", name) for name in (None, *jmoe.quant.recipes.RECIPES)),
            *((name, MXFP8_GRADIENTS) for name in ("float32", "float16")),
        ],
        ids=str,
    )
    def test_every_gemm_is_a_kernel(self, dtype, recipe):
        found, named = trace_step("cpu", dtype, recipe)
        assert (found["jmoe_cpu"], found["while"], named) == (7, 0, [])

    def test_a_matrix_that_is_not_trained_costs_no_kernel(self):
        found, _ = trace_step("cpu", "bfloat16", None, trains=nnx.PathContains("down"))
        assert found["jmoe_cpu"] == 5
