"""`apply_recipe` on a model of several layers."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import (
    make_layer,
)

import jmoe
from jmoe import quant


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Dict(mlp=make_layer()) for _ in range(11)])
        self.mtp = nnx.Dict(mlp=make_layer(param_dtype=jnp.bfloat16))


NAMES = {f"layers.{i}.mlp" for i in range(11)} | {"mtp.mlp"}


@pytest.mark.parametrize(
    ("exclude", "left_alone"),
    [
        ("mtp", {"mtp.mlp"}),
        (["layers.1", "mtp.mlp"], {"layers.1.mlp", "mtp.mlp"}),
        ("layers.1*", {"layers.1.mlp", "layers.10.mlp"}),
        (r"re:layers\.(0|10)", {"layers.0.mlp", "layers.10.mlp"}),
        (re.compile(r".*\.9\..*"), {"layers.9.mlp"}),
    ],
)
def test_exclusion(exclude, left_alone):
    assert set(jmoe.apply_recipe(Stack(), "mxfp8", exclude=exclude)) == NAMES - left_alone


def test_an_excluded_layer_keeps_its_weights_and_picks_its_own_backend():
    model = Stack()
    jmoe.apply_recipe(model, "mxfp8", exclude="mtp", quantize=True)
    assert model.layers[3].mlp.experts.up.get_value().format == quant.MXFP8
    assert (model.mtp.mlp.recipe, model.mtp.mlp.experts.up.dtype) == (None, jnp.bfloat16)
    device = jax.make_mesh((1,), ("d",)).abstract_mesh.abstract_device
    tpu = jax.sharding.AbstractMesh(
        (1,), ("d",), abstract_device=dataclasses.replace(device, device_kind="TPU7x")
    )
    with jax.sharding.use_abstract_mesh(tpu):
        assert "backend     tpu" in model.mtp.mlp.explain(8)
        assert "backend     xla" in model.layers[3].mlp.explain(8)


def test_a_failed_change_changes_no_layer():
    model = Stack()
    model.mtp.mlp.quantize("mxfp4")
    for exclude, message in (
        ((), "layer 'mtp.mlp'"),
        ("head", "matches no MoE layer"),
        ("re:(", "regex"),
    ):
        with pytest.raises(ValueError, match=message):
            jmoe.apply_recipe(model, "mxfp8", exclude=exclude, quantize=True)
    assert all(block.mlp.recipe is None for block in model.layers)
    assert isinstance(model.layers[0].mlp.experts.up, nnx.Param)
