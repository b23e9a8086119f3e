"""Kills one of four serving processes during a step, many times, and checks every output.

Each run kills a worker at a random point of the step. The time to recover is that of the
interrupted batch. It includes noticing the death, building and compiling again, and the step.
"""

import argparse
import importlib
import signal
import sys
import tempfile

import numpy as np
from flax import nnx

import jmoe
from examples import launch

# The example is a script, and imports the launcher beside it under this name.
sys.modules.setdefault("launch", launch)
serve_hosts = importlib.import_module("examples.serve_hosts")

PROCESSES, BATCHES, TOLERANCE = 4, 10, 1e-5


def serve_through_a_death(victim: int, kill_at: float, heartbeat: int) -> dict[int, dict]:
    """Runs the serving example, in which one process is killed during the middle batch.

    Args:
      victim: The index of the process to kill, which must not be 0.
      kill_at: When to kill it, as a fraction of a step's time.
      heartbeat: The seconds for which a death goes unnoticed.

    Returns:
      For each surviving process, the `outputs` and the `seconds` of every batch.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = {"batches": BATCHES, "kill": victim, "kill-at": kill_at, "heartbeat": heartbeat}
        command = [serve_hosts.__file__, *(f"--{k}={v}" for k, v in options.items())]
        statuses = launch.launch(
            [*command, f"--out={folder}"], processes=PROCESSES, keep_going=True, timeout=300
        )
        if statuses != [-signal.SIGKILL if p == victim else 0 for p in range(PROCESSES)]:
            raise RuntimeError(f"process {victim} was to be killed; the statuses are {statuses}")
        return {p: dict(np.load(f"{folder}/{p}.npz")) for p in range(PROCESSES) if p != victim}


def worst_error(results: dict[int, dict]) -> float:
    """Returns the largest relative error of any batch, against the reference on one device."""
    layer = nnx.eval_shape(lambda: jmoe.MoE(serve_hosts.CONFIG, rngs=nnx.Rngs(0)))
    nnx.update(layer, serve_hosts.host_weights())
    tokens = np.array([[serve_hosts.request(p, i) for i in range(BATCHES)] for p in results])
    expected = np.asarray(nnx.jit(jmoe.reference.moe)(layer, tokens))
    errors = np.array([result["outputs"] for result in results.values()]) - expected
    return np.max(np.linalg.norm(errors, axis=(2, 3)) / np.linalg.norm(expected, axis=(2, 3)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--heartbeat", type=int, default=5)
    options = parser.parse_args()
    rng, recoveries, steps = np.random.default_rng(0), [], []
    for run in range(options.runs):
        victim, kill_at = 1 + run % (PROCESSES - 1), rng.random()
        try:
            results = serve_through_a_death(victim, kill_at, options.heartbeat)
        except (RuntimeError, TimeoutError) as error:
            print(f"run {run}: FAILED: {error}", flush=True)
            continue
        error, seconds = worst_error(results), np.max([r["seconds"] for r in results.values()], 0)
        print(f"run {run}: error {error:.1e}, recovery {seconds[BATCHES // 2]:.1f} s", flush=True)
        if error <= TOLERANCE:
            recoveries.append(seconds[BATCHES // 2])
            steps.extend(seconds[1 : BATCHES // 2])
    print(f"{len(recoveries)} of {options.runs} runs gave every survivor's every output")
    if recoveries:
        least, median, most = np.percentile(recoveries, [0, 50, 100])
        print(f"recovery: median {median:.1f} s, from {least:.1f} to {most:.1f} s")
        print(f"an ordinary batch: median {np.median(steps):.3f} s")
    sys.exit(len(recoveries) < options.runs)


if __name__ == "__main__":
    main()
