import csv
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from sklearn.metrics import cohen_kappa_score

from runkit.errors import UserError
from skipnet.__main__ import main
from skipnet.essays.api import (
    EssayColumns,
    Report,
    ScoredColumns,
    Scorer,
    TrainReport,
    evaluate,
    load_recipe,
    score_file,
    train,
)
from skipnet.essays.results import ColumnReport, PromptReport
from skipnet.essays.training import fitting
from tests.helpers import ROOT
from tests.skipnet.essays.small import essay, write_essays

pytestmark = pytest.mark.xdist_group("essays")


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_training_learns_each_scale_and_reports_on_unseen_essays(essay_run):
    assert essay_run["split"] == {"train": 72, "validation": 24, "test": 24}
    assert essay_run["qwk_interval"][0] <= essay_run["qwk"] <= essay_run["qwk_interval"][1]
    assert essay_run["qwk"] > 0.85 > 0.6 > essay_run["length_only_qwk"]
    assert essay_run["prompts"]["space"]["scale"] == {"low": 1, "high": 3, "step": 0.5}
    assert list(essay_run["traits"]["length"]["prompts"]) == ["rivers"]
    assert essay_run["traits"]["length"]["qwk"] > 0.7
    assert essay_run["setting"] == {"precision": "int8", "layers": 2}
    assert sum(group["essays"] for group in essay_run["subgroups"]["school"].values()) == 24
    page = Path(essay_run["page"]).read_text(encoding="utf-8")
    assert "&lt;b&gt;north" in page
    assert json.loads(Path(essay_run["run"], "report.json").read_text())["qwk"] == essay_run["qwk"]
    log = Path(essay_run["run"], "stages/tuning/metrics.jsonl").read_text().splitlines()
    assert json.loads(log[-1])["loss"] < 0.5 * json.loads(log[0])["loss"]


def test_results_have_the_keys_of_their_types(essay_run):
    assert essay_run.keys() == TrainReport.__required_keys__ | {"page"}
    assert essay_run["traits"]["length"].keys() == ColumnReport.__required_keys__
    assert essay_run["prompts"]["space"].keys() == PromptReport.__required_keys__


def test_fast_scoring_is_chosen_only_within_the_tolerance():
    def chosen(*kappas):
        candidates = [{"unrounded_qwk": kappa, "at": at} for at, kappa in enumerate(kappas)]
        return fitting.fastest_within(candidates, 0.002)["at"]

    assert [chosen(0.8, 0.8, 0.799), chosen(0.8, 0.81, 0.79), chosen(0.8, 0.7, 0.79)] == [2, 1, 0]


def test_the_commands_agree_with_scikit_learn_from_a_moved_run(
    essay_run, tmp_path, monkeypatch, capsys
):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["skipnet", "essays", *map(str, words), "--json"])
        main()
        return json.loads(capsys.readouterr().out)

    run = shutil.copytree(essay_run["run"], tmp_path / "moved")
    data, out = write_essays(tmp_path / "new.csv", ["space"], 30, seed=1), tmp_path / "out.csv"
    assert command("score", "--run", run, data, "--out", out)["essays"] == 30
    rows = rows_of(out)
    assert [dict(list(row.items())[:8]) for row in rows] == rows_of(data)
    human, model = (
        [round(2 * float(row[key])) for row in rows] for key in ("score", "provisional_score")
    )
    report = command("evaluate", "--run", run, "--data", data)
    expected = cohen_kappa_score(human, model, labels=range(2, 7), weights="quadratic")
    assert report["qwk"] == pytest.approx(expected)
    assert report.keys() == Report.__annotations__.keys()
    assert (run / "evaluations/new.html").is_file()


def test_flagged_essays_get_no_score_and_repeating_gains_nothing(scorer):
    rng = np.random.default_rng(5)
    good, other = essay("rivers", 1, rng), essay("space", 1, rng)
    texts = [good, f"{good} {good}", " ".join(rng.permutation(good.split())), other, " "]
    scores = scorer.score(texts, "Rivers")
    reasons = [None, "repeated", "gibberish", "off prompt", "empty"]
    assert [score.review_reason for score in scores] == reasons
    assert [score.score for score in scores] == [4, None, None, None, None]
    assert scores[1].provisional == scores[0].provisional
    assert scorer.score([good], ["rivers"]) == scores[:1]
    assert scorer.score([]) == []


