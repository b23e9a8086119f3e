"""Unpacks the Python files of vLLM and SGLang into a folder, for `make test-engines`.

Installing either engine would bring gigabytes of CUDA libraries, which their weight loaders do not
need. The packages that those do import are listed in engines.txt, and are installed beside them.
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ENGINES = ["vllm==0.35.0", "sglang==1.0.1"]


def pip(*arguments: str | Path) -> None:
    options = ["--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True, timeout=1800)


def main(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    pip("install", "--no-compile", "--target", folder, "-r", Path(__file__).with_suffix(".txt"))
    with tempfile.TemporaryDirectory() as downloads:
        pip("download", "--dest", downloads, *ENGINES)
        for path in Path(downloads).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wanted = [name for name in wheel.namelist() if name.endswith((".py", "METADATA"))]
                wheel.extractall(folder, wanted)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
