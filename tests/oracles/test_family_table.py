"""The table of families agrees with transformers' list, its defaults, and docs/families.md."""

import json
import re
from pathlib import Path

import pytest
from family_table import documented_tables, layer_configs, only_sizes, tables
from tiny_models import SETTINGS, config_of
from tiny_settings_features import WITHOUT_MODEL
from torch_helpers import transformers

from jmoe.interop.families.builtin import BUILTIN_FAMILIES
from jmoe.interop.families.model_types import PUBLISHED_NAMES, REFUSED

COUNT_OF_EXPERTS = re.compile(r"^    (num_|num_local_|n_routed_|moe_num_)experts\b", re.MULTILINE)


def test_every_family_of_transformers_is_known_or_refused():
    files = (Path(transformers.__file__).parent / "models").glob("*/configuration_*.py")
    theirs = {path.parent.name for path in files if COUNT_OF_EXPERTS.search(path.read_text())}
    assert len(theirs) > 80
    assert theirs - BUILTIN_FAMILIES.keys() == REFUSED.keys()
    assert set(PUBLISHED_NAMES.values()) <= BUILTIN_FAMILIES.keys()


def test_every_family_is_tested():
    tested = SETTINGS | WITHOUT_MODEL
    assert {family.removesuffix("_text") for family in tested} == set(BUILTIN_FAMILIES)


@pytest.mark.parametrize("family", SETTINGS)
def test_absent_keys_have_the_defaults_of_transformers(family):
    sizes = only_sizes(family)
    full = json.loads(config_of(family, sizes).to_json_string(False))
    assert any(layer_configs(family, full))
    assert layer_configs(family, sizes) == layer_configs(family, full)


def test_the_documented_tables_are_current():
    """To refresh them, run `PYTHONPATH=.:tests python tests/oracles/family_table.py`."""
    assert documented_tables() == tables()
