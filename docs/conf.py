"""Sphinx's configuration, for `make docs`.

The source folder is the root of the repository, so that the links between the README, the pages and
the notebooks are the same on the site as on GitHub. Those files hold no Sphinx markup. The hooks at
the end add what only the site needs.
"""

import ast
import functools
import inspect
import re
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

import jax
import numpy.typing
from docutils import nodes
from flax import nnx
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.typing import stringify_annotation

import jmoe

ROOT = Path(__file__).parents[1]
MODULES = re.findall(r"^## `(jmoe[\w.]*)`$", (ROOT / "docs/api.md").read_text(), re.M)
# The sidebar. Sphinx warns of a page that is missing here.
SECTIONS = {
    "Tutorials": [f"notebooks/{path.stem}" for path in sorted(ROOT.glob("notebooks/*.ipynb"))],
    "Guides": [
        "docs/routing",
        "docs/variants",
        "docs/training",
        "docs/quantization",
        "docs/backends",
        "docs/gpu-kernels",
        "docs/parallelism",
        "docs/balancing",
        "docs/hosts",
        "docs/checkpoints",
        "docs/families",
        "docs/formats",
        "docs/exporting",
        "docs/models",
        "docs/lora",
        "docs/ecosystem",
        "docs/performance",
    ],
    "Reference": ["docs/api", *(f"docs/reference/{module}" for module in MODULES)],
    "Contributing": ["docs/architecture", "docs/development"],
}
# Sphinx would spell these out as long unions.
TYPE_ALIASES = [
    ("ArrayLike", jax.typing.ArrayLike),
    ("ArrayLike", numpy.typing.ArrayLike),
    ("DTypeLike", jax.typing.DTypeLike),
]

project = "jmoe"
release = jmoe.__version__
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "docs/reference/*.rst", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
]

myst_heading_anchors = 4
nb_execution_mode = "off"

default_role = "literal"  # Single backticks mean code, as in Markdown.
add_module_names = False
autoclass_content = "both"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": True,
    "special-members": "__call__",
}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
maximum_signature_line_length = 80
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
napoleon_numpy_docstring = False
# The signatures show the types. By default, napoleon would repeat those of attributes, and would
# take whatever precedes a colon under "Returns" for a type.
napoleon_custom_sections = [("Attributes", "params_style"), "Returns", "Yields"]
napoleon_use_param = False

html_theme = "furo"
html_title = f"jmoe {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]
copybutton_prompt_text = r">>> |\.\.\. "
copybutton_prompt_is_regexp = True


def add_sidebar(app: Sphinx, page: str, source: list[str]) -> None:
    """Appends the tables of contents to the README."""
    if page == root_doc:
        for caption, pages in SECTIONS.items():
            source[0] += "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}\n", *pages])
            source[0] += "\n```\n"


def link_api_page(app: Sphinx, page: nodes.document) -> None:
    """Links each name in the API page's tables to its docstring, and warns if that is missing."""
    if app.env.docname != "docs/api":
        return
    for section in page.findall(nodes.section):
        if (module := section[0].astext()) not in MODULES:
            continue
        for row in section.findall(nodes.row):
            for name in list(row[0].findall(nodes.literal)):
                link = addnodes.pending_xref(refdomain="py", reftype="obj", refwarn=True)
                link["reftarget"] = f"{module}.{name.astext()}"
                name.replace_self(link)
                link += name


def skip_member(app: Sphinx, owner: str, name: str, value: Any, skip: bool, options: Any) -> bool:
    """Leaves out JAX's pytree hooks, and the fields that a class's docstring already describes."""
    if owner == "module":
        return skip or inspect.ismodule(value)
    is_method = inspect.isroutine(value) or isinstance(value, property)
    return skip or not is_method or name.startswith("tree_") or not _is_defined_by_jmoe(value)


def _is_defined_by_jmoe(method: Any) -> bool:
    function = getattr(method, "fget", method)
    return getattr(function, "__module__", "").startswith("jmoe")


def edit_docstring(app: Sphinx, kind: str, path: str, value: Any, _: Any, lines: list) -> None:
    """Shortens a module's docstring, and finds a constant's in the file that defines it."""
    if kind == "module" and "" in lines:
        del lines[lines.index("") + 1 :]  # The rest lists private files, for contributors.
    elif kind == "data":
        module, _, name = path.rpartition(".")
        lines[:] = _attribute_docstrings(module).get(name, [])


@functools.cache
def _attribute_docstrings(package: str) -> dict[str, list[str]]:
    """Returns the strings that follow top-level assignments in the files of `package`."""
    files = [name for name in sys.modules if f"{name}.".startswith(f"{package}.")]
    found = (ModuleAnalyzer.for_module(name).find_attr_docs() for name in files)
    return {name: lines for docs in found for (owner, name), lines in docs.items() if not owner}


def edit_signature(
    app: Sphinx, kind: str, path: str, value: Any, options: Any, arguments: str, result: str
) -> tuple[str, str] | None:
    """Shows type aliases by name, and the constructors that Flax's metaclasses hide."""
    if kind == "class" and issubclass(value, nnx.Variable):
        return "(value)", ""
    if kind == "class" and issubclass(value, nnx.Module):
        (constructor,) = ast.parse(textwrap.dedent(inspect.getsource(value.__init__))).body
        del constructor.args.args[0]
        return f"({ast.unparse(constructor.args)})", ""
    if not arguments:
        return None
    for name, alias in TYPE_ALIASES:
        arguments = arguments.replace(stringify_annotation(alias, "smart"), name)
    # Sphinx cannot lay out a signature that is not valid Python.
    return re.sub(r"<(function |flax\.)[^=]*?>(?=[,)])", "...", arguments), result


def write_index(app: Sphinx, error: Exception | None) -> None:
    """Makes the README the page that a web server shows first."""
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_sidebar)
    app.connect("doctree-read", link_api_page)
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-docstring", edit_docstring)
    app.connect("autodoc-process-signature", edit_signature)
    app.connect("build-finished", write_index)
