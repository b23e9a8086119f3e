"""The table of families agrees with transformers' list, its defaults, and docs/families.md."""

import json

import pytest
from family_table import documented_tables, layer_configs, only_sizes, tables
from tiny_models import SETTINGS, config_of
from tiny_settings_features import WITHOUT_MODEL

from jmoe.interop.families.builtin import BUILTIN_FAMILIES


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
