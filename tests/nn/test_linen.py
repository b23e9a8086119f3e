"""`LinenMoE` behaves as a Linen module does, and computes what `MoE` computes."""

import dataclasses

import flax
import jax
import numpy as np
import pytest
from flax import linen, nnx
from helpers import CONFIG, assert_close, normal, on_mesh
from numpy_layers import numpy_layer

import jmoe

pytestmark = pytest.mark.newest

X, KEY = normal(8, 48), jax.random.key(0)


def test_apply_draws_no_weights_and_draws_noise_only_in_training():
    def refuse(key, shape, dtype):
        return jax.pure_callback(lambda: 1 / 0, jax.ShapeDtypeStruct(shape, dtype))

    layer = numpy_layer()
    module = jmoe.LinenMoE(dataclasses.replace(CONFIG, input_jitter=0.5), kernel_init=refuse)
    variables = {"params": nnx.to_pure_dict(nnx.state(layer))}
    y, _ = module.apply(variables, X, deterministic=True)
    assert_close(y, jax.jit(jmoe.reference.moe)(layer, X))
    first, again, other = (
        module.apply(variables, X, rngs={"routing": jax.random.key(seed)})[0] for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)
    with pytest.raises(flax.errors.InvalidRngError):
        module.apply(variables, X)
    with pytest.raises(ValueError, match=r"collection 'params' has \[\].*pass all that init"):
        module.apply({}, X)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        config = dataclasses.replace(CONFIG, selection_bias=True)
        moe = jmoe.LinenMoE(config, parallel=on_mesh((2,), num_slots=10), name="moe")
        y, stats = moe(x)
        moe.update_selection_bias(stats.expert_load, rate=0.5)
        return x + y, stats.expert_load


def test_sharded_layers_train_and_balance_under_scan():
    axes = dict.fromkeys(["params", "SelectionBias", "SlotTable"], 0)
    model = linen.scan(Block, variable_axes=axes, split_rngs={"params": True}, length=3)()
    others = jax.jit(model.init)(KEY, X, None)
    params = others.pop("params")
    assert linen.get_partition_spec(params)["moe"]["experts"]["up"] == jax.P(None, "expert")
    assert not np.any(others["SelectionBias"]["moe"]["router"]["selection_bias"])

    def loss(params, others):
        (y, load), new = model.apply({"params": params, **others}, X, None, mutable="SelectionBias")
        return (y**2).mean(), (load, new["SelectionBias"]["moe"]["router"]["selection_bias"])

    gradients, (load, bias) = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(params, others))
    assert gradients["moe"]["experts"]["up"].value.any(axis=(1, 2, 3)).all()
    np.testing.assert_array_equal(bias, 0.5 * np.sign(load.mean(axis=1, keepdims=True) - load))
