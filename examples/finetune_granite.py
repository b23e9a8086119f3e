"""Runs IBM's Granite 3.1 1B-A400M in JAX, and teaches it one answer by LoRA on 4-bit experts.

    python examples/finetune_granite.py ADAPTER [--check]

It downloads 2.7 GB, and writes a PEFT adapter to the folder ADAPTER. It needs `optax` and
`tokenizers`. With `--check` it compares its results with those of `transformers` and `peft`.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import trange

import jmoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, ANSWER = "Question: What is jmoe?\nAnswer:", " A layer of experts for JAX."
RANK, ALPHA, STEPS, LEARNING_RATE = 2, 8, 4, 3e-3


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale


def rotate(x: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    """Applies the rotary position embedding to `x [T, heads, size]`."""
    a, b = jnp.split(x, 2, axis=-1)
    angles = positions[:, None, None] * theta ** (-jnp.arange(a.shape[-1]) / a.shape[-1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def read(tensors: Mapping[str, np.ndarray], module: str) -> nnx.Param:
    return nnx.Param(jnp.asarray(tensors[f"model.{module}.weight"].astype(np.float32)))


class Block(nnx.Module):
    """One decoder layer: attention with a cache of keys and values, and then the experts."""

    def __init__(self, source: Path, config: dict, tensors: Mapping, index: int) -> None:
        self.attention_norm = read(tensors, f"layers.{index}.input_layernorm")
        self.q, self.k, self.v, self.o = (
            read(tensors, f"layers.{index}.self_attn.{name}_proj") for name in "qkvo"
        )
        self.moe_norm = read(tensors, f"layers.{index}.post_attention_layernorm")
        self.moe = jmoe.interop.load_moe(source, index)  # The experts stay in bfloat16.
        self.epsilon, self.theta = config["rms_norm_eps"], config["rope_theta"]
        self.attention_scale = config["attention_multiplier"]
        self.residual_scale = config["residual_multiplier"]

    @jax.jit  # All blocks have the same shapes, so they share one compiled program.
    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: jax.Array
    ) -> tuple[jax.Array, jax.Array, jmoe.MoEStats]:
        h = rms_norm(x, self.attention_norm[...], self.epsilon)
        heads = (len(x), -1, cache.shape[-1])
        q, k, v = (jnp.inner(h, w[...]).reshape(heads) for w in (self.q, self.k, self.v))
        q, k = rotate(q, positions, self.theta), rotate(k, positions, self.theta)
        cache = cache.at[:, positions].set(jnp.stack([k, v]))
        is_past = jnp.arange(cache.shape[1]) <= positions[:, None]
        h = jax.nn.dot_product_attention(q, *cache, mask=is_past, scale=self.attention_scale)
        x += self.residual_scale * jnp.inner(h.reshape(x.shape), self.o[...])
        y, stats = self.moe(rms_norm(x, self.moe_norm[...], self.epsilon))
        return x + self.residual_scale * y, cache, stats


class Granite(nnx.Module):
    """The decoder, for one sequence. It computes in float32."""

    def __init__(self, source: Path) -> None:
        config = json.loads((source / "config.json").read_text())
        tensors = jmoe.interop.load_tensors(source, skip_moe=True)
        self.embedding, self.norm = read(tensors, "embed_tokens"), read(tensors, "norm")
        layers = jmoe.interop.moe_layers(source)
        self.blocks = nnx.List([Block(source, config, tensors, index) for index in layers])
        self.input_scale, self.output_scale = (
            config["embedding_multiplier"],
            config["logits_scaling"],
        )
        size = config["hidden_size"] // config["num_attention_heads"]
        self.epsilon, self.heads = config["rms_norm_eps"], (config["num_key_value_heads"], size)

    def empty_caches(self, length: int) -> list[jax.Array]:
        return [jnp.zeros((2, length, *self.heads))] * len(self.blocks)

    def __call__(
        self, tokens: list[int], start: int = 0, caches: list[jax.Array] | None = None
    ) -> tuple[jax.Array, list[jax.Array], list[jmoe.MoEStats]]:
        """Returns the logits of the tokens from `start` on, the new caches, and the statistics."""
        x = self.input_scale * self.embedding[...][np.array(tokens[start:])]
        caches, stats = list(caches or self.empty_caches(len(tokens))), []
        for index, block in enumerate(self.blocks):
            x, caches[index], own = block(x, np.arange(start, len(tokens)), caches[index])
            stats.append(own)
        x = rms_norm(x, self.norm[...], self.epsilon)
        return jnp.inner(x, self.embedding[...]) / self.output_scale, caches, stats

    def moe_layers(self) -> dict[int, jmoe.MoE]:
        return {index: block.moe for index, block in enumerate(self.blocks)}


def download() -> tuple[Path, Tokenizer]:
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    return source, Tokenizer.from_file(str(source / "tokenizer.json"))


def generate(model: Granite, prompt: list[int], count: int) -> list[int]:
    """Returns the `count` tokens that greedy decoding adds to the prompt."""
    tokens, start, caches = list(prompt), 0, model.empty_caches(len(prompt) + count)
    for _ in range(count):
        logits, caches, _ = model(tokens, start, caches)
        start = len(tokens)
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :]


def fine_tune(model: Granite, prompt: list[int], answer: list[int], steps: int) -> list[float]:
    """Trains the model's adapters to answer the prompt, and returns each step's loss."""

    def answer_loss(model: Granite) -> jax.Array:
        logits = model(prompt + answer)[0][len(prompt) - 1 : -1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.array(answer)).mean()

    adam = optax.adam(LEARNING_RATE)

    @jax.jit
    def update(adapters: nnx.State, moments: optax.OptState, gradients: nnx.State) -> tuple:
        changes, moments = adam.update(gradients, moments)
        return optax.apply_updates(adapters, changes), moments

    gradient = nnx.value_and_grad(answer_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
    adapters = nnx.state(model, nnx.LoRAParam)
    moments, losses = adam.init(adapters), []
    for _ in (progress := trange(steps, desc="fine-tuning", unit="step")):
        loss, gradients = gradient(model)
        adapters, moments = update(adapters, moments, gradients)
        nnx.update(model, adapters)
        losses.append(float(loss))
        progress.set_postfix(loss=f"{loss:.3f}")
    return losses


def run_in_pytorch(
    source: Path, adapter: Path, frozen: Granite, prompt: list[int], answer: list[int]
) -> tuple[list[int], np.ndarray]:
    """Returns the tokens that transformers generates, and PEFT's logits for prompt and answer.

    The adapter has learned on rounded experts, so PEFT gets those of `frozen` too.
    """
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    options = {"max_new_tokens": len(answer), "do_sample": False, "eos_token_id": None}
    tokens = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    for index, layer in frozen.moe_layers().items():
        (floats := nnx.clone(layer)).dequantize()
        experts = model.model.layers[index].block_sparse_moe.experts
        theirs = *experts.gate_up_proj.data.chunk(2, dim=1), experts.down_proj.data
        for name, tensor in zip(("gate", "up", "down"), theirs, strict=True):
            tensor.copy_(torch.from_dlpack(getattr(floats.experts, name).get_value()))
    with torch.no_grad():
        logits = peft.PeftModel.from_pretrained(model, adapter)(torch.tensor([prompt + answer]))
    return tokens, logits.logits[0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adapter", type=Path, help="the new folder to write the adapter to")
    parser.add_argument("--check", action="store_true", help="compare with transformers and PEFT")
    options = parser.parse_args()
    if options.adapter.is_file() or any(options.adapter.glob("*")):
        parser.error(f"{options.adapter} is not empty; choose a new folder")

    source, tokenizer = download()
    prompt, answer = tokenizer.encode(PROMPT).ids, tokenizer.encode(ANSWER).ids
    model = Granite(source)
    before = generate(model, prompt, len(answer))
    print(f"{PROMPT!r}\nbefore: {tokenizer.decode(before)!r}", flush=True)

    jmoe.apply_recipe(model, "mxfp4", quantize=True)
    frozen = nnx.clone(model)  # It shares the model's arrays.
    jmoe.apply_lora(model, RANK, ALPHA, rngs=nnx.Rngs(0))
    fine_tune(model, prompt, answer, STEPS)
    print(f"after: {tokenizer.decode(generate(model, prompt, len(answer)))!r}", flush=True)
    jmoe.interop.save_adapter(MODEL, options.adapter, model.moe_layers())

    if options.check:
        tokens, logits = run_in_pytorch(source, options.adapter, frozen, prompt, answer)
        error = np.linalg.norm(model(prompt + answer)[0] - logits) / np.linalg.norm(logits)
        print(f"the same tokens as transformers: {tokens == before}")
        print(f"relative error of the logits against PEFT: {error:.1e}")


if __name__ == "__main__":
    main()
