"""Prints the temporary memory of a training step on an H100, for jmoe and for `lax.ragged_dot`.

The figures come from the compiler, so no GPU is needed. Run it with `make benchmark-hopper`.
"""

import jax

from benchmarks.common.absent_gpus import gpus
from benchmarks.common.aot import compile_layer, compile_peer, temporary_mib
from benchmarks.common.shapes import SHAPES

CONFIG, TOKENS = SHAPES["qwen3"], 8192


def main() -> None:
    peer = temporary_mib(compile_peer(gpus()[0], CONFIG, TOKENS, jax.lax.ragged_dot))
    print(f"jax {jax.__version__}, Qwen3-30B-A3B, {TOKENS} tokens\n")
    print("| Layer | Temporaries, MiB | Of `lax.ragged_dot` |\n|---|---|---|")
    print(f"| `lax.ragged_dot`, bfloat16 | {peer:.0f} | |")
    for recipe in (None, "fp8_block"):
        ours = temporary_mib(compile_layer(gpus()[:1], CONFIG, TOKENS, train=True, recipe=recipe))
        print(f"| jmoe, {recipe or 'bfloat16'} | {ours:.0f} | {ours / peer:.1%} |", flush=True)


if __name__ == "__main__":
    main()
