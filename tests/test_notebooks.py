"""The examples run, and give the same answers with their cells moved at random."""

import random
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support import scenarios
from tests.support.programs import require

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def executed(name, folder):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    nbclient.NotebookClient(
        notebook, timeout=200, resources={"metadata": {"path": folder}}
    ).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def test_quickstart(tmp_path):
    outputs = executed("quickstart", tmp_path)
    printed = "".join(output.get("text", "") for output in outputs)
    assert printed.count("loss") == 5
    assert float(re.search(r"2000 predictions, ([\d.]+) from", printed)[1]) < 0.05
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1


def test_kernel(tmp_path):
    outputs = executed("kernel", tmp_path)
    assert "heat map" in str(outputs) and "widget-view" in str(outputs)


def test_writing_a_kernel(tmp_path, monkeypatch):
    require("nvcc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    outputs = executed("writing_a_kernel", tmp_path)
    printed = "".join(output.get("text", "") for output in outputs)
    assert "The Triton kernel matches torch" in printed
    assert ("The CUDA kernel matches torch" in printed) != ("was not launched" in printed)
    assert all(word in str(outputs) for word in ("with NVRTC", "median", "wall time", "aten::"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["vision", "transformer", "tabular"])
def test_any_cell_can_move(name, seed, stock, notebook):
    cells = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells
    codes = [
        cell.source for cell in cells if cell.cell_type == "code" and "%load_ext" not in cell.source
    ]
    rng = random.Random(f"{name} {seed}")
    scenarios.compare([(rng.choice(["local", "remote"]), code) for code in codes], stock, notebook)
