"""A subclass of an activation, routing method, format or recipe is never taken for another."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, make_layer, normal

import jmoe
from jmoe import quant
from jmoe.routing import TopK
from jmoe.testing import assert_matches_reference, interpret_kernels, tolerance

X = normal(4, 48)
ONE = np.ones((1, 1, 1), np.float32)
ONE_TOKEN = (
    ONE[0],
    jmoe.Routing(np.zeros((1, 1), np.int32), ONE[0]),
    jmoe.ExpertWeights(gate=ONE, up=ONE, down=ONE),
)


class ScaledGLU(jmoe.GLU):
    def __init__(self, factor):
        super().__init__("relu")
        self.factor = factor

    def __call__(self, gate, up):
        return self.factor * super().__call__(gate, up)


class ScaledTopK(TopK):
    def __init__(self, factor):
        super().__init__(2)
        self.factor = factor

    def __call__(self, logits):
        return super().__call__(self.factor * logits)


class SmallTiles(quant.Format):
    def __init__(self):
        super().__init__("e4m3", (1, 16))


@dataclasses.dataclass(frozen=True)
class LabelledRecipe(quant.Recipe):
    label: str = "mine"


@pytest.mark.parametrize("fused_moe", [jmoe.fused_moe, jmoe.reference.fused_moe])
def test_each_instance_of_a_glu_subclass_is_called(fused_moe):
    assert [fused_moe(*ONE_TOKEN, activation=ScaledGLU(n)).item() for n in (2, 3)] == [2, 3]


def test_kernels_take_a_glu_subclass_for_a_custom_activation():
    with interpret_kernels(), pytest.raises(ValueError, match="custom activation"):
        make_layer(backend="tpu", activation=ScaledGLU(2))(X)


def test_each_instance_of_a_routing_subclass_is_called():
    for factor in (1, -1):
        layer = make_layer(routing=ScaledTopK(factor))
        y, stats = layer(X)
        logits = factor * X @ np.asarray(layer.router.weight[...]).T
        np.testing.assert_array_equal(stats.expert_ids, np.argsort(-logits)[:, :2])
        assert_close(y, jmoe.reference.moe(layer, X))


def test_equal_instances_share_a_cache_key():
    for make in (ScaledGLU, ScaledTopK):
        assert len({make(2), make(2), make(3)}) == 2
    assert len({ScaledGLU(1), jmoe.GLU("relu"), ScaledTopK(1), TopK(2)}) == 4


def test_subclasses_of_a_format_and_a_recipe_train():
    recipe = LabelledRecipe(SmallTiles(), SmallTiles(), SmallTiles())
    assert_matches_reference(make_layer(recipe=recipe), X)


def test_a_recipe_subclass_without_formats_is_unquantized():
    assert tolerance(jnp.float32, LabelledRecipe()) == tolerance(jnp.float32)
    arguments = normal(4, 8), normal(1, 8, 8), np.array([4])
    actual, expected = (
        jmoe.reference.grouped_matmul(*arguments, recipe=recipe, dtype=jnp.bfloat16)
        for recipe in (LabelledRecipe(), None)
    )
    np.testing.assert_array_equal(actual, expected)
