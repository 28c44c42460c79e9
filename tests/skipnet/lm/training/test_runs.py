import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

from runkit.errors import UserError
from skipnet.lm.api import ChoiceSettings, TrainedRun, evaluate, write_report
from skipnet.lm.decoding.prompts import batch_of
from skipnet.lm.decoding.results import Answer
from skipnet.lm.runs.choice import fastest_within, lead_interval
from skipnet.lm.runs.evaluation import Evaluation
from skipnet.lm.tasks.task import Example, Task, task_named
from skipnet.lm.training.corpus import Encoder
from skipnet.lm.training.objectives import Objectives
from skipnet.lm.training.packing import Encoded, Packer
from skipnet.lm.training.stages import stages_of
from skipnet.lm.training.tunable import load_tunable, training_linear
from skipnet.pages import write_page
from skipnet.transformer.policies import threshold_table
from tests.helpers import command
from tests.skipnet.lm.training.toy import TOY, train_toy
from tests.skipnet.tiny import random_prompts, save_tiny

pytestmark = pytest.mark.xdist_group("toy run")
LORA = {f"block.{role}.{part}" for role in ("qkv", "out", "up", "down") for part in ("up", "down")}
ADAPTERS, GATES = {"controller.up", "controller.down"}, {"controller.gate", "controller.gate_bias"}


def test_each_stage_changes_only_its_own_parameters(toy_run, tiny, tiny_folder):
    fresh = load_tunable(tiny_folder, toy_run.settings, tiny.engine.mesh).arrays(
        "backbone", "adapters", "gates"
    )
    changed = {}
    for name, stage in stages_of(toy_run.settings).items():
        before, after = fresh | toy_run.tuned(stage.parent), fresh | toy_run.tuned(name)
        changed[name] = {key for key in after if not np.array_equal(before.get(key), after[key])}
    assert changed == {
        "finetune": LORA,
        "dense": LORA,
        "pruned": LORA | {f"blocks.{layer}.down" for layer in (2, 5)},
        "calibrate": {"controller.gate_bias", "controller.gate_mean", "controller.gate_scale"},
        "adapters": ADAPTERS,
        "pretrain": LORA | ADAPTERS,
        "reinforce": GATES,
        "joint": LORA | ADAPTERS | GATES,
        "static": LORA,
        "static_pretrained": LORA | ADAPTERS,
        "reinforce_plain": GATES,
    }


def test_the_task_is_learnt_at_the_skip_ratio_asked_for(toy_run, toy_data):
    dense, learned, pruned = (
        evaluate(toy_run.model(stage), toy_data, run=toy_run)
        for stage in ("dense", "joint", "pruned")
    )
    assert (
        min(dense["score"], learned["score"], pruned["score"]) > 90 > 60 > dense["majority_score"]
    )
    assert pruned["skip_ratio"] == pytest.approx(1 / 3)
    assert toy_run.finished("pruned")["steps"] == toy_run.finished("dense")["steps"]
    assert (dense["skip_ratio"], learned["skip_ratio"]) == (0, pytest.approx(TOY.skip, abs=0.1))


def loss_when_training_and_after_loading(run, stage, mesh, folder):
    # `outcome` runs every layer on a shared prefix, which a pruned model does not.
    [prompt] = random_prompts([6], () if stage == "pruned" else (1, 2))
    model = run.load(stage, "float32", shortlist=False)
    states = model.engine.read(batch_of([prompt]), model.policy).states[0]
    settings = replace(run.settings, train_precision="float32")
    tuned = run.tuned(stage)
    tunable = load_tunable(folder, settings, mesh).with_weights(tuned, training_linear(settings))
    tunable = tunable.holding(tuned)
    thresholds = jnp.array(threshold_table(model.policy, 1, 6).T[..., None])
    outcome = Objectives(settings).outcome(
        tunable, Packer([Encoded(prompt, (9,))], 8, 0).rows([0]), thresholds
    )
    return float(outcome.loss), -float(model.engine.log_probabilities(states)[5, 9])


@pytest.mark.parametrize("stage", ["joint", "pruned"])
def test_the_loaded_model_is_the_one_that_trained(toy_run, tiny, tiny_folder, stage):
    training, loaded = loss_when_training_and_after_loading(
        toy_run, stage, tiny.engine.mesh, tiny_folder
    )
    assert loaded == pytest.approx(training, abs=1e-3)


