"""A real layer through the Pallas interpreters, against the output that transformers gave."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, median_token_error

import jmoe

pytestmark = [pytest.mark.model, pytest.mark.timeout(1500)]  # A case interprets for minutes.


@pytest.mark.parametrize("backend", ["hopper", "tpu", "xla"])
@pytest.mark.parametrize(("recipe", "bound"), [(None, 0.01), ("fp8_block", 0.06)])
def test_real_layer(backend, recipe, bound):
    saved = np.load(ROOT / "build/granite.npz")  # `make test-model` writes it.
    x, expected = saved["x"][0, :32], saved["y"][0, :32]
    layer = jmoe.interop.load_moe(
        str(saved["model"]), int(saved["layer"]), backend=backend, recipe=recipe, dtype=jnp.bfloat16
    )
    if recipe and backend == "hopper":  # Its kernel would take the interpreter many minutes.
        layer.quantize()
    with jmoe.testing.interpret_kernels():
        y, _ = layer(x)
    print(f"median token {median_token_error(y, expected):.2%}")
    assert median_token_error(y, expected) < bound
    assert_close(y, jmoe.reference.moe(layer, x), jmoe.testing.tolerance(y.dtype, recipe).output)
