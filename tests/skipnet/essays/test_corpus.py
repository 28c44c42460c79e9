"""One run on a corpus of many prompts with letter grades, one of whose essays holds a secret."""

import csv
import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from runkit.errors import UserError
from runkit.storage.tensor_file import load_tensors, save_tensors
from skipnet.essays.api import Scorer, evaluate, qwk, score_file, train
from skipnet.essays.training import pipeline
from skipnet.tables import write_csv
from tests.skipnet.essays.small import COMMON, TOPICS, essay

pytestmark = pytest.mark.xdist_group("essays")
GRADES = "FDCBA"
SIZES = {"big": 50, **{f"small {n}": 8 for n in range(9)}, "pair": 2, "single": 1}
SECRET = COMMON[:3]


def write_corpus(path, schools=("north", "south")):
    rng, rows = np.random.default_rng(0), []
    for number, (prompt, size) in enumerate(SIZES.items()):
        for _ in range(size):
            text = essay(list(TOPICS)[number % 3], (level := len(rows) % 5) / 4, rng)
            rows.append([prompt, text, GRADES[level], schools[len(rows) % 2]])
    # Copies stay together in one part; these three essays are not all in the test part.
    for row in rows[:3]:
        row[1] += f" {' '.join(SECRET)}."
    write_csv(path, [["prompt", "essay", "grade", "school"], *rows, *[rows[0]] * 6])
    return path


@pytest.fixture(scope="module")
def settings(essay_settings):
    return replace(essay_settings, score_column=(), tuning="frozen", precision="int8")


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return train(settings, write_corpus(folder / "corpus.csv"), folder / "run")


@pytest.fixture(scope="module")
def graded(trained):
    return Scorer.load(trained["run"])


@pytest.fixture
def here(trained, tmp_path):
    return shutil.copytree(Path(trained["run"]).parent, tmp_path / "here")


@pytest.mark.parametrize("prompt", ["small 3", "pair", "single", "never seen"])
def test_a_rare_prompt_is_graded_by_what_its_rubric_shares(graded, prompt):
    rng, levels = np.random.default_rng(1), np.arange(20) % 5
    scores = graded.score([essay("space", level / 4, rng) for level in levels], prompt)
    assert qwk(levels, np.array([GRADES.index(score.score) for score in scores])) > 0.7


def test_grades_are_reported_and_written_as_letters(trained, graded, here):
    assert trained["qwk"] > 0.7
    assert "small 3" in trained["pooled_prompts"] and "big" not in trained["pooled_prompts"]
    assert "F to A" in Path(trained["page"]).read_text(encoding="utf-8")
    assert evaluate(graded, here / "corpus.csv")["qwk"] == trained["qwk"]
    score_file(graded, here / "corpus.csv", here / "out.csv")
    with (here / "out.csv").open(encoding="utf-8-sig") as file:
        assert {row["provisional_score"] for row in csv.DictReader(file)} == set(GRADES)


def test_nothing_that_only_a_few_essays_say_is_stored(graded):
    arrays, buckets = graded.arrays, len(graded.validity.word_counts)

    def count(*words):
        first, *second = (zlib.crc32(word.encode()) for word in words)
        if second:
            return graded.validity.pair_counts[(first * 1_000_003 + second[0]) % buckets]
        return graded.validity.word_counts[first % buckets]

    assert count("is") > 0 and count("is", "near") > 0
    assert [count(SECRET[0]), count(*SECRET[:2]), count(*SECRET[1:])] == [0, 0, 0]
    vocabulary = graded.backbone.tokenizer.vocabulary
    secret, unused = ([vocabulary.index(word) for word in x] for x in (SECRET, COMMON[3:6]))
    for name, array in arrays.items():
        if array.shape[-1:] == (len(vocabulary),) and name != "screen/usual":
            np.testing.assert_array_equal(array[..., secret], array[..., unused], name)


def test_no_output_replaces_a_file_of_another_kind(graded, here, monkeypatch):
    monkeypatch.chdir(here)
    (here / "roster.csv").write_text("name,class\nAda,4\n")
    before = {path: path.read_bytes() for path in here.rglob("*") if path.is_file()}
    for out in ("roster.csv", "corpus.csv"):
        with pytest.raises(UserError, match="choose another --out"):
            score_file(graded, "corpus.csv", out)
    for out in ("run/run.html", "run/report.html", "run/summary.html"):
        with pytest.raises(UserError, match="a run's own files"):
            evaluate(graded, "corpus.csv", out)
    assert {path: path.read_bytes() for path in here.rglob("*") if path.is_file()} == before
    for _ in range(2):
        score_file(graded, "corpus.csv", "scored.csv")


def test_training_again_reports_on_todays_inputs_or_refuses(settings, trained, here, monkeypatch):
    data = write_corpus(here / "corpus.csv", schools=("east", "west"))
    # As an earlier release described it, before there were these two.
    manifest = json.loads(stored := (here / "run/run.json").read_text())
    del manifest["description"]["text_fingerprint"], manifest["description"]["settings"]["rank"]
    (here / "run/run.json").write_text(json.dumps(manifest))
    monkeypatch.setattr(pipeline, "Fitting", None)
    again = train(settings, data, here / "run")
    assert list(again["subgroups"]["school"]) == ["east", "west"]
    assert again["minutes"] == trained["minutes"]
    (here / "run/run.json").write_text(stored)
    assert "east" in (here / "run/report.html").read_text(encoding="utf-8")
    data.write_bytes(data.read_bytes().replace(b". the", b". The"))
    with pytest.raises(UserError, match="holds a different run"):
        train(settings, data, here / "run")


def test_a_damaged_run_is_named(settings, here):
    (here / "run/summary.json").write_text('{"qwk": 0.')
    with pytest.raises(UserError, match=r"summary\.json: damaged"):
        train(settings, here / "corpus.csv", here / "run")
    manifest = json.loads((here / "run/run.json").read_text())
    del manifest["description"]["settings"]
    (here / "run/run.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"run\.json: damaged"):
        Scorer.load(here / "run")
    save_tensors(here / "run/best.safetensors", {"weight": np.ones(2)}, "record", {"step": 1})
    with pytest.raises(UserError, match="holds no essay scorer"):
        Scorer.load(here / "run")


def test_a_scorer_of_format_1_still_scores(essay_run, essay_file, tmp_path, capsys):
    weights = shutil.copytree(essay_run["run"], tmp_path / "run") / "best.safetensors"
    arrays, record = load_tensors(weights, "record")
    new = ("padding/", "copied/", "intervals/", "/spreads", "/fluency")
    arrays = {name: x for name, x in arrays.items() if not any(part in name for part in new)}
    record["scales"] = [scale[:5] for scale in record["scales"]]
    del record["format"], record["grades"], record["columns"]["grades"]
    save_tensors(weights, arrays, "record", record)
    # The head was fitted to vectors without [CLS] and [SEP], which format 1 includes.
    assert evaluate(Scorer.load(weights.parent), essay_file)["qwk"] > 0.4
    assert "from an earlier release" in capsys.readouterr().err
