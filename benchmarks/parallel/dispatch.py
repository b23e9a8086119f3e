"""Measures each dispatcher's time, bytes sent and memory, over all devices of this host.

Without accelerators, it simulates eight CPU devices, whose times say nothing about a network.
With `--ranks`, it compiles a DeepSeek-V3 layer for that many simulated devices and runs nothing.
"""

import argparse
import dataclasses
import math
import re
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

import jmoe
from benchmarks.common.aot import abstract_layer
from benchmarks.common.shapes import SHAPES
from jmoe.parallel import ExpertParallel

DISPATCHES = ("all_gather", "low_latency", "all_to_all", "ragged")
Case = tuple[str, int]  # A dispatch, and the index of a load.
_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) ((?:ragged-)?all-to-all|all-gather|reduce-scatter)(?:-start)?\((.*)"
)


class Collective(NamedTuple):
    """A collective in a compiled program.

    Attributes:
      kind: Its HLO operation, such as `"all-to-all"`.
      dtype: The HLO type of its result, such as `"u8"`.
      size: The bytes of its result on one device.
      scope: The names of the profiler scopes around it.
    """

    kind: str
    dtype: str
    size: int
    scope: str


def collectives(compiled: Compiled) -> list[Collective]:
    """Returns the collectives that can carry tokens, read from the program's HLO text."""
    found = []
    for types, kind, rest in _COLLECTIVE.findall(compiled.as_text()):
        parts = re.findall(r"([a-z]+)(\d*)\w*\[([\d,]*)\]", types)
        size = sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            for _, bits, shape in parts
        )
        scope = re.search(r'op_name="(.*?)"', rest)
        found.append(Collective(kind, "".join(parts[0][:2]), size, scope[1] if scope else ""))
    return found


def lowered_forward(
    config: jmoe.MoEConfig, parallel: ExpertParallel, tokens_per_rank: int, recipe: str | None
) -> Lowered:
    """Lowers the forward pass of a bfloat16 layer, without allocating its weights."""
    by_token = NamedSharding(parallel.mesh, PartitionSpec("expert"))
    shape = (tokens_per_rank * parallel.mesh.size, config.hidden_size)
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=by_token)
    return jax.jit(lambda layer, x: layer(x)[0]).lower(
        abstract_layer(config, parallel, recipe=recipe, param_dtype=jnp.bfloat16), x
    )


def footprint(compiled: Compiled) -> tuple[int, int]:
    """Returns the bytes of one device's receive buffers in the first round, and of temporaries."""
    first = [c for c in collectives(compiled) if "experts" in c.scope and "overflow" not in c.scope]
    return sum(c.size for c in first), compiled.memory_analysis().temp_size_in_bytes


def _parallel(dispatch: str) -> ExpertParallel:
    return ExpertParallel(jax.sharding.Mesh(jax.devices(), ("expert",)), dispatch=dispatch)


def _report_sizes(dispatches: list[str]) -> None:
    print("| Dispatch | Buffers, MiB | Temporaries, MiB |\n|---|---|---|")
    for name in dispatches:
        lowered = lowered_forward(SHAPES["deepseek"], _parallel(name), 4096, "fp8_block")
        sizes = footprint(lowered.compile())
        print(f"| `{name}` | {' | '.join(f'{size / 2**20:.0f}' for size in sizes)} |")


def _zipf_ids(config: jmoe.MoEConfig, num_tokens: int, exponent: float) -> np.ndarray:
    """Draws expert ids `[num_tokens, k]` from a Zipf distribution. An `exponent` of 0 is even."""
    rng = np.random.default_rng(0)
    costs = exponent * np.log(1 + rng.permutation(config.num_experts))
    noise = rng.gumbel(size=(num_tokens, config.num_experts))
    return np.argsort(costs - noise, axis=1)[:, : config.routing.k].astype(np.int32)


def _median_times(calls: dict[Case, Callable[[], jax.Array]], repeats: int) -> dict[Case, float]:
    """Returns the median seconds of each call, after one run to warm it up."""
    times: dict[Case, list[float]] = {key: [] for key in calls}
    for _ in range(repeats + 1):  # The calls take turns, so that noise affects all alike.
        for key, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[key].append(time.perf_counter() - start)
    return {key: statistics.median(each[1:]) for key, each in times.items()}


def _report_runs(config: jmoe.MoEConfig, tokens_per_rank: int, repeats: int) -> None:
    num_tokens, calls, notes = tokens_per_rank * jax.device_count(), {}, {}
    by_token = NamedSharding(_parallel("auto").mesh, PartitionSpec("expert"))
    x = np.random.default_rng(0).standard_normal((num_tokens, config.hidden_size))
    x = jax.device_put(x.astype(jnp.bfloat16), by_token)
    loads = [jax.device_put(_zipf_ids(config, num_tokens, s), by_token) for s in (0, 1)]
    for name in DISPATCHES:
        layer = jmoe.MoE(
            config, parallel=_parallel(name), param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
        )
        forward = jax.jit(lambda layer, x, ids: layer(x, expert_ids=ids)[0])
        compiled = forward.lower(layer, x, loads[0]).compile()
        sent = re.search(r"([\d,]+) to dispatch and ([\d,]+)", layer.explain(num_tokens))
        sizes = sum(int(n.replace(",", "")) for n in sent.groups()), footprint(compiled)[1]
        notes[name] = " | ".join(f"{size / 2**20:.2f}" for size in sizes)
        for index, ids in enumerate(loads):
            calls[name, index] = lambda f=compiled, m=layer, ids=ids: f(m, x, ids)
    times = _median_times(calls, repeats)
    for name in DISPATCHES:
        cells = (
            f"{1e3 * times[name, i]:.1f} ({times[name, i] / times['all_gather', i]:.2f})"
            for i in (0, 1)
        )
        print(f"| {tokens_per_rank} | `{name}` | {' | '.join(cells)} | {notes[name]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int)
    # A CPU has no ragged collective to measure.
    parser.add_argument("--dispatch", default=",".join(DISPATCHES[:3]), help="for --ranks")
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 1024], help="on each rank")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.ranks or 8)
    print(f"jax {jax.__version__}, {jax.device_count()} x {jax.devices()[0].device_kind}")
    if options.ranks:
        return _report_sizes(options.dispatch.split(","))
    config = dataclasses.replace(SHAPES["granite"], routing=jmoe.routing.TopK(2))
    print("| Tokens per rank | Dispatch | Even, ms | Zipf, ms | Sent, MiB | Temporaries, MiB |")
    print("|---|---|---|---|---|---|")
    for tokens in options.tokens:
        _report_runs(config, tokens, options.repeats)
    return None


if __name__ == "__main__":
    main()
