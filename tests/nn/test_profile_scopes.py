"""The scopes under which a profile shows the stages of a training step."""

import dataclasses
import re

import jax
import jax.numpy as jnp
from flax import nnx
from helpers import CONFIG, on_mesh

import jmoe
from jmoe.parallel.dispatch.all_to_all import AllToAll


def op_names(parallel):
    """Returns each instruction of a training step's HLO, with the scopes that it lies under."""
    config = dataclasses.replace(CONFIG, shared_intermediate_size=16)
    layer = nnx.eval_shape(
        lambda: jmoe.MoE(config, recipe="fp8_block", parallel=parallel, rngs=nnx.Rngs(0))
    )
    step = jax.jit(jax.value_and_grad(lambda layer, x: layer(x)[0].sum(), argnums=(0, 1)))
    lowered = step.lower(layer, jax.ShapeDtypeStruct((64, 48), jnp.float32))
    text = lowered.as_text("hlo", debug_info=True)
    found = re.findall(r' ([\w-]+)\(.*op_name="([^"]*)"', text)
    return [(op, set(re.findall(r"\w+", name)[:-1])) for op, name in found]


def test_a_profile_names_the_stages_on_one_device():
    scopes = set().union(*(names for _, names in op_names(None)))
    assert {"route", "quantize", "sort", "experts", "shared_expert"} <= scopes
    assert {"hidden_gradient", "weight_gradient", "input_gradient"} <= scopes


def test_a_profile_puts_each_transfer_under_dispatch_or_combine():
    class Marked(AllToAll):
        def finish_dispatch(self, *arguments):
            with jax.named_scope("arrival"):
                return super().finish_dispatch(*arguments) + 1

        def finish_combine(self, *arguments):
            with jax.named_scope("sum_of_rows"):
                return super().finish_combine(*arguments)

    ops = op_names(on_mesh((4,), dispatch=Marked))
    transfers = [scopes for op, scopes in ops if op == "all-to-all"]
    assert all(scopes & {"dispatch", "combine"} for scopes in transfers)
    assert {"dispatch", "combine"} <= set().union(*transfers)
    for mark, stage in ("arrival", "dispatch"), ("sum_of_rows", "combine"):
        marked = [scopes for _, scopes in ops if mark in scopes]
        assert marked
        assert all(stage in scopes for scopes in marked)
