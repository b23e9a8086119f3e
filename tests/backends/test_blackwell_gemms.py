"""What is particular to `blackwell`: block scaling, pairs of thread blocks, and its ring."""

import dataclasses
import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backend_suite import BF16, check_decoding, check_training
from flax import nnx
from helpers import PALLAS_BACKENDS, assert_close, normal, rare
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jmoe
from jmoe import reference
from jmoe.backends import registry
from jmoe.pallas_kernels.api import make_schedule
from jmoe.pallas_kernels.blackwell.pairs import pairs_of
from jmoe.pallas_kernels.tuning import EVERY_KERNEL, Choices
from jmoe.quant import FP8_BLOCK_UE8M0, FP8_TILE, INT4, NVFP4, Format, Recipe
from jmoe.quant.recipes import as_recipe

pytestmark = [*PALLAS_BACKENDS[1].marks, pytest.mark.usefixtures("interpreters")]


def choosing(**choices):
    return registry.tuning(((EVERY_KERNEL, Choices(**choices)),))


@pytest.fixture
def rings(monkeypatch):
    """Collects the type of each kernel's ring, by the kernel's name."""
    from jmoe.pallas_kernels.blackwell import gemm, pipeline, wgrad

    found = {}

    def spy(name, *arguments):
        found[name] = arguments[-2]
        return pipeline.run_pipeline(name, *arguments)

    for module in (gemm, wgrad):
        monkeypatch.setattr(module, "run_pipeline", spy)
    return found


@pytest.mark.parametrize(
    ("recipe", "modes"),
    [
        (None, "floats"),
        ("mxfp8", "scaled"),
        rare("fp8_block_ue8m0", "scaled"),
        rare("nvfp4", "floats scaled"),
        rare("w4a8", "floats fp8"),
    ],
)
def test_training(recipe, modes, rings):
    """With two stages, the ring wraps."""
    with choosing(max_stages=2):
        check_training("blackwell", (70, 72, 160), [129, 0, 8], recipe=recipe)
    assert {name.split("_")[1] for name in rings} == set(modes.split())


@pytest.mark.parametrize(
    "recipe",
    [
        "w4a8",
        rare("nvfp4"),
        rare("mxfp4"),
        rare("mxfp8"),
        rare("fp8_block_ue8m0"),
        rare("fp8_tensor"),
        rare("w4a16"),
        rare(Recipe(NVFP4)),
        rare(Recipe(FP8_BLOCK_UE8M0)),
        rare(Recipe(Format("int4", (1, None)))),
        rare(Recipe(INT4, FP8_TILE)),
    ],
    ids=str,
)
def test_decoding(recipe):
    check_decoding("blackwell", recipe=recipe)


@pytest.mark.parametrize("recipe", [rare(None), rare("mxfp8"), rare("fp8_block_ue8m0")])
def test_training_in_pairs(recipe, rings):
    """The experts have three, no and one row tile."""
    with choosing(multicast=True, max_stages=2):
        check_training("blackwell", (140, 128, 320), [261, 0, 3], recipe=recipe)
    assert all(ring.in_pairs for ring in rings.values())


@pytest.mark.parametrize("recipe", ["mxfp8", rare("nvfp4"), rare("fp8_tensor")])
def test_a_product_in_pairs(recipe, rings):
    """Its rows hold whole words of scales, which are loaded as such."""
    x, w, sizes = normal(270, 768, dtype=BF16), normal(3, 256, 768, dtype=BF16), [261, 0, 9]
    # Scales that differ along both axes show one that has been put in the wrong place.
    x, w = (a * (2.0 ** (np.indices(a.shape).sum(axis=0) // 16 % 5)).astype(BF16) for a in (x, w))
    with choosing(multicast=True, max_stages=2):
        actual = jmoe.grouped_matmul(x, w, np.array(sizes), recipe=recipe, backend="blackwell")
    assert_close(actual, reference.grouped_matmul(x, w, np.array(sizes), recipe=recipe), 4e-3)
    assert [ring.in_pairs for ring in rings.values()] == [True]


@pytest.mark.parametrize("recipe", ["nvfp4", rare("mxfp8")])
def test_block_scales_that_end_within_a_tile(recipe):
    """As in gpt-oss, the last 128 lines of scales are half there, and must not be padded."""
    x, w, sizes = normal(9, 256, dtype=BF16), normal(2, 192, 256, dtype=BF16), np.array([0, 9])
    w *= (2.0 ** (np.arange(192)[:, None] // 16 % 5)).astype(BF16)
    actual = jmoe.grouped_matmul(x, w, sizes, recipe=recipe, backend="blackwell")
    assert_close(actual, reference.grouped_matmul(x, w, sizes, recipe=recipe), 4e-3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), min_size=6, max_size=6))
def test_pairs_cover_each_experts_tiles(counts):
    schedule = make_schedule(jnp.array(counts) * 128, 32 * 128, 128)
    first_tiles, (count,) = jax.jit(pairs_of)(schedule)
    starts = np.cumsum([0, *counts])
    expected = [tile for i in range(6) for tile in range(starts[i], starts[i + 1], 2)]
    assert first_tiles[:count].tolist() == expected


def test_gradients_in_mxfp8_need_no_floats_of_16_bits():
    routing = jmoe.routing.TopK(2)
    config = jmoe.MoEConfig(hidden_size=128, intermediate_size=128, num_experts=4, routing=routing)

    def explain(recipe):
        def make():
            return jmoe.MoE(config, recipe=recipe, backend="blackwell", rngs=nnx.Rngs(0))

        return nnx.eval_shape(make).explain(128)

    assert "left to xla" not in explain("mxfp8")
    assert "left to xla" in explain(dataclasses.replace(as_recipe("mxfp8"), gradients=None))


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param("plgpu.wait_load_tmem = lambda: None", id="slot_released_while_it_is_read"),
        rare(
            "ring.plgpu = types.SimpleNamespace(**vars(plgpu) | {'commit_smem': lambda: None})",
            id="scales_without_a_fence",
        ),
    ],
)
def test_a_planted_race_is_found(fault):
    # In a process of its own, because an interpreter's error can resurface in its next call.
    script = f"""
import types, jax.numpy as jnp, jmoe
from jax.experimental.pallas import mosaic_gpu as plgpu
from jmoe.pallas_kernels.blackwell import ring
{fault}
x, w = jnp.ones((640, 128), jnp.bfloat16), jnp.ones((1, 128, 128), jnp.bfloat16)
with jmoe.testing.interpret_kernels(detect_races=True):
    print(jmoe.grouped_matmul(x, w, jnp.array([640]), recipe="mxfp8", backend="blackwell"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert re.search("the blackwell interpreter found a data race", result.stderr)


def test_tma_copies_4_bit_codes_as_bytes():
    """Mosaic would gather them from twice the column, which the interpreter cannot show."""
    x, w = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(130, 512), (2, 128, 512)])
    device = AbstractDevice("NVIDIA B200", 148, "gpu")
    with (
        registry.interpreter(None),
        use_abstract_mesh(AbstractMesh((1,), ("d",), abstract_device=device)),
    ):
        product = functools.partial(jmoe.grouped_matmul, recipe="nvfp4", backend="blackwell")
        program = jax.make_jaxpr(product)(x, w, np.array([100, 30]))

    def copied_types(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "copy_gmem_to_smem":
                yield equation.invars[0].aval.dtype.name
            for inner in jaxprs_in_params(equation.params):
                yield from copied_types(inner)

    assert set(copied_types(program.jaxpr)) == {"uint8"}
