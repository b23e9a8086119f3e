"""The docs' code runs, the API page lists what is public, and the example trains."""

import importlib
import re
from pathlib import Path

import pytest
from launch import launch
from test_compatibility import MODULES

ROOT = Path(__file__).parents[1]
HOSTS = ROOT / "docs/hosts.md"
JOIN_A_JOB = f"""
import argparse, sys
sys.path.append({str(ROOT / "examples")!r})
import jax, launch
launch.add_host_options(parser := argparse.ArgumentParser())
jax.config.update("jax_enable_recoverability", True)
launch.join(parser.parse_args())
"""


def code_blocks(page):
    return re.findall(r"^```py\w*\n(.*?)^```", page.read_text(), re.M | re.S)


def pages():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if page != HOSTS and (blocks := code_blocks(page)):
            marks = [pytest.mark.model] if "ibm-granite" in "".join(blocks) else []
            yield pytest.param(blocks, id=page.name, marks=marks)


@pytest.mark.parametrize("blocks", list(pages()))
def test_code_blocks_run(blocks):
    names = {}
    for block in blocks:
        exec(block, names)
    assert "jmoe" in names


def test_code_for_several_hosts_runs_in_two_processes():
    (block,) = code_blocks(HOSTS)
    assert launch(["-c", JOIN_A_JOB + block], processes=2, timeout=300) == [0, 0]


@pytest.mark.parametrize("suffix", MODULES)
def test_api_page_lists_exactly_the_public_names(suffix):
    module = importlib.import_module(f"jmoe{suffix}")
    section = (ROOT / "docs/api.md").read_text().split(f"## `jmoe{suffix}`\n")[1].split("\n## ")[0]
    first_cells = "".join(re.findall(r"^\| (`.*?`) \|", section, re.M))
    listed = set(re.findall(r"`(\w+)[^`]*`", first_cells))
    assert listed == {name for name in module.__all__ if f".{name}" not in MODULES}


def test_example_learns():
    from train_lm import train

    first, last = train(recipe=None, balance="bias", steps=20, seed=0, devices=2, evaluations=2)
    assert last[0] < first[0] < 4