@pytest.mark.parametrize("tuning", ["qlora", "full"])
def test_other_tunings_learn_and_reload(tuning, tiny, tiny_folder, toy_data, tmp_path):
    settings = replace(TOY, tuning=tuning, epochs=1, rematerialise=True, finetune_rate=3e-3)
    run = train_toy(settings, tiny_folder, toy_data, tmp_path, stages=["finetune"])
    first, *_, last = run.stage("finetune").read_log()
    assert last["validation"]["loss"] < 0.8 * first["validation"]["loss"]
    training, loaded = loss_when_training_and_after_loading(
        run, "finetune", tiny.engine.mesh, tiny_folder
    )
    assert loaded == pytest.approx(training, abs=1e-3)


def test_a_moved_run_resumes_at_its_unfinished_stage(toy_run, tiny_folder, toy_data, tmp_path):
    moved = shutil.copytree(toy_run.directory.path, tmp_path / "moved")
    shutil.rmtree(moved / "stages/joint")
    kept = (moved / "stages/dense/best.safetensors").stat().st_mtime_ns
    with pytest.raises(UserError, match="--stages joint"):
        TrainedRun.open(moved).model("joint")
    choice = ChoiceSettings(precision="float32", tolerance=100)
    again = train_toy(TOY, tiny_folder, toy_data, moved, choice=choice, stages=["joint"])
    for name, array in toy_run.tuned("joint").items():
        np.testing.assert_array_equal(again.tuned("joint")[name], array)
    assert (moved / "stages/dense/best.safetensors").stat().st_mtime_ns == kept
    with pytest.raises(UserError, match="rank was 8, now 2"):
        train_toy(replace(TOY, rank=2), tiny_folder, toy_data, moved)


@pytest.fixture
def copied(toy_run, tmp_path):
    return shutil.copytree(toy_run.directory.path, tmp_path / "copy")


def edit(path, **changes):
    """A change of `...` removes the key."""
    values = json.loads(path.read_text())
    inner = values.get("description", values)
    inner |= changes
    for key in (key for key, value in changes.items() if value is ...):
        del inner[key]
    path.write_text(json.dumps(values))


def test_candidates_are_measured_again_once_they_are_stale(
    toy_run, tiny_folder, toy_data, tmp_path, monkeypatch
):
    run, base = tmp_path / "run", shutil.copytree(tiny_folder, tmp_path / "base")
    edit(shutil.copytree(toy_run.directory.path, run) / "run.json", model=str(base))
    measure = Mock(return_value=toy_run.directory.summary()["candidates"])
    monkeypatch.setattr("skipnet.lm.runs.pipeline.measure_candidates", measure)

    def measures_again():
        measure.reset_mock()
        train_toy(TOY, base, toy_data, run)
        return measure.called

    assert not measures_again()
    # The base model's settings change; a stage is trained anew; the summary is one of voting's.
    for path, changes in [
        (base / "config.json", {"rms_norm_eps": 0.1}),
        (run / "stages/joint/summary.json", {"steps": 1}),
        (run / "summary.json", {"measured_with": ...}),
    ]:
        edit(path, **changes)
        assert measures_again()
        assert not measures_again()


def test_an_older_run_resumes_without_training_again(copied, tiny_folder, toy_data, monkeypatch):
    settings = dict(TrainedRun.open(copied).directory.description["settings"])
    del settings["similarity"]
    edit(copied / "run.json", settings=settings)
    edit(copied / "stages/calibrate/summary.json", seconds=...)
    edit(copied / "summary.json", choice={"tolerance": 0.03, "precision": "float32"})
    assert TrainedRun.open(copied).choice.precision == "float32"
    candidates = TrainedRun.open(copied).summary["candidates"]
    monkeypatch.setattr("skipnet.lm.runs.pipeline.measure_candidates", lambda *_: candidates)
    monkeypatch.setattr("skipnet.lm.runs.pipeline.Trainer", None)
    assert train_toy(TOY, tiny_folder, toy_data, copied).choice.tolerance == 1


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("run.json", {"settings": ...}),
        ("run.json", {"settings": None}),
        ("run.json", {"tasks": []}),
        ("summary.json", {"choice": ...}),
        ("summary.json", {"chosen": {"stage": "other"}}),
        ("shortlist.json", {"tokens": ...}),
        ("shortlist.json", {"tokens": [10**6]}),
    ],
    ids=str,
)
def test_a_damaged_file_of_a_run_is_named(copied, file, changes):
    edit(copied / file, **changes)
    with pytest.raises(UserError, match=f"{file}: damaged"):
        run = TrainedRun.open(copied)
        run.load("static", run.choice.precision, shortlist=True)


def test_a_stage_that_lost_its_weights_is_not_reported(copied, tiny_folder, toy_data):
    (copied / "stages/joint/best.safetensors").unlink()
    with pytest.raises(UserError, match="joint: has lost its weights"):
        train_toy(TOY, tiny_folder, toy_data, copied)


