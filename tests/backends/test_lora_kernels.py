"""LoRA's low-rank products in the `hopper` and `tpu` kernels."""

import jax
import jax.numpy as jnp
import pytest
from helpers import CONFIG, PALLAS_BACKENDS, assert_close, normal
from lora_layers import with_adapter
from numpy_layers import numpy_layer

import jmoe
from jmoe.testing import assert_matches_reference

pytestmark = pytest.mark.usefixtures("interpreters")
X = normal(9, CONFIG.hidden_size)


def tiny_layer(backend, **keywords):
    return with_adapter(numpy_layer(backend=backend, num_experts=3, **keywords))


@pytest.mark.parametrize("backend", PALLAS_BACKENDS)
def test_training_on_frozen_codes_matches_the_reference(backend):
    layer = tiny_layer(backend, dtype=jnp.bfloat16)
    layer.quantize("mxfp4")
    assert "left to xla" not in layer.explain(len(X))
    assert_matches_reference(layer, X)


@pytest.mark.parametrize("backend", PALLAS_BACKENDS[1:])
def test_decoding_in_fp8_leaves_a_float32_adapter_to_xla(backend):
    layer = tiny_layer(backend, recipe="fp8_block")
    assert "left to xla the adapter: it multiplies bfloat16" in layer.explain(2)
    y = jax.jit(lambda layer: layer(X[:2])[0])(layer)
    assert_close(y, jmoe.reference.moe(layer, X[:2]), 2e-2)


@pytest.mark.usefixtures("with_numpy_backend")
def test_a_backend_that_knows_no_adapters_refuses_them():
    with pytest.raises(ValueError, match="does not support LoRA adapters"):
        tiny_layer("numpy")(X)
