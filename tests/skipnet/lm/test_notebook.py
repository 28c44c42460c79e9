import json

import nbformat
import pytest
from nbclient import NotebookClient

from skipnet.lm.api import load_recipe
from skipnet.lm.tasks.task import task_named
from tests.helpers import ROOT


@pytest.mark.xdist_group("lm")
@pytest.mark.slow
@pytest.mark.usefixtures("warm_kernel")
def test_the_notebook_trains_evaluates_and_reports(tiny_folder, short_sst2, tmp_path, monkeypatch):
    settings = {"DATA": short_sst2, "STORE": tmp_path, "MODEL": tiny_folder, "EXAMPLES": 60}
    for name, value in settings.items():
        monkeypatch.setenv(f"SKIPNET_{name}", str(value))
    notebook = nbformat.read(ROOT / "notebooks/skipnet.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=ROOT)
    assert json.loads((tmp_path / "sst2/report_sst2.json").read_text())["examples"] == 6
    assert "image/png" in notebook.cells[8].outputs[-1].data


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").rglob("lm_*.toml")), ids=lambda p: p.stem
)
def test_recipes_name_known_settings_and_tasks(path):
    settings = load_recipe(path)["settings"]
    assert [task_named(name).name for name in settings.task] == list(settings.task) != []
