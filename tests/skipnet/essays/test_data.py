import csv
import json

import numpy as np
import openpyxl
import pytest

from runkit.errors import UserError
from skipnet.essays.agreement import qwk
from skipnet.essays.data.reading import read_essays
from skipnet.essays.data.scales import Scale, parse_ranges, scales_of
from skipnet.essays.data.splits import listed_split, random_split
from skipnet.essays.settings import EssayColumns, ScoredColumns
from skipnet.tables import write_csv

TEXTS = ['\u201cCaf\xe9\u201d\u2026 she said, "no".\n\nThen; left', "Short"]
QUOTED = '"' + TEXTS[0].replace('"', '""') + '"'
SAVED = {
    "plain.csv": f"prompt,essay,score\n1,{QUOTED},2.5\n2,Short,\n".encode(),
    "excel.csv": f"Term 1\n\nPrompt;ESSAY;Score\n1,0;{QUOTED};2,5\n;;\n2;Short;NA\n".replace(
        "\n", "\r\n"
    ).encode("cp1252"),
    "unicode.txt": f"essay_set\tfull text\tscore\n1\t{QUOTED}\t2.50\n2\tShort\t\n".encode("utf-16"),
    "lines.jsonl": "\n".join(
        json.dumps({"Text": text, "prompt": prompt, "score": score})
        for text, prompt, score in zip(TEXTS, (1, 2.0), (2.5, None), strict=True)
    ).encode(),
}


def read(path, content=None, **columns):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_essays(path, ScoredColumns(**columns))[1]


def assert_is_the_sample(essays):
    assert (essays.texts.tolist(), essays.prompts.tolist()) == (TEXTS, ["1", "2"])
    np.testing.assert_array_equal(essays.scores, [[2.5], [np.nan]])


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_essays(name, tmp_path):
    assert_is_the_sample(read(tmp_path / name, SAVED[name]))


