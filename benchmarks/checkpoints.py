"""Measures the peak memory of loading a layer, and how quantizing a checkpoint scales.

    python -m benchmarks.checkpoints [SOURCE ...]

Each figure comes from fresh processes, on random bfloat16 checkpoints in a temporary folder. Layer
0 of each SOURCE, a folder or a model id, is measured too. The script runs only on Linux.
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import jmoe

H, WIDTH, E = 2048, 768, 32  # Experts of Qwen3-30B-A3B's size, but a quarter as many.
REPEATS = 3


def write_model(folder: Path, num_layers: int, *, fused: bool = False) -> None:
    """Writes a Qwen3-MoE checkpoint that holds only MoE layers, each in a shard of its own."""
    rng, files = np.random.default_rng(0), {}
    shapes = {"gate.weight": (E, H)}
    if fused:
        shapes |= {"experts.gate_up_proj": (E, 2 * WIDTH, H), "experts.down_proj": (E, H, WIDTH)}
    for e in range(0 if fused else E):
        for name, shape in (("gate", (WIDTH, H)), ("up", (WIDTH, H)), ("down", (H, WIDTH))):
            shapes[f"experts.{e}.{name}_proj.weight"] = shape
    weights = {n: rng.random(s, np.float32).astype(ml_dtypes.bfloat16) for n, s in shapes.items()}
    folder.mkdir()
    for layer in range(num_layers):
        tensors = {f"model.layers.{layer}.mlp.{name}": w for name, w in weights.items()}
        save_file(tensors, folder / f"{layer}.safetensors")
        files |= dict.fromkeys(tensors, f"{layer}.safetensors")
    config = {"model_type": "qwen3_moe", "hidden_size": H, "moe_intermediate_size": WIDTH}
    config |= {"num_experts": E, "num_experts_per_tok": 8, "num_hidden_layers": num_layers}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def memory(field: str) -> int:
    """Returns resident memory, `VmRSS`, or its peak, `VmHWM`, in bytes. Mapped files count."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def run_task(task: str, source: str, out: str) -> None:
    """Runs "load" or "quantize" in this fresh process, and prints the figures for `measure`.

    Starting JAX's backend counts as part of the task.
    """
    imports, start, cpu, size = memory("VmRSS"), time.perf_counter(), time.process_time(), 0
    if task == "load":
        size = sum(w.nbytes for w in jax.tree.leaves(jmoe.interop.load_moe(source, 0)))
    else:
        jmoe.interop.quantize_checkpoint(source, out, format="fp8_block", progress=False)
    seconds = time.perf_counter() - start, time.process_time() - cpu
    print(json.dumps([memory("VmHWM") - imports, *seconds, size]))


def measure(task: str, source: Path | str, out: Path) -> list[float]:
    """Runs a task in fresh processes.

    Returns:
      The medians of the peak bytes beyond the imports, the seconds, the CPU seconds, and the bytes
      of the loaded layer.
    """
    command, runs = [sys.executable, "-m", __spec__.name, task, str(source), str(out)], []
    for _ in range(REPEATS):
        shutil.rmtree(out, ignore_errors=True)
        runs.append(json.loads(subprocess.check_output(command)))
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_model(root / "2", 2)
        write_model(root / "20", 20)
        write_model(root / "fused", 1, fused=True)
        print("| Layers | Source | Seconds | CPU seconds | Peak above the imports |")
        print("|---|---|---|---|---|")
        for layers in ("20", "2"):
            size = sum(path.stat().st_size for path in (root / layers).iterdir())
            peak, seconds, cpu, _ = measure("quantize", root / layers, root / "fp8")
            times = f"{seconds:.1f} | {cpu:.1f}"
            print(f"| {layers} | {size / 1e6:.0f} MB | {times} | {peak / 1e6:.0f} MB |")

        print("\n| Stored as | Layer | Peak above the imports | Ratio |\n|---|---|---|---|")
        sources: dict[str, Path | str] = {
            "A tensor for each expert": root / "2",
            "Fused": root / "fused",
        }
        sources |= {"Block FP8": root / "fp8"} | {source: source for source in sys.argv[1:]}
        for label, source in sources.items():
            peak, *_, size = measure("load", source, root / "unused")
            print(f"| {label} | {size / 1e6:.0f} MB | {peak / 1e6:.0f} MB | {peak / size:.2f} |")


if __name__ == "__main__":
    run_task(*sys.argv[1:]) if sys.argv[1:2] in (["load"], ["quantize"]) else main()
