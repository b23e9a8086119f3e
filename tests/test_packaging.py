"""The wheel, and what importing the package does."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from test_docs import code_blocks

import jmoe

ROOT = Path(__file__).parents[1]
FOLDERS = {"jmoe": "jmoe", "parallel": "jmoe/parallel", "pallas_kernels": "jmoe/pallas_kernels"}
HEAVY = (
    r"(torch|transformers|matplotlib|chex|huggingface_hub|libtpu|nvidia|jax_plugins|jax_cuda\w+"
    r"|jax\.experimental\.(pallas|mosaic))\b"
)


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    python("-m", "build", "--no-isolation", cwd=source)  # Builds the wheel from the sdist.
    return zipfile.ZipFile(next(source.glob("dist/*.whl")))


def test_wheel_holds_every_source_file_and_nothing_else(wheel):
    expected = {"jmoe/py.typed"} | {
        f"{installed}/{(Path(folder) / name).relative_to(ROOT / source)}"
        for source, installed in FOLDERS.items()
        for folder, _, names in os.walk(ROOT / source)
        for name in names
        if name.endswith(".py")
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_wheel_carries_the_licence(wheel):
    info = f"jmoe-{jmoe.__version__}.dist-info"
    assert wheel.read(f"{info}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    assert "License-Expression: Apache-2.0" in wheel.read(f"{info}/METADATA").decode().splitlines()


def test_readme_example_runs_from_the_wheel_beside_a_users_parallel_py(wheel, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    wheel.extractall(site)
    work.mkdir()
    (work / "parallel.py").write_text("raise SystemExit('jmoe imported a file of the user')")
    where = "print(sys.modules['jmoe.parallel'].__file__)"
    (work / "first.py").write_text(f"import sys\n{code_blocks(ROOT / 'README.md')[0]}\n{where}")
    assert str(site) in python("first.py", cwd=work, env=os.environ | {"PYTHONPATH": str(site)})


def test_import_is_light():
    # A finder sees every attempt, so this holds whether or not the packages are installed.
    script = """
import sys, types, jax, flax.nnx, jax._src.xla_bridge as bridge
asked = []
sys.meta_path.insert(0, types.SimpleNamespace(find_spec=lambda name, *_: asked.append(name)))
import jmoe
print(bridge.backends_are_initialized(), *asked, *sys.modules)
"""
    initialized, *modules = python("-c", script).split()
    assert initialized == "False"
    assert "jmoe.nn.layer" in modules
    assert not [name for name in modules if re.match(HEAVY, name)]
