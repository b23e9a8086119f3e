"""Installs jmoe as its users do, with no constraints, and runs it outside the checkout.

Usage: python check_install.py OLDEST_PYTHON NEWER_PYTHON, where `python` has setuptools.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text()
README_EXAMPLE = re.findall(r"^```python\n(.*?)^```", README, re.M | re.S)[0]
# This program compiles in a fraction of the time that the README's example takes.
FORWARD_PASS = """
import jax, jmoe
from flax import nnx
routing = jmoe.routing.TopK(k=2)
config = jmoe.MoEConfig(hidden_size=256, intermediate_size=128, num_experts=8, routing=routing)
layer = jmoe.MoE(config, rngs=nnx.Rngs(0))
assert jax.numpy.isfinite(layer(jax.numpy.ones((8, 256)))[0]).all()
"""


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    """Returns the output of `command`, run with more environment `variables`. A failure exits."""
    env = os.environ | variables
    result = subprocess.run(
        command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    require(result.returncode == 0, f"{' '.join(map(str, command))} failed", result.stdout)
    return result.stdout


def require(condition: object, complaint: str, output: str) -> None:
    """Exits with a command's `output` and the `complaint`, unless `condition` holds."""
    if not condition:
        sys.exit(f"{output}\nFAILED: {complaint}")


class Environment:
    """A new virtual environment, whose commands run in its own folder."""

    def __init__(self, python: str, folder: Path) -> None:
        run(python, "-m", "venv", folder, cwd=ROOT)
        self.folder = folder

    def run(self, program: str, *arguments: str | Path, **variables: str) -> str:
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, **variables)

    def build(self, *arguments: str | Path, **variables: str) -> None:
        """Runs pip on jmoe without its dependencies, and without a cache of earlier wheels."""
        # Unlike --no-deps, PIP_NO_DEPS also keeps scipy out of the build, which needs only headers.
        self.run("pip", *arguments, "--no-cache-dir", PIP_NO_DEPS="1", **variables)

    def require_backend(self, backend: str, program: str) -> str:
        """Checks that the `layer` that `program` makes uses `backend`. Returns its explanation."""
        output = self.run("python", "-c", f"{program}\nprint(layer.explain(8))")
        require(f"backend     {backend}" in output, f"the backend is not {backend}", output)
        return output


def commit_working_tree(folder: Path) -> None:
    """Makes a repository of the files that git does not ignore, so that edits are checked too."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, names.split("\0")):
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    settings = ("-c", "user.name=jmoe", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), ("commit", "-m", "The working tree")):
        run("git", *settings, *command, cwd=folder)


def check_without_compiler(environment: Environment, sdist: Path) -> None:
    """Checks that jmoe installs with no compiler, runs on `xla`, and says what is missing."""
    nothing_on_path = {"PATH": str(environment.folder / "bin"), "CC": "cc", "CXX": "c++"}
    environment.build("install", "--force-reinstall", sdist, **nothing_on_path)
    explanation = environment.require_backend("xla", FORWARD_PASS)
    for name, output in (("explain", explanation), ("doctor", environment.run("jmoe", "doctor"))):
        advice = re.search(r"\bcpu\b.*C\+\+ compiler", output)
        require(advice, f"{name} does not say that cpu needs a C++ compiler", output)


def main(oldest_python: str, newer_python: str, work: Path) -> None:
    start = time.monotonic()

    def passed(what: str) -> None:
        print(f"ok after {time.monotonic() - start:3.0f} s: {what}", flush=True)

    source = work / "source"
    commit_working_tree(source)
    oldest = Environment(oldest_python, work / "oldest")
    newer = Environment(newer_python, work / "newer")

    build_sdist = "from setuptools import build_meta; build_meta.build_sdist('..')"
    run(sys.executable, "-c", build_sdist, cwd=source)
    (sdist,) = work.glob("*.tar.gz")
    oldest.build("wheel", "--wheel-dir", work, sdist)
    (wheel,) = work.glob("*.whl")
    passed(f"the sdist builds {wheel.name}")

    for environment in (oldest, newer):
        environment.run("pip", "install", wheel)
        environment.require_backend("cpu", README_EXAMPLE)
        versions = environment.run("python", "--version") + environment.run("pip", "freeze")
        resolved = ", ".join(re.findall(r"^(?:Python |jax==|flax==).*", versions, re.M))
        passed(f"the wheel runs the README's example on cpu, with {resolved}")

    check_without_compiler(oldest, sdist)
    passed("with no compiler, the sdist installs, runs on xla and says why")

    newer.build("install", "--force-reinstall", f"git+{source.as_uri()}")
    newer.require_backend("cpu", README_EXAMPLE)
    passed("a git URL installs, and runs the README's example on cpu")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    for variable in ("PYTHONPATH", "PIP_CONSTRAINT"):
        os.environ.pop(variable, None)
    os.environ["PIP_COMPILE"] = "0"  # Compiling all of scipy to bytecode takes longer than a check.
    with tempfile.TemporaryDirectory(prefix="jmoe-install-") as temporary:
        main(sys.argv[1], sys.argv[2], Path(temporary))
