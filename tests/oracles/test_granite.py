"""Three real layers of Granite against transformers, on their inputs from real text."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, median_token_error, rare
from torch_helpers import jax_results, torch_results

import jmoe

pytestmark = pytest.mark.model
each_case = pytest.mark.parametrize(
    ("index", "devices"), [(0, 1), (12, 8), (23, 1), rare(0, 8), rare(12, 1), rare(23, 8)]
)


@pytest.fixture(scope="module")
def granite():
    """For each layer, its input, and the output and gradients in transformers."""
    from benchmarks.accuracy.granite_inputs import capture

    return {i: (x, torch_results(module, x)) for i, (module, x) in capture([0, 12, 23]).items()}


def load(index, devices=1, **keywords):
    from benchmarks.accuracy.granite_inputs import MODEL

    mesh = jax.make_mesh((devices,), ("expert",))
    parallel = jmoe.parallel.ExpertParallel(mesh) if devices > 1 else None
    return jmoe.interop.load_moe(MODEL, layer=index, parallel=parallel, **keywords)


@each_case
def test_float32_output_and_gradients(granite, index, devices):
    x, expected = granite[index]
    actual = jax_results(load(index, devices, param_dtype=jnp.float32), x)
    errors = {name: jmoe.testing.relative_error(actual[name], expected[name]) for name in actual}
    print(f"output {errors.pop('output'):.1e}, worst gradient {max(errors.values()):.1e}")
    assert_close(actual, expected, 1e-5)


@each_case
def test_fp8_block_median_token(granite, index, devices):
    x, expected = granite[index]
    error = median_token_error(load(index, devices, recipe="fp8_block")(x)[0], expected["output"])
    print(f"median token {error:.2%}")
    assert 0.01 < error < 0.06
