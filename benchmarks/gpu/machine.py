"""The environment in which jobs run, and the description of the machine for the record."""

import datetime
import hashlib
import importlib.metadata
import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractDevice

from jmoe.backends import registry

ROOT = Path(__file__).parents[2]
_WHEELS = ROOT / "build/wheels"  # Where `make benchmark-wheels` puts them.
_PACKAGES = "jax", "flax", "torch", "triton", "transformers", "liger-kernel", "sgl-deep-gemm"


def set_up(scratch: Path, dry_run: bool) -> None:
    """Sets the environment that the jobs' processes inherit. It uses the folder `scratch`."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    for threads in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(threads, "1")  # They share the cores too.
    if dry_run:
        os.environ["JAX_PLATFORMS"] = "cpu"
        return
    # Many jobs compile the same oracle, and the same small functions while they have the GPU.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / "build/gpu/cache"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    unpack_wheels(_WHEELS, scratch)


def unpack_wheels(folder: Path, target: Path) -> None:
    """Makes the wheels in `folder` importable, unless their packages are installed."""
    for wheel in sorted(folder.glob("*.whl")):
        if _version(wheel.name.split("-")[0]) is None:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
    sys.path.append(str(target))


def describe(dry_run: bool) -> dict[str, Any]:
    """Describes the device and the software. It starts jax, so call it in a process of its own."""
    device = jax.devices()[0]
    if device.platform != "gpu" and not dry_run:
        raise RuntimeError("jax finds no GPU; pass --dry-run to try the command on a CPU")
    return {
        "dry_run": dry_run,
        "date": datetime.date.today().isoformat(),
        "commit": _output_of("git", "describe", "--always", "--dirty"),
        "source": source_digest(),
        "device": device.device_kind,
        "backend": backend(),
        "driver": _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
    }


def backend() -> str:
    """Returns the backend that is made for the device. A dry run on a CPU takes `hopper`."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        return "hopper"
    described = AbstractDevice(device.device_kind, None, device.platform)
    name = registry.made_for(registry.create_candidates("auto", described), device.device_kind)
    if name is None:
        raise RuntimeError(f"jmoe has no kernels for the {device.device_kind}")
    return name


def source_digest() -> str:
    """Returns a digest of the layer's Python code, which identifies it in a copy without git."""
    digest = hashlib.sha256()
    for path in sorted(p for name in ("jmoe", "pallas_kernels") for p in _sources(ROOT / name)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _sources(folder: Path) -> list[Path]:
    # Unlike `rglob`, `os.walk` leaves out linked folders in every version of Python.
    return [
        Path(at, name) for at, _, names in os.walk(folder) for name in names if name.endswith(".py")
    ]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _output_of(*command: str) -> str | None:
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