def test_an_unseen_prompt_needs_its_range(scorer, tmp_path):
    data, out = write_essays(tmp_path / "new.csv", ["farms"], 20), tmp_path / "out.csv"
    with pytest.raises(UserError, match="line 2: the run has not seen prompt 'farms'"):
        score_file(scorer, data, out)
    with pytest.raises(UserError, match="names no prompt, and the run has rivers, space"):
        scorer.score(["Some text"])
    score_file(scorer, data, out, EssayColumns(score_range=("10:30:5",)))
    given = [float(row["provisional_score"]) for row in rows_of(out)]
    assert set(given) <= {10, 15, 20, 25, 30}
    assert np.corrcoef(given, np.arange(20) % 5)[0, 1] > 0.6


def test_no_file_or_column_is_overwritten(scorer, essay_file, tmp_path):
    with pytest.raises(UserError, match="is an input"):
        score_file(scorer, essay_file, essay_file)
    score_file(scorer, essay_file, tmp_path / "once.csv")
    with pytest.raises(UserError, match="has a column predicted_score already"):
        score_file(scorer, tmp_path / "once.csv", tmp_path / "twice.csv")


def test_essays_that_were_trained_on_are_left_out_aloud(scorer, essay_run, essay_file, capsys):
    report = evaluate(scorer, essay_file)
    assert (report["essays"], report["qwk"]) == (24, essay_run["qwk"])
    assert "left out 96 rows that were used in training" in capsys.readouterr().err
    assert evaluate(scorer, essay_file, include_seen=True)["seen_in_training"] == 96
    with pytest.raises(UserError, match="scores score, length; give --score-column in that order"):
        evaluate(scorer, essay_file, columns=ScoredColumns(score_column=("length",)))


def test_an_interrupted_run_resumes_and_another_is_refused(
    essay_settings, essay_file, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    settings = replace(essay_settings, tuning="frozen", max_minutes=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting.ValidityChecks, "fit", interrupt)
        train(settings, essay_file, tmp_path)
    # A damaged cache is made again, and the others are reused.
    [cache] = tmp_path.glob("stages/vectors_*validation_int8/best.safetensors")
    cache.write_bytes(cache.read_bytes()[:100])
    monkeypatch.setattr(fitting, "fit_detector", None)
    assert train(settings, essay_file, tmp_path)["qwk"] > 0.7
    with pytest.raises(UserError, match="holds a different run"):
        train(replace(settings, seed=1), essay_file, tmp_path)


def test_the_papers_frozen_scenario_learns(bert_folder, essay_file, tmp_path):
    recipe = load_recipe(ROOT / "configs/essays_paper_2.toml")
    changes = {"fold": None, "score_range": (), "epochs": 200, "learning_rate": 1e-2}
    result = train(replace(recipe, model=str(bert_folder), **changes), essay_file, tmp_path)
    assert result["qwk"] > 0.6
    assert Scorer.load(tmp_path).setting == {"precision": "int8", "layers": 4}


def test_every_recipe_loads():
    tunings = [load_recipe(path).tuning for path in sorted(ROOT.glob("configs/**/essays_*"))]
    assert tunings == ["lora", "frozen", "frozen", "frozen", "full"]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_kernel")
def test_the_notebook_trains_and_scores_on_four_devices(
    bert_folder, essay_file, tmp_path, monkeypatch
):
    for name, value in {"DATA": essay_file, "STORE": tmp_path, "MODEL": bert_folder}.items():
        monkeypatch.setenv(f"SKIPNET_{name}", str(value))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    notebook = nbformat.read(ROOT / "notebooks/essays.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=ROOT)
    rows = rows_of(tmp_path / "scored.csv")
    alone = Scorer.load(tmp_path / "essays").score(
        *([row[k] for row in rows] for k in ("essay", "prompt"))
    )
    assert [float(row["provisional_score"]) for row in rows] == [
        s.provisional["score"] for s in alone
    ]


def test_a_run_can_keep_to_its_first_layers(essay_settings, essay_file, tmp_path):
    settings = replace(essay_settings, tuning="frozen", layers=1, precision="int8")
    report = train(settings, essay_file, tmp_path / "run")
    assert report["qwk"] > 0.7 and Scorer.load(report["run"]).backbone.routes == [(0,)]
    with pytest.raises(UserError, match="--layers is 9, and the model has"):
        train(replace(settings, layers=9), essay_file, tmp_path / "other")
