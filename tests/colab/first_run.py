"""`make notebooks`: each notebook's first "Run all", in a runtime that starts as Colab's does.

It installs from the package index, so it is not among the tests that CI runs. `google.colab` is a
stand-in, and a local folder stands for Drive.
"""

import json
import os
import subprocess

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.helpers import ROOT

COLAB_PACKAGES = (
    "numpy==2.1.3 jax==0.7.2 flax==0.11.2 matplotlib==3.10.0 "
    "ipykernel==6.17.1 ipython==7.34.0 jupyter_client==7.4.9 setuptools"
)
BEFORE_THE_FIRST_CELL = """
import sys, types, matplotlib, numpy, PIL.Image
assert numpy.__version__ == "2.1.3" and sys.version_info[:2] == (3, 13)
sys.modules["google.colab"] = colab = types.ModuleType("google.colab")
colab.drive = types.SimpleNamespace(mount=print)
"""
NOTEBOOKS = {
    "autotune": {"TPU_PERF_MEASUREMENTS": 3},
    "essays": {"SKIPNET_DATA": "essay_file", "SKIPNET_MODEL": "bert_folder"},
    "own_model": {"TPU_PERF_DATA": "demo", "TPU_PERF_MINUTES": 0.01},
    "skipnet": {
        "SKIPNET_DATA": "short_sst2",
        "SKIPNET_MODEL": "tiny_folder",
        "SKIPNET_EXAMPLES": 60,
    },
    "tpu_perf": {"TPU_PERF_DATA": "demo", "TPU_PERF_MINUTES": 0.02},
    "vision": {"SKIPNET_DATA": "colours", "SKIPNET_MODEL": "resnet_folder"},
}
"""Settings. A string names a fixture."""


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colab")
    python = str(folder / "venv/bin/python")
    subprocess.run([os.environ["COLAB_PYTHON"], "-m", "venv", folder / "venv"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", *COLAB_PACKAGES.split()], check=True)
    (kernel := folder / "kernels/colab").mkdir(parents=True)
    argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "language": "python"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(folder))
        patch.setenv("TMPDIR", str(folder))
        patch.setenv("TPU_PERF_SOURCE", str(ROOT))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield folder


def run_all(cells, folder):
    first = nbformat.v4.new_code_cell(BEFORE_THE_FIRST_CELL)
    notebook = nbformat.v4.new_notebook(cells=[first, *cells])
    NotebookClient(notebook, timeout=900, kernel_name="colab").execute(cwd=folder)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def cells_of(name):
    return nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4).cells


def test_no_notebook_is_left_out():
    assert {path.stem for path in ROOT.glob("notebooks/*.ipynb")} == set(NOTEBOOKS)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_first_run_reaches_the_last_cell(name, colab, request, tmp_path, monkeypatch):
    drive = tmp_path / "drive"
    for key, value in (NOTEBOOKS[name] | {"SKIPNET_STORE": drive, "TPU_PERF_STORE": drive}).items():
        monkeypatch.setenv(
            key, str(request.getfixturevalue(value) if type(value) is str else value)
        )
    assert run_all(cells_of(name), tmp_path)[-1].outputs
    files = (path for path in drive.rglob("*") if path.is_file())
    stored = {part for path in files for part in path.relative_to(drive).parts}
    assert ("summary.json" in stored) == (name != "autotune")
    assert not stored & {"checkpoints", "compiled", "downloads"}


def test_a_second_run_starts_afresh_and_a_failing_cell_ends_it(colab, tmp_path):
    setup, code = cells_of("autotune")[1], nbformat.v4.new_code_cell
    with pytest.raises(CellExecutionError, match="name 'left_over' is not defined"):
        run_all([setup, code("left_over = 1"), code(setup.source), code("left_over")], tmp_path)
