"""Every public function and class describes its arguments, and has an example that runs.

`pytest tests/project/test_docstrings.py -k routing.TopK` checks one object with its methods.
"""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from documented import public_members, public_objects
from flax import nnx

import jmoe

IMPORTED = {"jax": jax, "jnp": jnp, "np": np, "nnx": nnx, "jmoe": jmoe}
each_object = pytest.mark.parametrize(
    "value",
    [
        pytest.param(value, id=path)
        for path, value in public_objects()
        if inspect.isclass(value) or inspect.isroutine(value)
    ],
)


def parts(value):
    """Returns an object, and a class's public methods and properties, by qualified name."""
    found = {value.__name__: value}
    for name in public_members(value) if inspect.isclass(value) else ():
        member = getattr(value, name)
        is_tuple_field = name in getattr(value, "_fields", ())
        if (inspect.isroutine(member) or isinstance(member, property)) and not is_tuple_field:
            found[f"{value.__name__}.{name}"] = member
    return found


def docstring(part):
    """Returns the docstring, to which a class adds that of an `__init__` that jmoe wrote."""
    if not inspect.isclass(part):
        return inspect.getdoc(part) or ""
    constructor = vars(part).get("__init__")
    texts = (part.__doc__, constructor and constructor.__doc__)
    return "\n\n".join(inspect.cleandoc(text) for text in texts if text)


def arguments(part):
    if isinstance(part, property) or (inspect.isclass(part) and issubclass(part, nnx.Variable)):
        return []
    function = part.__init__ if part is jmoe.MoE else part  # Flax hides a module's signature.
    return [name for name in inspect.signature(function).parameters if name != "self"]


def described_names(text):
    """Returns the names that start an entry, as in `x, y: ...`, or that stand in backticks."""
    entries = re.findall(r"^ +((?:\*{0,2}\w+, )*\*{0,2}\w+):", text, re.M)
    return {*re.findall(r"\w+", " ".join(entries)), *re.findall(r"`\*{0,2}(\w+)[`=]", text)}


@each_object
def test_docstring_describes_each_argument(value):
    problems = []
    for name, part in parts(value).items():
        text = docstring(part)
        if not text:
            problems.append(f"{name} has no docstring")
        elif missing := [each for each in arguments(part) if each not in described_names(text)]:
            problems.append(f"{name} does not describe {', '.join(missing)}")
    assert not problems, "; ".join(problems)


@each_object
def test_example_runs(value, tmp_path, monkeypatch):
    parser = doctest.DocTestParser()
    own, *of_members = (
        parser.get_doctest(docstring(part), IMPORTED, name, None, None)
        for name, part in parts(value).items()
    )
    runs = [example for example in own.examples if not example.options.get(doctest.SKIP)]
    assert runs, f"{own.name} has no example that runs"

    source = "".join(example.source for test in (own, *of_members) for example in test.examples)
    for package in re.findall(r"^(?:import|from) (torch|transformers)\b", source, re.M):
        pytest.importorskip(package)

    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner, failures = doctest.DocTestRunner(verbose=False, optionflags=flags), []
    for test in (own, *of_members):
        runner.run(test, out=failures.append)
    if failures:
        pytest.fail("".join(failures), pytrace=False)
