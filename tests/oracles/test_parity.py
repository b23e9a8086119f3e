"""`jmoe parity`, on tiny models with a stand-in for their tokenizer."""

import json
import re

import pytest
from tiny_models import each_family, make_model, moe_modules
from tiny_settings import VOCABULARY
from torch_helpers import transformers

from jmoe import cli


def save_with_tokenizer(family, folder, monkeypatch, **settings):
    make_model(family, **settings).save_pretrained(folder)

    def tokenize(text, **_):
        return transformers.BatchEncoding({"input_ids": [ord(c) % VOCABULARY for c in text]})

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenize)


def test_parity_runs_none_of_a_models_own_code(tmp_path, monkeypatch):
    save_with_tokenizer("qwen3_moe", tmp_path, monkeypatch)
    (tmp_path / "own.py").write_text("raise AssertionError('this ran')\n")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli.main(["parity", str(tmp_path), "--tokens", "64"]) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [[], ["--dtype", "bfloat16"]])
def test_parity_of_an_export(options, tmp_path, monkeypatch):
    save_with_tokenizer("qwen3_moe", tmp_path / "floats", monkeypatch, moe_intermediate_size=64)
    out = str(tmp_path / "out")
    assert cli.main(["quantize", str(tmp_path / "floats"), out, "--format", "mxfp8"]) == 0
    assert cli.main(["parity", out, *options]) == 0


REFUSED = (
    "diffusion_gemma",
    "ernie4_5_vl_moe",
    "jetmoe",
    "nllb_moe",
    "switch_transformers",
    "zaya",
)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", REFUSED)
def test_parity_refuses_what_it_cannot_record(family, tmp_path, monkeypatch, capsys):
    save_with_tokenizer(family, tmp_path, monkeypatch)
    assert cli.main(["parity", str(tmp_path), "--tokens", "64"]) == 2
    assert re.search("cannot (be )?record", capsys.readouterr().err)


@each_family("qwen3_moe", "llama4_text", but=REFUSED)
def test_parity_passes(family, tmp_path, monkeypatch, capsys):
    save_with_tokenizer(family, tmp_path, monkeypatch)
    assert cli.main(["parity", str(tmp_path), "--tokens", "64"]) == 0
    assert "0.00%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("lost", "fault"), [("e_score_correction_bias", "routing"), ("experts.down_proj", "arithmetic")]
)
def test_parity_tells_routing_from_arithmetic(lost, fault, tmp_path, monkeypatch, capsys):
    save_with_tokenizer("minimax_m2", tmp_path, monkeypatch)
    load = transformers.AutoModelForCausalLM.from_pretrained

    def load_wrongly(*arguments, **keywords):
        model = load(*arguments, **keywords)
        moe_modules(model)[1].state_dict()[lost][2:].zero_()
        return model

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load_wrongly)
    assert cli.main(["parity", str(tmp_path), "--tokens", "64"]) == 1
    output = capsys.readouterr().out
    assert f"MISMATCH in {fault}\n" in output
    assert "1 of 2 layers match" in output
