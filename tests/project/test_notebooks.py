"""The notebooks are stored with clean outputs, and still show what their text says."""

import json
import re
import runpy

import pytest
from helpers import ROOT

FOLDER = ROOT / "notebooks"

# Each runs in its notebook's kernel, after the last cell.
CLAIMS = {
    "1_first_layer": """
assert np.mean((np.asarray(y) - target) ** 2) < 0.1
assert after[0.1].expert_load.max() < before.expert_load.max()
""",
    "2_low_precision": """
assert error(y, expected) < 1e-5
assert abs(error(served, expected) - report["fp8_block"].relative_l2) < 1e-3
assert report["mxfp8"].median_token_error < 0.06 < report["mxfp4"].median_token_error
""",
    "3_expert_parallelism": """
assert first.rank_load(load).max() > 1.5 * layer.placement.rank_load(load).max()
assert damaged.lost > 0 and not layer.placement.alive[3]
assert np.allclose(layer(x)[0], expected, atol=1e-5)
""",
    "4_pytorch_round_trip": """
assert np.allclose(y, seen["output"], atol=1e-5)
assert continuation(tuned) == continuation(model) == SENTENCE != untrained
assert changed and all(name.startswith("model.layers.1.mlp.") for name in changed)
""",
    "5_fine_tuning_granite": """
assert their_tokens == before != after == answer
assert error < 1e-4 and answer_probabilities(tuned).min() > 0.9
assert sizes["MoE layers in MXFP4"] < 0.27 * sizes["MoE layers in bfloat16"]
""",
}
each_notebook = pytest.mark.parametrize("name", sorted(p.stem for p in FOLDER.glob("*.ipynb")))


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def kinds_of_output(notebook):
    return [
        [(output["output_type"], *sorted(output.get("data", ()))) for output in cell["outputs"]]
        for cell in code_cells(notebook)
    ]


@each_notebook
def test_stored_outputs_are_from_one_clean_run(name):
    notebook = json.loads((FOLDER / f"{name}.ipynb").read_text())
    cells = code_cells(notebook)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    for output in outputs:
        assert output["output_type"] != "error"
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert output.get("name") != "stderr"
        assert not re.search(r"(?i)(^|[\s'\"])/\w+/|warning|it/s|\x1b", text)


@each_notebook
def test_links_lead_to_files(name):
    links = re.findall(r"\]\((?!http)([^)#]+)", (FOLDER / f"{name}.ipynb").read_text())
    assert links
    assert [link for link in links if not (FOLDER / link).is_file()] == []


@pytest.mark.model
@each_notebook
def test_runs_and_bears_out_its_text(name, monkeypatch):
    import nbformat

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    if "granite" in name:  # The suite's flags make compiling quick, and a model of this size slow.
        monkeypatch.setenv("XLA_FLAGS", "")
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    stored = kinds_of_output(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    runpy.run_path(str(FOLDER / "refresh.py"))["execute"](notebook)
    assert kinds_of_output(notebook)[:-1] == stored
