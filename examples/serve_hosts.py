"""Serves a stream of batches on several hosts, and carries on when one of them dies.

    python examples/launch.py --processes 4 --keep-going examples/serve_hosts.py --kill 2

Each host has requests of its own, and a copy of the weights in its memory. After a death, the
survivors build the layer again over their own devices and repeat the step.
"""

import argparse
import functools
import math
import os
import signal
import threading
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from launch import add_host_options, join

import jmoe

CONFIG = jmoe.MoEConfig(
    hidden_size=64, intermediate_size=64, num_experts=16, routing=jmoe.routing.TopK(k=2)
)
TOKENS = 256  # In each host's batch.
Devices = tuple[jax.Device, ...]


def request(process: int, index: int) -> np.ndarray:
    """Returns the tokens `[TOKENS, H]` of the batch number `index` that arrives at a process."""
    rng = np.random.default_rng([process, index])
    return rng.standard_normal((TOKENS, CONFIG.hidden_size), np.float32)


@functools.cache
def host_weights() -> nnx.State:
    """Returns random weights in NumPy, in place of a checkpoint or a `jmoe.by_expert` copy."""
    rng = np.random.default_rng(0)
    shapes = nnx.state(nnx.eval_shape(lambda: jmoe.MoE(CONFIG, rngs=nnx.Rngs(0))))
    return jax.tree.map(
        lambda w: rng.normal(0, w.shape[-1] ** -0.5, w.shape).astype(w.dtype), shapes
    )


@functools.lru_cache(maxsize=1)
def build(devices: Devices) -> jmoe.MoE:
    """Builds the layer on `devices`. If the experts do not divide, replicas fill the slots."""
    num_slots = math.ceil(CONFIG.num_experts / len(devices)) * len(devices)
    parallel = jmoe.parallel.ExpertParallel(
        Mesh(devices, ("expert",)), num_slots=num_slots, dispatch="low_latency"
    )
    layer = jmoe.MoE(
        CONFIG, parallel=parallel, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)
    )
    nnx.update(layer, jmoe.by_slot(layer, host_weights()))
    return layer


@nnx.jit
def forward(layer: jmoe.MoE, x: jax.Array) -> jax.Array:
    return layer(x)[0]


def step(devices: Devices, tokens: np.ndarray) -> np.ndarray:
    """Runs this host's `tokens` through the layer on the live `devices`, and returns the output."""
    layer = build(devices)
    mesh, by_token = layer.parallel.mesh, jax.P("expert")
    x = jax.make_array_from_process_local_data(NamedSharding(mesh, by_token), tokens)
    y = multihost_utils.global_array_to_host_local_array(forward(layer, x), mesh, by_token)
    return np.asarray(y)


def fatal_step(devices: Devices, tokens: np.ndarray, delay: float) -> None:
    """Starts a step, and is killed `delay` seconds into it, or at the latest before it returns."""
    die = functools.partial(os.kill, os.getpid(), signal.SIGKILL)
    threading.Timer(delay, die).start()
    step(devices, tokens)
    die()


def serve(survivors: jmoe.parallel.Survivors, options: argparse.Namespace) -> None:
    """Serves every batch. The process that `--kill` names dies during the middle one."""
    me, outputs, seconds = jax.process_index(), [], []
    for index in range(options.batches):
        tokens, start = request(me, index), time.monotonic()
        if me == options.kill and index == options.batches // 2:
            survivors.run(fatal_step, tokens, options.kill_at * min(seconds, default=1))
        outputs.append(survivors.run(step, tokens))
        seconds.append(time.monotonic() - start)
        if me == 0:
            print(
                f"batch {index}: {len(survivors.devices)} devices, {seconds[-1]:.3f} s", flush=True
            )
    if options.out:
        np.savez(options.out / f"{me}.npz", outputs=outputs, seconds=seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_host_options(parser)
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--heartbeat", type=int, default=5, help="seconds of silence until dead")
    parser.add_argument("--kill", type=int, help="a process to kill during the middle batch")
    parser.add_argument("--kill-at", type=float, default=0.5, help="how far into it, from 0 to 1")
    parser.add_argument("--out", type=Path, help="a folder for each host's outputs and times")
    options = parser.parse_args()
    if options.kill is not None and not 0 < options.kill < options.processes:
        parser.error("--kill must name a process other than 0, the coordinator")

    jax.config.update("jax_enable_recoverability", True)
    join(options, heartbeat_timeout_seconds=options.heartbeat)
    survivors = jmoe.parallel.Survivors()
    serve(survivors, options)
    survivors.exit()


if __name__ == "__main__":
    main()