def test_a_report_replaces_no_file_of_its_run(copied, toy_data):
    for name in ("run", "summary", "shortlist"):
        with pytest.raises(UserError, match="one of a run's own files"):
            write_report(TrainedRun.open(copied), toy_data, out=copied / f"{name}.html")


def test_rows_are_as_long_as_asked_and_examples_fit_the_window(tiny):
    examples = [Example("x" * length, "yes") for length in (5, 50)]
    encoder = Encoder(replace(TOY, row_tokens=64), tiny.tokenizer, 0, window=32)
    packer = encoder.packer([(Task("own", "{text}", "label"), examples)])
    assert packer.tokens == 64
    assert packer.rows([0]).rows.positions.max() < 32


def test_another_base_model_is_refused(toy_run, tmp_path):
    save_tiny("llama", tmp_path)
    with pytest.raises(UserError, match="is not the model"):
        TrainedRun.open(toy_run.directory.path, str(tmp_path)).model()


def test_the_choice_is_the_fastest_that_keeps_every_task_within_the_points_given():
    # The second task is a Matthews correlation, which may be below zero.
    scores = [(64.4, -2), (63.4, -2.5), (95, -12), (59, 0)]
    candidates = [
        {"scores": dict(enumerate(pair)), "intervals": {}, "seconds": 9 - n}
        for n, pair in enumerate(scores)
    ]
    assert [fastest_within(candidates, t)["seconds"] for t in (0, 0.9, 1, 6)] == [9, 9, 8, 6]


@pytest.mark.parametrize(("rows", "chosen"), [(8, "dense"), (200, "pruned")])
def test_a_handful_of_rows_is_no_evidence_even_if_they_all_agree(rows, chosen):
    task, labels = task_named("sst2"), ["positive", "negative"] * (rows // 2)
    answers = [Answer(label, np.zeros((1, 6), bool), 1) for label in labels]
    interval = lead_interval(*(Evaluation(task, labels, answers, 1) for _ in range(2)))
    dense = {"stage": "dense", "scores": {"sst2": 100}, "intervals": {}, "seconds": 2}
    pruned = dense | {"stage": "pruned", "intervals": {"sst2": interval}, "seconds": 1}
    assert fastest_within([dense, pruned], tolerance=1)["stage"] == chosen


def test_the_commands_use_the_chosen_setting(toy_run, toy_data):
    expected, run = evaluate(toy_run.model(), toy_data, run=toy_run), toy_run.directory.path
    result = json.loads(
        command("skipnet", "lm", "evaluate", "--run", run, "--data", toy_data, "--json").stdout
    )
    assert (result["score"], result["skip_ratio"]) == (expected["score"], expected["skip_ratio"])
    flags = "--prompt", "abbcd", "--lossless", "--threshold", 0.5
    done = command("skipnet", "lm", "generate", "--run", run, *flags)
    assert done.stdout.strip() == "yes"


def test_the_report_has_every_baseline_and_keeps_names_as_text(toy_run, toy_data, tmp_path):
    report = write_report(
        toy_run, toy_data, batch_sizes=[1, 8], examples=24, out=tmp_path / "r.html"
    )
    assert [row["name"] for row in report["equal_speed"]] == [
        "dense",
        "pruned",
        "static",
        "static_pretrained",
    ]
    assert [row["batch_size"] for row in report["over_thresholds"]] == [1, 8]
    shuffled = next(iter(report["paired"].values()))
    assert shuffled["other"]["skip_ratio"] == pytest.approx(shuffled["learned"]["skip_ratio"])
    assert 0 < report["shuffled_losses"]["own"] < 0.3
    assert all(report["reinforce"].values())
    assert json.loads((tmp_path / "r.json").read_text())["rows"] == report["rows"]
    write_page(tmp_path / "r.html", "lm/report/page.html", report | {"task": "<script>"}, Figure())
    assert "&lt;script&gt;" in (tmp_path / "r.html").read_text()


def test_a_run_with_no_controllers_reports_on_its_pruned_model(copied, toy_data):
    for stage in ("joint", "reinforce", "reinforce_plain", "static", "static_pretrained"):
        shutil.rmtree(copied / "stages" / stage)
    report = write_report(TrainedRun.open(copied), toy_data, batch_sizes=[8], examples=24)
    assert [row["name"] for row in report["rows"]] == ["dense", "pruned"]
    assert report["paired"]["dense (batch 8)"]["learned"]["skip_ratio"] == pytest.approx(1 / 3)
    assert "The pruned model" in Path(report["page"]).read_text()
