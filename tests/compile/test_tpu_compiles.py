"""The TPU kernels through the real TPU compiler. No TPU is needed."""

import functools
import os

import jax.numpy as jnp
import pytest
from aot import compile_layer
from jax.experimental import topologies

pytestmark = pytest.mark.tpu_compiler


@functools.cache
def chips(topology):
    # libtpu can ask a cloud metadata server about its machine when it is loaded.
    assert os.environ.get("TPU_SKIP_MDS_QUERY") == "1", "run these tests with `make test-tpu`"
    with open("/proc/net/route") as routes:
        assert len(routes.readlines()) <= 1, "run these tests without a network: `make test-tpu`"
    return topologies.get_topology_desc(topology, "tpu").devices


@pytest.mark.parametrize(
    ("topology", "shape", "num_tokens", "num_chips", "keywords"),
    [
        ("v6e:2x2", "qwen3", 8192, 1, {}),
        ("v6e:2x2", "qwen3", 512, 4, {"recipe": "fp8_block", "train": True}),
        ("v5e:2x2", "qwen3", 1, 1, {"recipe": "fp8_block"}),
        ("v5p:2x2x1", "mixtral", 4096, 1, {}),
        ("tpu7x:2x2x1", "gpt_oss", 128, 1, {"recipe": "fp8_block_ue8m0"}),
        ("tpu7x:2x2x1", "geglu_tanh", 128, 1, {"dtype": jnp.float32}),
        ("v5e:2x2", "relu2", 128, 1, {"train": True}),
    ],
)
def test_layer_calls_both_kernels(topology, shape, num_tokens, num_chips, keywords):
    text = compile_layer(chips(topology)[:num_chips], shape, num_tokens, **keywords).as_text()
    assert text.count('custom_call_target="tpu_custom_call"') == 2
