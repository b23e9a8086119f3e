"""The sdist, the wheel, and what importing the package does.

Nothing here compiles the C++, which takes too long. `make test-install` does.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from documented import code_blocks
from helpers import ROOT

import jmoe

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
def dist(tmp_path_factory):
    """An sdist, and the wheel that it gives where the compiler fails."""
    source = tmp_path_factory.mktemp("source")
    for folder in (*FOLDERS, "cpu_kernels"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    # The check would refuse any jaxlib but the oldest.
    options = ("--no-isolation", "--skip-dependency-check")
    python("-m", "build", *options, cwd=source, env=os.environ | {"CXX": "false"})
    return source / "dist"


@pytest.fixture(scope="module")
def wheel(dist):
    return zipfile.ZipFile(next(dist.glob("*.whl")))


def test_sdist_holds_the_cpp_and_no_library(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    cpp = [path for path in ROOT.glob("cpu_kernels/**/*") if path.suffix in (".cc", ".h")]
    assert cpp
    assert {"setup.py", *(str(path.relative_to(ROOT)) for path in cpp)} <= names
    assert not [name for name in names if name.endswith(".so")]


def test_wheel_serves_later_pythons(wheel):
    assert f"-cp3{sys.version_info.minor}-abi3-" in wheel.filename


def test_build_takes_the_headers_of_the_oldest_supported_jax():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    oldest, bound = re.search(
        r"\bjax>=([\d.]+),(<[\d.]+)", " ".join(project["project"]["dependencies"])
    ).groups()
    builds_with = {line.partition(";")[0] for line in project["build-system"]["requires"]}
    assert {f"jaxlib=={oldest}", f"jaxlib{bound}"} <= builds_with


def test_wheel_holds_every_python_file_and_nothing_else(wheel):
    expected = {"jmoe/py.typed", "jmoe/pallas_kernels/tuned.json"} | {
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
