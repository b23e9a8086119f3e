"""The Hopper kernels through NVIDIA's compiler, down to SASS. No GPU is needed."""

import re

import jax.numpy as jnp
import pytest
from aot import compile_layer
from jax.experimental import topologies

pytestmark = pytest.mark.hopper_compiler

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 29 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  dnn_version: "9.29.0"
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


@pytest.fixture(scope="module")
def gpus():
    return topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x8"
    ).devices


@pytest.mark.parametrize(
    ("shape", "num_tokens", "num_gpus", "keywords"),
    [
        ("qwen3", 8192, 1, {}),
        ("qwen3", 1, 1, {"recipe": "fp8_block"}),
        ("qwen3", 8192, 8, {"recipe": "fp8_block", "train": True}),
        ("mixtral", 128, 1, {"train": True}),
        ("gpt_oss", 128, 1, {"recipe": "fp8_block_ue8m0"}),
        ("geglu_tanh", 128, 1, {"recipe": "fp8_block", "dtype": jnp.float32, "train": True}),
        ("relu2", 128, 1, {"recipe": "fp8_block", "dtype": jnp.float16}),
    ],
)
def test_layer_uses_tensor_cores_without_spills(
    gpus, shape, num_tokens, num_gpus, keywords, tmp_path, monkeypatch
):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    compile_layer(gpus[:num_gpus], shape, num_tokens, **keywords)

    reports = [path.read_text() for path in tmp_path.glob("*.ptxas")]
    assert len(reports) == 2, "one kernel for gate and up, and one for down"
    for report in reports:
        assert "sm_90a" in report
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
        assert not re.search("warning|Performance Loss", report)
    sass = "".join(path.read_text() for path in tmp_path.glob("*.sass*"))
    assert set(re.findall(r"\b[HQ]GMMA", sass)) == {"QGMMA" if "recipe" in keywords else "HGMMA"}
