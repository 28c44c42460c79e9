import json
import shutil
from dataclasses import replace

import nbformat
import pytest
from nbclient import NotebookClient

from runkit.errors import UserError
from skipnet.vision.api import (
    CompressedRun,
    CompressSettings,
    compress,
    evaluate,
    load_recipe,
    write_report,
)
from skipnet.vision.steps import Steps
from tests.helpers import ROOT, command

pytestmark = pytest.mark.xdist_group("vision")


@pytest.fixture(scope="module")
def settings(resnet_folder):
    return CompressSettings(
        model=str(resnet_folder), prune=0.5, prune_step=0.5, finetune_epochs=1, recover_epochs=1
    )


@pytest.fixture(scope="module")
def finished(settings, colours, tmp_path_factory):
    return compress(settings, colours, tmp_path_factory.mktemp("runs") / "$<b>half$")


def test_a_run_learns_new_classes_and_meets_its_budget(finished):
    assert finished["top1"] == finished["dense"]["top1"] == 100
    assert finished["macs"] <= finished["dense"]["macs"] / 2
    assert finished["megabytes"] < finished["dense"]["megabytes"] / 4


def test_a_moved_run_works_in_a_new_process_and_its_onnx_file_alone_predicts(
    finished, colours, tmp_path
):
    run = shutil.copytree(finished["run"], tmp_path / "moved")
    result = json.loads(
        command(
            "skipnet", "vision", "evaluate", "--run", run, "--data", colours / "val", "--json"
        ).stdout
    )
    assert all(result[key] == finished[key] for key in ("top1", "top5", "macs", "megabytes"))
    assert evaluate(run, colours, engine="jax")["top1"] == 100

    alone = (run / "model.onnx").rename(tmp_path / "alone.onnx")
    found = command(
        "skipnet",
        "vision",
        "predict",
        "--run",
        alone,
        colours / "val/red",
        "--json",
        PYTHONPROFILEIMPORTTIME="1",
    )
    assert [p["label"] for p in json.loads(found.stdout)["predictions"]] == ["red"] * 8
    assert "onnxruntime" in found.stderr and "jaxlib" not in found.stderr


def test_an_interrupted_run_resumes_to_the_same_file(
    finished, settings, colours, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Steps, "retrained", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compress(settings, colours, tmp_path)
    with pytest.raises(UserError, match="is unfinished"):
        CompressedRun.open(tmp_path)
    monkeypatch.setattr("skipnet.vision.steps.by_fisher", interrupt)
    compress(settings, colours, tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == CompressedRun.open(
        finished["run"]
    ).onnx.read_bytes()
    with pytest.raises(UserError, match=r"a different run \(bits was 8, now 4"):
        compress(replace(settings, bits=4), colours, tmp_path)


def test_with_no_budget_a_run_is_judged_on_images_that_it_holds_out(finished, colours, tmp_path):
    flags = "--tolerance", 10, "--prune-step", 1, "--recover-epochs", 0, "--importance", "magnitude"
    done = command(
        "skipnet",
        "vision",
        "compress",
        "--model",
        finished["run"],
        "--data",
        colours / "train",
        "--out",
        tmp_path,
        *flags,
    )
    assert "judged by agreement on 24 held-out images" in done.stdout
    assert CompressedRun.open(tmp_path).directory.summary()["loss_bound"] <= 10


def test_the_report_shows_names_as_text(finished, colours, tmp_path):
    report = write_report([finished["run"]], colours, tmp_path / "page.html")
    assert [row["megabytes"] for row in report["rows"]] == [
        finished["dense"]["megabytes"],
        finished["megabytes"],
    ]
    assert all(row["memory_megabytes"] > 0 for row in report["rows"])
    assert "$&lt;b&gt;half$" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prune": 0.99}, "can lose only"),
        ({"bits": 1}, "bits: Input should be"),
        ({"mean_bits": 5}, "give --bits below it"),
        ({"strategy": "joint"}, "give --round-epochs"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(
    settings, colours, tmp_path, changes, message
):
    with pytest.raises(UserError, match=message):
        compress(replace(settings, **changes), colours, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("warm_kernel")
def test_the_notebook_compresses_predicts_and_reports(
    resnet_folder, colours, tmp_path, monkeypatch
):
    for name, value in {"DATA": colours, "STORE": tmp_path, "MODEL": resnet_folder}.items():
        monkeypatch.setenv(f"SKIPNET_{name}", str(value))
    notebook = nbformat.read(ROOT / "notebooks/vision.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=ROOT)
    assert json.loads((tmp_path / "resnet/report.json").read_text())["rows"][1]["top1"] == 100


def test_the_recipes_name_known_settings():
    assert [load_recipe(path).prune for path in sorted(ROOT.glob("configs/vision_*"))] == [
        0.7,
        0.35,
        0.5,
    ]