def test_a_workbook_is_read_unless_two_sheets_fit(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Marks")
    for row in [["Term 1"], [], ["Prompt", "Essay", "Score"], [1, TEXTS[0], 2.5], [], [2, "Short"]]:
        sheet.append([None, *row])
    book.save(path := tmp_path / "a.XLSX")
    assert_is_the_sample(essays := read(path))
    assert essays.wheres[1].endswith("Marks, row 6")
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(UserError, match="the sheets Marks, Marks Copy all fit"):
        read(path)


def test_a_single_column_keeps_its_commas_and_line_breaks(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"essay\n{QUOTED}\nWell, yes\n", encoding="utf-8")
    assert read_essays(path, EssayColumns())[1].texts.tolist() == [TEXTS[0], "Well, yes"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("essay,score\na,1\nb,absent\n", "line 3: score is 'absent'"),
        ("essay,score\na,A\nb,B\nc,7\n", "line 4: score is '7'; give one of F D C B A"),
        ("essay,score\na,3/5\nb,3/10\n", "line 2: score is '3/5'"),
        ("essay,grade\na,9\n", "may be the score or the school year"),
        ('essay,score\na,"1,000"\n', "score is '1,000'"),
        ("essay,text,score\na,b,1\n", "both essay and text; choose with --text-column"),
        ("essay,score\nfirst line\nsecond line,1\n", "line 2: has 1 cells"),
        ("essay,prompt,score\na,1,1\nb,,1\n", "line 3: names no prompt"),
        ("essay,points\na,1\n", "has no column named score, only essay, points"),
        ("essay,score\n", "no rows"),
        ("essay,score\n" + "a" * 200_001 + ",1\n", "line 2: is over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_is_named(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.csv", content)


def test_asap_is_read_whole_with_its_punctuation(asap, asap_file):
    table, essays, _ = asap
    lines = [line.split(b"\t") for line in asap_file.read_bytes().splitlines()[1:]]
    assert len(essays) == len(lines) == 12_978
    assert essays.scores[:, 0].tolist() == [float(cells[6]) for cells in lines]
    for text, cells in zip(essays.texts, lines, strict=True):
        is_utf8 = cells[2].decode(errors="ignore").encode() == cells[2]
        expected = cells[2].decode("utf-8" if is_utf8 else "cp1252", "replace")
        expected = expected.replace("\ufffd", "\x9d")
        assert text.replace('"', "").strip() == expected.replace('"', "").strip()
    stored, text = asap_file.read_bytes(), " ".join(essays.texts)
    assert "â€" not in text and stored.count("\u2019".encode()) > 50
    assert text.count("\u2019") == stored.count("\u2019".encode()) + stored.count(b"\x92")
    by_id = dict(zip(table.column("essay_id"), essays.texts, strict=True))
    assert by_id["1"].startswith("Dear local")
    assert by_id["10534"].startswith('"When they')
    assert 'living. "I love to' in by_id["8"]
    assert sum('""' in text for text in essays.texts) < 40
    kappas = [qwk(*essays.raters[essays.prompts == p, 0].T) for p in "12345678"]
    assert np.mean(kappas) == pytest.approx(0.754, abs=1e-3)
    split = listed_split(table, None, asap_file.parent / "folds", 0)
    assert list(map(len, split)) == [7787, 2593, 2598]


def test_a_file_like_asaps_is_split_by_its_folds(tmp_path):
    lines = [b"essay_id\tessay_set\tessay\trater1_domain1\trater2_domain1\tdomain1_score"]
    texts = [b'"She said ""no"", twice"', b'"Yes, well"', b'"It\x92s "open"', b"Plain"]
    lines += [b"%d\t1\t%s\t1\t2\t3" % (n, text) for n, text in enumerate(texts)]
    (path := tmp_path / "a.tsv").write_bytes(b"\r\n".join(lines))
    table, essays, _ = read_essays(path, ScoredColumns())
    assert essays.texts.tolist() == [
        'She said "no", twice',
        "Yes, well",
        'It\u2019s "open',
        "Plain",
    ]
    assert essays.raters.tolist() == [[[1, 2]]] * 4
    with pytest.raises(UserError, match=r"fold_0_train_ids\.txt: missing"):
        listed_split(table, None, tmp_path, 0)
    for part, ids in {"train": "3\n0\n99\n", "dev": "1\n", "test": "2\n"}.items():
        (tmp_path / f"fold_0_{part}_ids.txt").write_text(ids)
    assert [rows.tolist() for rows in listed_split(table, None, tmp_path, 0)] == [[0, 3], [1], [2]]
    (tmp_path / "fold_0_test_ids.txt").write_text("1\n")
    with pytest.raises(UserError, match="lists 1 in two parts"):
        listed_split(table, None, tmp_path, 0)


def scored(scores, tmp_path):
    rows = "".join(f"essay {index},{score}\n" for index, score in enumerate(scores))
    return read(tmp_path / "a.csv", "essay,score\n" + rows)


@pytest.mark.parametrize(
    ("scores", "declared", "expected"),
    [
        ([1, 1.5, 3, 2], (), (1, 3, 0.5)),
        ([10, 30, 40], (), (10, 40, 10)),
        ([2, 2], (), (2, 2, 1)),
        ([2, 4], ["0:5"], (0, 5, 1)),
        ([1, 2, 3, 99], ["ALL=0:100:0.5"], (0, 100, 0.5)),
    ],
)
def test_a_scale_is_found_or_declared(scores, declared, expected, tmp_path):
    found = scales_of(scored(scores * 5, tmp_path), ["score"], parse_ranges(declared))
    assert found == [Scale("all", 0, *expected, rubric=0)]


@pytest.mark.parametrize(
    ("scores", "declared", "message"),
    [
        ([1, 2, 3, 99] * 3, (), "line 5: score is 99, far from"),
        ([1, 2, 7] * 4, ["0:5"], "line 4: score is 7, which is not on the scale"),
        ([1, 2], (), "has 2 different essays"),
        ([0.0001, 2, 3] * 4, (), "1,001 levels"),
        ([1, 2] * 5, ["5-1"], "give LOW:HIGH"),
    ],
)
def test_a_doubtful_scale_is_refused(scores, declared, message, tmp_path):
    with pytest.raises(UserError, match=message):
        scales_of(scored(scores, tmp_path), ["score"], parse_ranges(declared))


@pytest.mark.parametrize(
    ("cells", "grades", "expected"),
    [
        (["A", "c", "F", "-"], None, [4, 2, 0, np.nan]),
        (["B+", "B", "A\u2212"], None, [9, 8, 10]),
        (["A*", "E", "U"], None, [6, 1, 0]),
        (["B2", "a1"], None, [3, 0]),
        (["High", "low"], None, [2, 0]),
        (["gut", "Sehr gut"], ("schlecht", "gut", "sehr gut"), [1, 2]),
        (["3/5", "4.5 / 5"], None, [3, 4.5]),
        (["85%", "70"], None, [85, 70]),
    ],
)
def test_grades_count_by_their_rank(cells, grades, expected, tmp_path):
    content = "essay,score\n" + "".join(f"text,{cell}\n" for cell in cells)
    found = read(tmp_path / "a.csv", content, grades=grades)
    np.testing.assert_array_equal(found.scores[:, 0], expected)


def test_prompts_share_a_rubric_when_their_scores_could_be_one_sample(tmp_path):
    prompts = {"a": [0, 1, 2, 3] * 30, "b": [0, 1, 2, 3, 4] * 30, "c": [10, 35, 61] * 20}
    prompts |= {"few": [1, 2, 3, 4] * 2, "pair": [20, 44], "odd": [700, 900]}
    rows = [f"{name},{name} {n},{x}" for name, own in prompts.items() for n, x in enumerate(own)]
    essays = read(tmp_path / "a.csv", "\n".join(["prompt,essay,score", *rows]))
    scales = {scale.prompt: scale[2:] for scale in scales_of(essays, ["score"], {})}
    assert (scales["few"], scales["pair"]) == (scales["b"], scales["c"])
    assert len({scales[name][-1] for name in "abc"}) == 3
    assert "odd" not in scales


def test_the_random_split_keeps_copies_together_in_any_order(essay_file):
    essays = read(essay_file)
    essays = essays.take(np.r_[: len(essays), :20])
    essays.texts[-20:] = [f" {text.upper()}" for text in essays.texts[-20:]]

    def parts(essays, seed=0):
        return [set(essays.digests()[rows]) for rows in random_split(essays, seed)]

    assert list(map(len, parts(essays))) == [72, 24, 24]
    assert parts(essays) == parts(essays.take(np.arange(len(essays))[::-1])) != parts(essays, 1)


def test_written_cells_are_never_formulas(tmp_path):
    write_csv(path := tmp_path / "a.csv", [["=1+1", " @CAPS1", "-2+3", "-2.5", "a;=b", TEXTS[0]]])
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert next(csv.reader(file)) == ["'=1+1", "' @CAPS1", "'-2+3", "-2.5", "a;=b", TEXTS[0]]
    assert '"a;=b"' in path.read_text(encoding="utf-8")


def test_a_stray_byte_changes_no_name_in_another_row(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("name,essay\nSøren Åberg,Hi\nAnn,".encode() + b"\xa35")
    table, essays, _ = read_essays(path, EssayColumns())
    assert (table.column("name")[0], essays.texts[1]) == ("Søren Åberg", "£5")


def test_grades_that_no_cell_holds_are_named(tmp_path):
    with pytest.raises(UserError, match="no cell is one of --grades; score holds 1, 2"):
        read(tmp_path / "a.csv", "essay,score\na,1\nb,2\n", grades=("weak", "strong"))
