"""Each task's file format, on small files that the tests write."""

import csv
import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skipnet.lm.tasks.holdout import hold_out
from skipnet.lm.tasks.reading import read_examples
from skipnet.lm.tasks.task import Example, task_named

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)
TEXT = st.text("ab é中,;|'\"{}<&\u2028", max_size=12).map("x{}y".format)
ROWS = st.lists(st.tuples(TEXT, TEXT, st.booleans()), min_size=1, max_size=5)


def read(task, files, split="test"):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return read_examples(task_named(task), Path(folder), split)


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(
    ("task", "header", "line", "text"),
    [
        ("SST-2", "sentence\tlabel\n", "{a}\t{n}\n", "{a}\n"),
        ("CoLA", "", "gj04\t{n}\t*\t{a}\n", "{a}\n"),
        ("MRPC", "Quality\t#1 String\t#2 String\n", "{n}\t{a}\t{b}\n", "{a}\n{b}\nSame?\n"),
        ("RTE", "sentence1\tsentence2\tlabel\n", "{a}\t{b}\t{word}\n", "{a}\nClaim: {b}\n"),
    ],
    ids=["sst2", "cola", "mrpc", "rte"],
)
@seeded
@given(rows=ROWS)
def test_glues_unquoted_tables(task, header, line, text, rows):
    cells = [
        {"a": a, "b": b, "n": int(y), "word": "not_" * (not y) + "entailment"} for a, b, y in rows
    ]
    table = header + "".join(line.format(**row) for row in cells)
    words = ["negative", "positive"] if task == "SST-2" else ["no", "yes"]
    found = read(task, {f"{task}/dev.tsv": table, f"{task}/train.tsv": ""})
    assert found == [(text.format(**row), words[row["n"]]) for row in cells]


@seeded
@given(ROWS)
def test_qnli_and_instructions_as_json_lines(rows):
    records = [{"text_a": a, "text_b": b, "label": "entailment"} for a, b, _ in rows]
    found = read("qnli", {"dev.jsonl": json_lines(records)})
    assert found == [(f"{a}\nText: {b}\n", "yes") for a, b, _ in rows]
    for record in (
        lambda a, b: {"instruction": "Do.", "input": a, "output": b},
        lambda a, b: {"instruction": "Do.", "context": a, "response": b},
        lambda a, b: {"instruction": "Do.", "instances": [{"input": a, "output": b}]},
    ):
        files = {"train.jsonl": json_lines(record(a, b) for a, b, _ in rows)}
        assert read("instructions", files, "train") == [(f"Do.\n{a}\n", b) for a, b, _ in rows]


@seeded
@given(ROWS)
def test_translations_as_lines_and_as_xml(rows):
    sides = list(zip(*rows, strict=True))[:2]
    lines = ["\n".join(side) + "\n" for side in sides]
    xml = [
        "<doc>" + "".join(f"<seg> {escape(s)} </seg>" for s in side) + "</doc>" for side in sides
    ]
    for names, contents in [
        (["val.de", "val.en"], lines),
        (["test.de-en.src.de", "test.de-en.ref.refA.en"], lines),
        (["tst2010.en-de.de.xml", "tst2010.en-de.en.xml"], xml),
    ]:
        other_way = {"test.en-de.src.en": "no", "test.en-de.ref.refA.de": "nein"}
        found = read("de-en", dict(zip(names, contents, strict=True)) | other_way)
        assert found == [(f"{a}\n", b) for a, b, _ in rows]


@seeded
@given(ROWS)
def test_your_own_table(rows):
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "a.csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("Q", "A"), *((f"{a}\n{a}", b) for a, b, _ in rows)])
        found = read_examples(task_named("mine", "Say: {q}!", "a"), path, "train")
    assert found == [(f"{a}\n{a}!", b) for a, b, _ in rows]


def test_held_out_sentences_take_their_phrases_with_them():
    texts = [text for n in range(20) for text in (f"a{n} b{n} .", f"a{n} b{n}", f"A{n}")]
    training, held = hold_out(task_named("sst2"), [Example(t, "positive") for t in texts], 4, 0)
    assert [example.text[-1] for example in held] == ["."] * 4
    assert len(training) == 48
