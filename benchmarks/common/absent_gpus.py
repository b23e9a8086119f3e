"""GPUs that are not there, and that programs can be compiled for with jax's CUDA plugin."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import jax
from jax.experimental import topologies

from jmoe.pallas_kernels.gpu.chips import chip_of

# Each model's `device_kind`, its SMs, and the most threads in one of them.
MODELS = {
    "a100": ("NVIDIA A100-SXM4-80GB", 108, 2048),
    "rtx3090": ("NVIDIA GeForce RTX 3090", 82, 1536),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 128, 1536),
    "h100": ("NVIDIA H100 80GB HBM3", 132, 2048),
    "b200": ("NVIDIA B200", 148, 2048),
    "rtx5090": ("NVIDIA GeForce RTX 5090", 170, 1536),
}
# XLA's GpuTargetConfigProto in text form. The clock, the memory and the cache are an H100's for
# every model, since they only feed XLA's cost model.
_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "{kind}"
dnn_version_info {{ major: 9 minor: 29 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  dnn_version: "9.29.0"
  core_count: {num_sms}
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: {threads}
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {block_memory}
  shared_memory_per_core: {sm_memory}
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""

_assembled_for: list[str] = []  # The first GPU that this process compiled for.


@functools.cache
def gpus(model: str = "h100") -> list[jax.Device]:
    """Returns eight GPUs of one of `MODELS`."""
    kind, num_sms, threads = MODELS[model]
    chip = chip_of(kind)
    major, minor = divmod(chip.capability, 10)
    description = _DESCRIPTION.format(
        kind=kind,
        major=major,
        minor=minor,
        extension="ACCELERATED_FEATURES" if major >= 9 else "NONE",
        num_sms=num_sms,
        threads=threads,
        block_memory=chip.shared_memory,
        sm_memory=chip.shared_memory + 2**10,
    )
    found = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x8"
    )
    return found.devices


@contextlib.contextmanager
def targeting(device: jax.Device) -> Iterator[None]:
    """Makes Mosaic GPU lower for one of `gpus`, and check kernels against its shared memory.

    Left alone, it takes a machine with no GPU for an H100. It also assembles every kernel for the
    first GPU that it saw, so each model needs a process of its own.
    """
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    _assembled_for.append(device.device_kind)
    if len(set(_assembled_for)) > 1:
        raise RuntimeError(f"compile for the {_assembled_for.pop()} in a process of its own")
    with (
        mock.patch("jax.extend.backend.get_default_device", return_value=device),
        artificial_shared_memory_limit(chip_of(device.device_kind).shared_memory),
    ):
        yield
