"""A step with a LoRA adapter through the GPU and TPU compilers. Its GEMMs are only 16 wide."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gpu_checks import on_gpu
from jax.sharding import Mesh

import jmoe
from benchmarks.common.absent_gpus import gpus
from benchmarks.common.aot import described_tpus, lower_for, tpus
from benchmarks.common.shapes import SHAPES

# Forward, the experts have 2 GEMMs and the adapter 5. Backward they have 2, and it has 10.
NUM_KERNELS = 19


def lowered_step(mesh):
    def make_layer():
        layer = jmoe.MoE(SHAPES["qwen3"], dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        layer.quantize("mxfp4")
        layer.add_lora(16, rngs=nnx.Rngs(1))
        return layer

    def loss(layer, x):
        return jnp.sum(layer(x)[0].astype(jnp.float32) ** 2)

    step = nnx.grad(loss, argnums=(nnx.DiffState(0, nnx.LoRAParam), 1))
    x = jax.ShapeDtypeStruct((4096, 2048), jnp.bfloat16)
    return lower_for(mesh, step, nnx.eval_shape(make_layer), x)


def on_one(devices):
    return Mesh(np.array(devices[:1]), ("expert",))


@pytest.mark.parametrize(
    "model", [on_gpu("h100", usual=True), *map(on_gpu, ["b200", "a100", "rtx5090"])]
)
def test_a_gpu_runs_the_adapter_in_its_kernels_without_spills(compiler, model):
    compiled = lowered_step(on_one(gpus(model))).compile()
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == NUM_KERNELS + 1  # Routing.
    compiler.check_kernels(compiled, NUM_KERNELS)


@pytest.mark.parametrize(
    "compiles",
    [
        pytest.param(False, marks=pytest.mark.tpu_lowering, id="lowered"),
        pytest.param(True, marks=pytest.mark.tpu_compiler, id="compiled"),
    ],
)
def test_a_tpu_runs_the_adapter_in_its_kernels(compiles):
    lowered = lowered_step(on_one(tpus("v6e")) if compiles else described_tpus("v6e", 1))
    text = (lowered.compile() if compiles else lowered).as_text()
    assert len(re.findall('(_target="|@)tpu_custom_call', text)) == NUM_KERNELS
