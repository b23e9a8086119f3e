"""Compiling a layer for devices that are not there."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jmoe

SHAPES = {
    "qwen3": jmoe.MoEConfig(
        hidden_size=2048, intermediate_size=768, num_experts=128, routing=jmoe.routing.TopK(8)
    ),
    "mixtral": jmoe.MoEConfig(
        hidden_size=4096, intermediate_size=14336, num_experts=8, routing=jmoe.routing.TopK(2)
    ),
    "gpt_oss": jmoe.MoEConfig(
        hidden_size=2880,
        intermediate_size=2880,
        num_experts=32,
        routing=jmoe.routing.TopK(4),
        activation="gpt_oss",
        expert_bias=True,
    ),
    **{
        name: jmoe.MoEConfig(
            hidden_size=256,
            intermediate_size=256,
            num_experts=4,
            routing=jmoe.routing.TopK(1, weigh_inputs=True),
            activation=name,
        )
        for name in ("geglu_tanh", "relu2")
    },
}


def compile_layer(devices, shape, num_tokens, *, train=False, dtype=jnp.bfloat16, **keywords):
    """Compiles the forward pass, or a gradient, with backend="auto"."""
    config, mesh = SHAPES[shape], Mesh(np.array(devices), ("expert",))
    parallel = jmoe.parallel.ExpertParallel(mesh) if len(devices) > 1 else None
    layer = nnx.eval_shape(
        lambda: jmoe.MoE(config, param_dtype=dtype, rngs=nnx.Rngs(0), **keywords)
    )
    layer.parallel = parallel

    def place(a, spec):
        return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh, spec))

    layer = jax.tree.map(
        lambda a: place(a, PartitionSpec("expert" if a.ndim == 3 else None)), layer
    )
    x = place(
        jax.ShapeDtypeStruct((num_tokens, config.hidden_size), dtype), PartitionSpec("expert")
    )

    def loss(layer, x):
        return jnp.sum(layer(x)[0].astype(jnp.float32) ** 2)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(jax.grad(loss, (0, 1)) if train else loss).lower(layer, x).compile()


SHAPES["deepseek"] = jmoe.MoEConfig(
    hidden_size=7168, intermediate_size=2048, num_experts=256, routing=jmoe.routing.TopK(8)
)
