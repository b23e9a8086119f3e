"""Adapters in PEFT's files, checked in NumPy: which are found, which are refused, and writing."""

import json

import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from lora_layers import merged_in_numpy, with_adapter
from safetensors.numpy import save_file
from small_checkpoint import CONFIG, PREFIX, E, contents, mock_hub, stacked, write

from jmoe.interop import load_moe, load_tensors, save_adapter, save_checkpoint, write_checkpoint
from jmoe.interop.lora import save

_, WIDTH, H = stacked("up").shape
SETTINGS = {"peft_type": "LORA", "r": 3, "lora_alpha": 6}
SETTINGS |= {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
FACTORS = {
    "experts.base_layer.lora_A.weight": normal(3 * E, H),
    "experts.base_layer.lora_B.weight": normal(2 * WIDTH, 3 * E),
    "experts.lora_A.weight": normal(3 * E, WIDTH, seed=1),
    "experts.lora_B.weight": normal(H, 3 * E, seed=1),
}


def write_adapter(folder, factors=FACTORS, prefix=PREFIX, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(SETTINGS | changes))
    tensors = {f"base_model.model.{prefix}{name}": x for name, x in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture
def base(tmp_path):
    return write(tmp_path / "base")


def has_factors(layer):
    return bool(nnx.state(layer, nnx.LoRAParam))


def test_an_adapter_beside_the_weights_is_applied_unless_it_is_declined(base):
    layer = load_moe(write_adapter(base), 1)
    a, b, down_a, down_b = FACTORS.values()
    gate_up, down = (
        np.stack([2 * b[:, e::E] @ a[3 * e : 3 * e + 3] for e in range(E)])
        for a, b in ((a, b), (down_a, down_b))
    )
    changes = {"gate": gate_up[:, :WIDTH], "up": gate_up[:, WIDTH:], "down": down}
    assert_close(merged_in_numpy(layer.experts), {n: stacked(n) + w for n, w in changes.items()})
    assert not has_factors(load_moe(base, 1, adapter=False))
    assert not has_factors(load_moe(base, 2))


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(
        st.tuples(st.integers(0, E - 1), st.sampled_from(["gate", "up", "down"])),
        st.tuples(st.integers(1, 3), st.integers(1, 9)),
        min_size=1,
    )
)
def test_factors_for_single_experts_with_any_ranks_and_alphas(tmp_path_factory, targets):
    """That is how an adapter from transformers 4 looks, where each expert has linear layers."""
    folder = tmp_path_factory.mktemp("adapter")
    factors, ranks, alphas = {}, {}, {}
    expected = {name: np.zeros_like(stacked(name)) for name in ("gate", "up", "down")}
    for seed, ((expert, name), (rank, alpha)) in enumerate(targets.items()):
        module, (rows, columns) = f"experts.{expert}.{name}_proj", expected[name].shape[1:]
        a, b = normal(rank, columns, seed=seed), normal(rows, rank, seed=seed)
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        ranks[module], alphas[module], expected[name][expert] = rank, alpha, alpha / rank * b @ a
    write_adapter(folder, factors, target_parameters=None, rank_pattern=ranks, alpha_pattern=alphas)
    experts = load_moe(write(folder), 1).experts
    for name in {name for _, name in targets}:
        owner = "down" if name == "down" else "gate_up"
        a, b = (np.asarray(getattr(experts, n)[...]) for n in (f"{owner}_lora_a", f"{name}_lora_b"))
        assert_close(getattr(experts, f"{owner}_lora_scale") * b @ a, expected[name])


def without(name):
    return {key: x for key, x in FACTORS.items() if key != name}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"peft_type": "LOHA"}, "peft_type='LOHA'"),
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_version": "0.18.1"}, "is from PEFT 0.18.1"),
        ({"r": 2}, "has r=2 for the"),
        ({"r": "3"}, "r='3' must be an integer"),
        ({"lora_alpha": None}, "lora_alpha=None must be"),
        ({"rank_pattern": {"(": 1}}, "which is no regex"),
        ({"rank_pattern": [1]}, "make it a dict"),
        ({"target_parameters": ["experts.down_proj"]}, "has 2 pairs of factors"),
        ({"factors": without("experts.lora_B.weight")}, "lacks '.*experts.lora_B.weight'"),
        ({"factors": FACTORS | {"experts.lora_B.weight": normal(H, 5)}}, "the model calls for"),
        ({"factors": FACTORS | {"experts.lora_B.weight": np.ones(1, int)}}, "has dtype int64"),
        ({"factors": FACTORS | {"gate.weight": normal(E, H)}}, "has '.*gate.weight' in an MoE"),
        ({"factors": {"other.lora_A.weight": normal(3, H)}}, "has '.*other' in an MoE"),
        ({"prefix": "model.layers.7.mlp."}, "lies in no MoE layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_would_be_applied_wrongly_is_refused(base, keywords, message):
    with pytest.raises(ValueError, match=message):
        load_moe(write_adapter(base, **keywords), 1)


def test_an_adapter_that_is_missing_or_of_no_use_is_named(base, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no adapter_config\.json"):
        load_moe(base, 1, adapter=base)
    with pytest.raises(TypeError, match="adapter=True must be a folder"):
        load_moe(base, 1, adapter=True)
    attention = write_adapter(tmp_path / "other", {"q_proj.lora_A.weight": normal(3, H)}, "model.")
    with pytest.warns(UserWarning, match="holds nothing for the MoE layers"):
        load_moe(base, 1, adapter=attention)
    (write_adapter(base) / "adapter_model.safetensors").rename(base / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match=r"has no adapter_model\.safetensors"):
        load_moe(base, 1)


def test_an_adapter_on_the_hub(base, tmp_path, monkeypatch):
    mock_hub(tmp_path, monkeypatch)
    assert has_factors(load_moe("org/model", 1, adapter=write_adapter(tmp_path / "local")))
    write_adapter(tmp_path / "remote")
    assert has_factors(load_moe("org/model", 1))
    (tmp_path / "remote/config.json").unlink()
    assert has_factors(load_moe(base, 1, adapter="org/adapter"))


def test_save_checkpoint_neither_drops_an_adapter_nor_applies_it_twice(base, tmp_path):
    with pytest.raises(ValueError, match=r"has a LoRA adapter.*save_adapter"):
        save_checkpoint(base, tmp_path / "refused", {1: with_adapter(load_moe(base, 1))})
    layer = load_moe(write_adapter(base), 1)
    save_checkpoint(base, tmp_path / "same", {1: layer})
    assert contents(tmp_path / "same") == contents(base)
    layer.experts.up_lora_b[...] *= 2
    with pytest.raises(ValueError, match="has a LoRA adapter"):
        save_checkpoint(base, tmp_path / "refused", {1: layer})
    assert not (tmp_path / "refused").exists()
    layer.merge_lora()
    with pytest.warns(UserWarning, match="the copy keeps the adapter"):
        save_checkpoint(base, tmp_path / "merged", {1: layer})


def test_whatever_else_passes_over_an_adapter_says_so(base, tmp_path):
    layer = load_moe(base, 1)
    layer.own = nnx.LoRAParam(normal(3, H))
    with pytest.warns(UserWarning, match=r"parameters \['own'\], so they are left out"):
        save_checkpoint(base, tmp_path / "copy", {1: layer})
    with pytest.warns(UserWarning, match="which these tensors do not include"):
        tensors = load_tensors(write_adapter(base))
    with pytest.warns(UserWarning, match="which is copied"):
        write_checkpoint(tmp_path / "new", CONFIG, tensors, source=base)


def test_an_adapter_is_replaced_only_on_request_and_whole(base, tmp_path, monkeypatch):
    layers, out = {1: with_adapter(load_moe(base, 1))}, write_adapter(tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(FileExistsError, match="pass overwrite=True"):
        save_adapter(base, out, layers)
    with pytest.raises(ValueError, match="overlaps the source"):
        save_adapter(base, base, layers, overwrite=True)
    with pytest.raises(FileExistsError, match="holds no adapter"):
        save_adapter(base, write(tmp_path / "model"), layers, overwrite=True)
    with monkeypatch.context() as patch:
        patch.setattr(save, "save_json", None)
        with pytest.raises(TypeError):
            save_adapter(base, out, layers, overwrite=True)
    assert contents(out) == before
    save_adapter(base, out, layers, overwrite=True)
    assert contents(out).keys() == before.keys()
    found = load_moe(base, 1, adapter=out)
    assert_close(*(nnx.state(each, nnx.LoRAParam) for each in (found, layers[1])), 0)


def test_layers_that_cannot_be_saved_as_an_adapter(base, tmp_path):
    layer = with_adapter(load_moe(base, 1))
    for layers, error, message in [
        ({}, TypeError, "not an empty one"),
        ([layer], TypeError, "not a list"),
        ({1: load_moe(base, 1)}, ValueError, "layer 1 has no adapter"),
        ({(1, 2): layer}, ValueError, "a stack a tuple of indices"),
        ({1: layer, (1, 2): layer}, ValueError, "each only once"),
        ({0: layer}, ValueError, "is not an MoE layer"),
    ]:
        with pytest.raises(error, match=message):
            save_adapter(base, tmp_path / "out", layers)
    assert not (tmp_path / "out").exists()
