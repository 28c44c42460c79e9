"""A teacher's few marked essays, in a workbook with word grades. The essays are simulated."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from runkit.errors import UserError
from skipnet.essays.api import EssayColumns, Scorer, TrainSettings, evaluate, score_file, train
from skipnet.essays.data.reading import Essays
from skipnet.essays.training import cross_validation
from tests.skipnet.essays.small import essay, write_essays
from tests.skipnet.essays.test_runs import rows_of

pytestmark = pytest.mark.xdist_group("essays")
GRADES = ["Emerging", "Developing", "Proficient", "Advanced"]


def write_class(path, count, seed, shuffled=False):
    """With a title, a blank row, a formula and a second sheet."""
    rng, book = np.random.default_rng(seed), openpyxl.Workbook()
    book.active.title, sheet = "Notes", book.create_sheet("Marks")
    book["Notes"]["A1"] = "=1+1"
    for row in (["Autumn term"], [], ["ID", "Essay", "Grade"]):
        sheet.append(row)
    for number in range(count):
        text = essay("rivers", number % 4 / 3, rng, int(rng.integers(6, 12)))
        sheet.append([f"=p{number}", text, GRADES[rng.integers(4) if shuffled else number % 4]])
        sheet.cell(sheet.max_row, 1).data_type = "s"
    sheet.insert_rows(6)
    book.save(path)
    return path


@pytest.fixture(scope="module")
def settings(bert_folder):
    return TrainSettings(model=str(bert_folder), window=64)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return write_class(tmp_path_factory.mktemp("class") / "marked.xlsx", 80, 0)


@pytest.fixture(scope="module")
def class_run(settings, marked):
    return train(settings, marked, marked.with_name("run"))


def test_a_few_essays_all_train_and_are_all_tested(class_run, settings, marked, monkeypatch):
    assert class_run["split"] == {"train": 80, "validation": 0, "test": 0}
    assert class_run["essays"] == 80 and class_run["verdict"]["decision"] == "fit to use"
    assert class_run["learning_curve"][-1] == {"essays": 64, "qwk": pytest.approx(class_run["qwk"])}
    assert "emerging to advanced" in Path(class_run["page"]).read_text(encoding="utf-8")
    monkeypatch.setattr(cross_validation, "BELOW_ESSAYS", 0)
    assert train(settings, marked, class_run["run"]) == class_run


def test_shuffled_grades_are_not_to_be_used_and_scoring_says_so(settings, tmp_path, capsys):
    report = train(settings, write_class(tmp_path / "a.xlsx", 80, 0, True), tmp_path / "run")
    assert report["verdict"]["decision"] == "do not use" and abs(report["qwk"]) < 0.3
    capsys.readouterr()
    scorer = Scorer.load(tmp_path / "run")
    scorer.score(["The vivid river."])
    result = score_file(scorer, tmp_path / "a.xlsx", tmp_path / "out.csv")
    assert capsys.readouterr().err.count("Verdict: do not use") == 2
    assert result["verdict"] == report["verdict"]


def test_a_scored_workbook_keeps_its_sheets_and_explains_each_score(class_run, marked, tmp_path):
    scorer, new = Scorer.load(class_run["run"]), write_class(tmp_path / "new.xlsx", 20, 1)
    for _ in range(2):
        score_file(scorer, new, out := tmp_path / "out.xlsx", review=0.2, reasons_from=marked)
    book = openpyxl.load_workbook(out)
    assert book["Notes"]["A1"].value == "=1+1"
    given = list(openpyxl.load_workbook(new)["Marks"].values)
    assert [row[:3] for row in book["Marks"].values] == given
    assert all(cell.data_type != "f" for row in book["Marks"] for cell in row)

    header, *body = (row for row in book["Marks"].values if row[1])
    rows, rank = [dict(zip(header, row, strict=True)) for row in body], scorer.grades[0].index
    assert sum(row["predicted_score"] is None for row in rows) == 4
    assert np.mean([row["provisional_score"] == row["Grade"].lower() for row in rows]) > 0.7
    for row in rows:
        own = rank(row["provisional_score"])
        if row["predicted_score"]:
            assert rank(row["lowest_likely_score"]) <= own <= rank(row["highest_likely_score"])
        above, below = row["similar_essay_above"], row["similar_essay_below"]
        assert int(above[2:]) % 4 > own if above else own == 3
        assert int(below[2:]) % 4 < own if below else own == 0

    book.save(out)
    with pytest.raises(UserError, match="not a workbook as score left it"):
        score_file(scorer, new, out)


def test_a_csv_file_becomes_a_workbook_of_text(scorer, tmp_path):
    (data := tmp_path / "new.csv").write_text("essay,prompt\n=HYPERLINK(1),rivers\n")
    score_file(scorer, data, tmp_path / "out.xlsx")
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=HYPERLINK(1)", "s")


def test_the_points_follow_what_changed(scorer, essay_file, tmp_path):
    """The two essays differ in their adjectives, and not in their length."""
    rng = np.random.default_rng(0)
    texts = [essay("rivers", quality, rng, 8) for quality in (0, 1)]
    (data := tmp_path / "new.jsonl").write_text(json.dumps([{"essay": text} for text in texts]))
    score_file(scorer, data, tmp_path / "out.csv", prompt="rivers", reasons_from=essay_file)
    poor, good = (
        np.array([float(row[f"points_for_{x}"]) for x in ("length", "mechanics", "content")])
        for row in rows_of(tmp_path / "out.csv")
    )
    length, _, content = good - poor
    estimates = scorer.score_essays(Essays.of(texts, ["rivers"] * 2, ["a", "b"])).marks.estimates
    assert (good - poor).sum() == pytest.approx(np.diff(estimates[:, 0]).item(), abs=0.03)
    assert content > 2 * abs(length)


def test_anchors_fix_a_new_prompts_scale(scorer, tmp_path):
    anchors = write_essays(tmp_path / "anchors.csv", ["farms"], 25)
    data = write_essays(tmp_path / "new.csv", ["farms"], 20, seed=1)
    anchored = scorer.anchored(anchors)
    report = evaluate(anchored, data)
    assert report["qwk"] > 0.7 and report["coverage"] > 0.7
    texts = [row["essay"] for row in rows_of(data)]
    assert anchored.score(texts, "farms")[4] == anchored.score(texts[4:5], "farms")[0]
    score_file(anchored, data, scored := tmp_path / "scored.csv")
    with pytest.raises(UserError, match="input"):
        score_file(scorer.anchored(scored), data, scored)
    with pytest.raises(UserError, match="has 10 marked essays on prompt 'farms'"):
        scorer.anchored(write_essays(anchors, ["farms"], 10))
    with pytest.raises(UserError, match="no marked essay on a prompt that is new"):
        scorer.anchored(write_essays(anchors, ["rivers"], 30))

    score_file(scorer, data, out := tmp_path / "out.csv", EssayColumns(score_range=("1:3:0.5",)))
    ranked = sorted(rows_of(out), key=lambda row: int(row["rank_in_this_file"]))
    given = [float(row["provisional_score"]) for row in ranked]
    assert given == sorted(given, reverse=True) and ranked[-1]["rank_in_this_file"] == "20"


def test_a_run_with_no_intervals_still_scores(scorer, essay_file, tmp_path):
    arrays = {key: x for key, x in scorer.arrays.items() if not key.startswith("intervals")}
    earlier = replace(scorer, arrays=arrays)
    score_file(earlier, essay_file, tmp_path / "out.csv")
    assert list(rows_of(tmp_path / "out.csv")[0])[-1] == "provisional_length_score"
    with pytest.raises(UserError, match="train again for --review"):
        score_file(earlier, essay_file, tmp_path / "out.csv", review=0.2)
