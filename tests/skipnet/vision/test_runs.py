import json
import shutil
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from pydantic import TypeAdapter

from runkit.errors import UserError
from skipnet.vision.api import (
    CompressedRun,
    CompressSettings,
    compress,
    evaluate,
    load_recipe,
    write_report,
)
from skipnet.vision.compression.head import LinearProbe
from skipnet.vision.compression.strategies import Compression
from skipnet.vision.inference.results import CompressResult, Report
from skipnet.vision.model.network import ConvNet
from tests.helpers import ROOT, command

pytestmark = pytest.mark.xdist_group("vision")


def interrupt(*_):
    raise KeyboardInterrupt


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
    assert TypeAdapter(CompressResult).validate_python(finished, extra="forbid") == finished
    assert not list(Path(finished["run"]).glob("stages/**/*.safetensors"))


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


def test_an_interrupted_run_resumes_to_the_same_file_and_measures_a_new_val(
    finished, settings, colours, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Compression, "_recovered", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compress(settings, colours, run := tmp_path / "run")
    with pytest.raises(UserError, match="is unfinished"):
        CompressedRun.open(run)
    before = json.loads((run / "stages/pruned_50_measured/summary.json").read_text())
    monkeypatch.setattr("skipnet.vision.compression.steps.by_fisher", interrupt)
    result = compress(settings, with_swapped_val(colours, tmp_path / "data"), run)
    assert (run / "model.onnx").read_bytes() == Path(finished["onnx"]).read_bytes()
    assert result["curve"][0]["top1"] < 50 < before["top1"]
    assert result["stages"]["pruned_50_measured"] == before["seconds"]
    with pytest.raises(UserError, match=r"a different run \(bits was 8, now 4"):
        compress(replace(settings, bits=4), colours, run)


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
    summary = CompressedRun.open(tmp_path).summary()
    assert summary["loss_bound"] <= 10
    assert summary["seconds"] == pytest.approx(sum(summary["stages"].values()))


def rewrite(path, edit):
    edit(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))


def with_swapped_val(colours, folder):
    shutil.copytree(colours, folder)
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        (folder / "val" / old).rename(folder / "val" / new)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished["run"], tmp_path / "copy")


def test_figures_follow_a_changed_val(finished, settings, colours, copy, tmp_path):
    result = compress(settings, data := with_swapped_val(colours, tmp_path / "data"), copy)
    assert result["top1"] == result["dense"]["top1"] == pytest.approx(100 / 3)
    assert ["top1" in point for point in result["curve"]] == [False]
    assert CompressedRun.open(copy).summary()["superseded"]["curve"] == finished["curve"]
    shutil.rmtree(data / "val")
    assert "top1" not in compress(settings, data, copy)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"\x08")])
def test_a_lost_onnx_file_is_written_again(finished, settings, colours, copy, damage):
    damage(copy / "model.onnx")
    with pytest.raises(UserError, match=r"model\.onnx: .*compress"):
        evaluate(copy, colours)
    compress(settings, colours, copy)
    assert (copy / "model.onnx").read_bytes() == Path(finished["onnx"]).read_bytes()


def test_a_run_from_before_val_was_recorded_keeps_its_figures(finished, settings, colours, copy):
    new = "network_fingerprint", "judge_fingerprint"
    rewrite(copy / "run.json", lambda run: [run["description"].pop(key) for key in new])
    rewrite(copy / "run.json", lambda run: run["description"]["settings"].pop("batch_size"))
    rewrite(
        copy / "summary.json", lambda x: [x.pop(key) for key in ("given", "head", "measured_on")]
    )
    result = compress(settings, colours, copy)
    assert all(result[key] == finished[key] for key in ("top1", "curve", "head", "measured_on"))


def test_another_middle_layer_or_judge_is_another_run(resnet, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(LinearProbe, "choose_head", interrupt)
    settings = CompressSettings(model=str(tmp_path / "model"))
    resnet.save(tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        compress(settings, colours, tmp_path / "run", judge=colours)
    with pytest.raises(UserError, match=r"a different run .judge_fingerprint"):
        judge = with_swapped_val(colours, tmp_path / "data")
        compress(settings, colours, tmp_path / "run", judge=judge)
    weight, bias = (arrays := resnet.network.arrays)["stage1.0.conv2"]
    network = ConvNet(resnet.network.graph, arrays | {"stage1.0.conv2": (-weight, bias)})
    replace(resnet, network=network).save(tmp_path / "model")
    with pytest.raises(UserError, match=r"a different run .network_fingerprint"):
        compress(settings, colours, tmp_path / "run", judge=colours)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("summary.json", lambda path: path.write_text("")),
        ("summary.json", lambda path: rewrite(path, lambda x: x.pop("dense"))),
        ("summary.json", lambda path: rewrite(path, lambda x: x.update(curve=3))),
        ("summary.json", lambda path: rewrite(path, lambda x: x.pop("head"))),
        ("dense.safetensors", Path.unlink),
        ("dense.safetensors", lambda path: path.write_bytes(path.read_bytes()[:999])),
    ],
)
def test_a_damaged_file_is_named(settings, colours, copy, name, edit):
    edit(copy / name)
    for use in (lambda: compress(settings, colours, copy), lambda: write_report([copy], colours)):
        with pytest.raises(UserError, match=f"{name}: (damaged|missing)"):
            use()


def test_a_run_whose_summary_was_deleted_is_made_again(finished, settings, colours, copy):
    (copy / "summary.json").unlink()
    (copy / "stages/matching/summary.json").write_text("{")
    assert compress(settings, colours, copy)["top1"] == 100
    assert (copy / "model.onnx").read_bytes() == Path(finished["onnx"]).read_bytes()


def test_no_output_replaces_a_runs_file(colours, copy, monkeypatch):
    monkeypatch.chdir(copy)
    for out in ("run.html", "summary.html", "stages/head/summary.html"):
        with pytest.raises(UserError, match="own files"):
            write_report([copy], colours, out)


def test_the_report_shows_names_as_text(finished, colours, tmp_path):
    report = write_report([finished["run"]], colours, tmp_path / "page.html")
    assert [row["megabytes"] for row in report["rows"]] == [
        finished["dense"]["megabytes"],
        finished["megabytes"],
    ]
    assert TypeAdapter(Report).validate_python(report, extra="forbid") == report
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


@pytest.mark.slow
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
    assert [
        load_recipe(path).prune
        for path in sorted(ROOT.glob("configs/**/vision_*"), key=lambda x: x.name)
    ] == [
        0.7,
        0.42,
        0.09,
        0.5,
    ]
