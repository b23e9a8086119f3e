"""Builds the library of the `cpu` backend. The rest of the package is in pyproject.toml."""

import importlib.util
import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = [
    *("-std=c++20", "-O2", "-g0", "-pthread", "-fvisibility=hidden"),
    # Only the source fuses a product into a sum, so that no compiler changes the result's bits.
    "-ffp-contract=off",
    # Python's own flags come first, and make signed overflow wrap, which hinders loop optimization.
    *("-fno-wrapv", "-fstrict-overflow"),
]
# Free-threaded Python has no stable ABI, and setuptools raises if it is asked for one.
IS_ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED")
# The wheel claims no Python older than its builder, whose jaxlibs might refuse these FFI headers.
PYTHON_TAG = f"cp{sys.version_info.major}{sys.version_info.minor}"


def xla_headers() -> list[str]:
    """The flags that find jaxlib's headers. They are system headers, so raise no warnings."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        return []  # An sdist needs none, and a wheel is built without the library.
    return ["-isystem", str(Path(jaxlib.origin).parent / "include")]


class BuildLibrary(build_ext):
    """Compiles the sources afresh, and at the same time: setuptools takes them one by one."""

    def build_extension(self, extension: Extension) -> None:
        # If the compiler failed, the wheel would otherwise get the library of an earlier build.
        Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "jmoe.backends.cpu._kernels",
            sources=sorted(glob("cpu_kernels/*.cc")),
            # This also puts the headers into the sdist.
            depends=sorted(glob("cpu_kernels/**/*.h", recursive=True)),
            include_dirs=["cpu_kernels"],
            extra_compile_args=[*FLAGS, *xla_headers()],
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,  # Without a compiler, jmoe installs and runs on `xla`.
            py_limited_api=IS_ABI3,  # It is opened with ctypes, and uses no Python API.
        )
    ],
    cmdclass={"build_ext": BuildLibrary},
    options={"bdist_wheel": {"py_limited_api": PYTHON_TAG}} if IS_ABI3 else {},
)
