"""`examples/finetune_granite.py` agrees with transformers and PEFT, on a tiny and a real model."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, assert_close
from tiny_models import make_model
from torch_helpers import torch

import jmoe


@pytest.mark.exhaustive
def test_a_tiny_granite(tmp_path):
    import finetune_granite as example

    scales = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 0.5}
    sizes = {"intermediate_size": 32, "num_attention_heads": 4, "tie_word_embeddings": True}
    theirs = make_model("granitemoe", attention_multiplier=0.3, **scales, **sizes)
    theirs.save_pretrained(source := tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    config |= config.pop("rope_parameters")  # The published config has the older spelling.
    (source / "config.json").write_text(json.dumps(config))

    model, prompt, answer = example.Granite(source), [5, 9, 30, 4], [7, 8, 11]
    assert_close(model(prompt)[0], theirs(torch.tensor([prompt])).logits[0].detach().numpy())
    before = example.generate(model, prompt, len(answer))
    jmoe.apply_recipe(model, "mxfp4", quantize=True)
    frozen = nnx.clone(model)
    jmoe.apply_lora(model, example.RANK, example.ALPHA, rngs=nnx.Rngs(0))
    losses = example.fine_tune(model, prompt, answer, steps=10)
    assert losses[-1] < 0.8 * losses[0]

    jmoe.interop.save_adapter(source, tmp_path / "adapter", model.moe_layers())
    tokens, logits = example.run_in_pytorch(source, tmp_path / "adapter", frozen, prompt, answer)
    assert tokens == before
    assert_close(model(prompt + answer)[0], logits)
    assert not np.allclose(frozen(prompt + answer)[0], logits, atol=0.1)


@pytest.mark.model
def test_the_real_granite(tmp_path):
    from finetune_granite import ANSWER

    command = [sys.executable, ROOT / "examples/finetune_granite.py", tmp_path / "out", "--check"]
    # The suite's flags make compiling quick, and a model of this size slow.
    environment = os.environ | {"XLA_FLAGS": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    print(run.stdout)
    printed = dict(re.findall(r"^([\w ]+): (.*)$", run.stdout, re.M))
    assert printed["the same tokens as transformers"] == "True"
    assert printed["after"] == repr(ANSWER) != printed["before"]
    assert float(printed["relative error of the logits against PEFT"]) < 1e-4
    assert "fine-tuning: 100%" in run.stderr
