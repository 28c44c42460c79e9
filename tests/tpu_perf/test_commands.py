import json
import runpy
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT, command, files_of, write_small_recipes
from tpu_perf.api import TrainSettings, load_recipe, predict


@pytest.fixture
def printed(monkeypatch, capsys):
    """Runs a command in this process, which has JAX loaded already."""

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        monkeypatch.delitem(sys.modules, f"tpu_perf.{name}", raising=False)
        capsys.readouterr()
        runpy.run_module(f"tpu_perf.{name}", run_name="__main__", alter_sys=True)
        return capsys.readouterr().out

    return run


def test_flags_override_the_recipe_and_stdout_is_one_json_object(demo, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('collection = ["tile:xla"]\n[model]\nwidth = 8\n[loop]\nsteps = 999\n')
    flags = "--config", recipe, "--data", demo, "--out", tmp_path / "run", "--json"
    flags += "--steps", 2, "--context-rounds", 0, "--validations", 1
    # With no XLA_FLAGS, this run is compiled at the optimisation level that users get.
    done = command("tpu_perf.train", *flags, RUNKIT_CACHE=str(tmp_path / "cache"), XLA_FLAGS="")
    assert json.loads(done.stdout)["steps"] == 2
    stored = json.loads((tmp_path / "run/run.json").read_text())
    assert stored["description"]["settings"]["model"]["width"] == 8


def test_predict_takes_its_file_after_the_run(demo, tile_run, printed):
    path = files_of(demo, "tile:xla", "test")[0]
    text = printed("predict", "--run", tile_run["run"], path, "--json")
    assert json.loads(text) == predict(tile_run["run"], path)


def test_text_results_say_when_data_is_simulated(demo, tile_run, printed):
    text = printed("evaluate", "--run", tile_run["run"], "--data", demo)
    assert f"{tile_run['top5_error']:.4f}" in text
    assert "simulated" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --collection tile:xla --data nowhere", "nowhere: no such folder"),
        ("train --collection tile:xla --data nowhere --stepz 3", "--stepz"),
        ("train --collection tile:xla --data nowhere --steps 0", "steps"),
        ("train --collection tiles --data nowhere", "tiles"),
        ("train --config nowhere.toml", "nowhere.toml"),
        ("train", "--collection is needed"),
        ("predict --run docs file.npz", "docs: not a run directory"),
    ],
)
def test_a_mistake_exits_2_with_one_line(arguments, cause, printed, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit) as stop:
        printed(*arguments.split())
    output, errors = capsys.readouterr()
    assert (stop.value.code, output, len(errors.splitlines())) == (2, "", 1)
    assert cause in errors


def test_libraries_add_no_line_to_the_message():
    done = command("tpu_perf.train", "--collection", "tile:xla", "--data", "nowhere")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_the_recipes_load():
    paths = [
        path for kind in ("layout", "tile", "paper") for path in ROOT.glob(f"configs/**/{kind}_*")
    ]
    recipes = {path.stem: load_recipe(TrainSettings, path) for path in paths}
    assert {name for name, recipe in recipes.items() if recipe.model.network} == {"paper_layout"}


@pytest.mark.xdist_group("tpu_perf")
@pytest.mark.usefixtures("warm_kernel")
def test_the_notebook_trains_all_five_and_submits(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_PERF_DATA", str(demo))
    monkeypatch.setenv("TPU_PERF_STORE", str(tmp_path))
    monkeypatch.setenv("TPU_PERF_MINUTES", "0.02")
    notebook = nbformat.read(ROOT / "notebooks/tpu_perf.ipynb", as_version=4)
    write_small_recipes(tmp_path)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    rows = (tmp_path / "runs/kaggle/submission.csv").read_text().splitlines()
    assert len(rows) == 1 + 8 + 4 * 2
