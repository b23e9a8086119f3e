"""Runs notebooks and stores their outputs, which the documentation site shows as they are.

Usage: python notebooks/refresh.py [NOTEBOOK ...]. With no argument it runs them all.
"""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(notebook: nbformat.NotebookNode) -> None:
    """Runs `notebook` in a new kernel and an empty folder, and raises if a cell does."""
    with tempfile.TemporaryDirectory() as folder:
        # A notebook may import from "../examples", as it can in the repository.
        Path(folder, "examples").symlink_to(Path(__file__).resolve().parents[1] / "examples")
        (empty := Path(folder, "notebooks")).mkdir()
        nbclient.execute(notebook, cwd=empty, record_timing=False, coalesce_streams=True)
    # Warnings and progress bars depend on the machine and its packages, so they are not stored.
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_noise(output)]


def _is_noise(output: nbformat.NotebookNode) -> bool:
    is_widget = any("jupyter.widget" in kind for kind in output.get("data", ()))
    return is_widget or output.get("name") == "stderr"


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        execute(notebook)
        nbformat.write(notebook, path)
