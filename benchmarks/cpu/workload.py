"""The weights and tokens that all contenders of `layer.py` get, and jmoe's layers on them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from benchmarks.cpu.limits import Work
from jmoe import quant
from jmoe.nn.parts import write_weights

FORMATS = {"fp8": quant.FP8_BLOCK, "mxfp4": quant.MXFP4, "nvfp4": quant.NVFP4, "int4": quant.INT4}
# Only so many matrices are drawn and quantized, and they repeat along the stack. The periods have
# no common factor, so no two of 140 experts compute the same, and a wrong choice shows.
PERIODS = {"gate": 4, "up": 5, "down": 7}
LOADS = ("even", "zipf")
SHORT_TOKENS = 32  # Calls with fewer tokens come as several batches, which hold so many in all.
COLD_BYTES = 512 * 2**20


class Workload:
    """One layer's weights, whose values are exact in bfloat16."""

    def __init__(self, config: jmoe.MoEConfig) -> None:
        self.config = config
        random = np.random.default_rng(0)

        def draw(*shape: int) -> np.ndarray:
            return random.standard_normal(shape, np.float32) / math.sqrt(shape[-1])

        hidden, width = config.hidden_size, config.intermediate_size
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        self.matrices = {
            name: jnp.asarray(draw(PERIODS[name], *shape), jnp.bfloat16)
            for name, shape in shapes.items()
        }
        # A token whose first feature is 1 gets -log(rank) added to the logits of the experts.
        router = draw(config.num_experts, hidden)
        router[:, 0] = -np.log(1 + random.permutation(config.num_experts))
        self.router = jnp.asarray(router, jnp.bfloat16)
        self.expert_size = 3 * hidden * width

    def batches(self, num_tokens: int, load: str) -> np.ndarray:
        """`[calls, tokens, H]`. Short calls get fresh tokens, and so other experts, each time."""
        shape = (max(SHORT_TOKENS // num_tokens, 1), num_tokens, self.config.hidden_size)
        tokens = np.random.default_rng(num_tokens).standard_normal(shape, np.float32)
        tokens[..., 0] = load == "zipf"
        return tokens.astype(jnp.bfloat16)

    def num_copies(self, bits: int) -> int:
        """A small layer would stay in the cache, so calls rotate over copies, as over a model."""
        layer_bytes = self.config.num_experts * self.expert_size * bits / 8
        return min(math.ceil(COLD_BYTES / layer_bytes), SHORT_TOKENS)

    def experts(self, storage: str) -> jmoe.ExpertWeights:
        """All experts, each in memory of its own, in a float dtype or in one of `FORMATS`."""
        stacks = {}
        for name, w in self.matrices.items():
            few = quant.quantize(w, FORMATS[storage]) if storage in FORMATS else w.astype(storage)
            order = np.arange(self.config.num_experts) % len(w)
            stacks[name] = jax.tree.map(lambda part, order=order: part[order], few)
        return jmoe.ExpertWeights(**stacks)

    def layer(
        self, experts: jmoe.ExpertWeights, backend: str, recipe: str | None = None
    ) -> jmoe.MoE:
        """A layer that holds these very arrays."""
        layer = nnx.eval_shape(
            lambda: jmoe.MoE(self.config, backend=backend, recipe=recipe, rngs=nnx.Rngs(0))
        )
        write_weights(layer.experts, experts)
        layer.router.weight.set_value(self.router.astype(dtype_of(experts)))
        return layer

    def work(self, batches: np.ndarray, experts: jmoe.ExpertWeights, train: bool) -> Work:
        """That of the average call. Training has three products for each of the forward pass."""
        logits = batches.astype(np.float32) @ np.asarray(self.router, np.float32).T
        chosen = np.argsort(-logits)[..., : self.config.routing.k]
        share_hit = np.mean([len(np.unique(ids)) for ids in chosen]) / self.config.num_experts
        num_bytes = share_hit * sum(part.nbytes for part in jax.tree.leaves(experts))
        passes = 3 if train else 1
        return Work(passes * num_bytes, passes * 2 * chosen[0].size * self.expert_size)


def dtype_of(experts: jmoe.ExpertWeights) -> jnp.dtype:
    """The dtype of the tokens that go with the weights."""
    return jnp.dtype(getattr(experts.up, "dtype", jnp.bfloat16))
