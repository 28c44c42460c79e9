import csv
import json

import numpy as np
import pytest
import torch
import transformers

from runkit.errors import UserError
from skipnet.lm.api import FixedLayers, Learned, classify_file
from skipnet.lm.commands import classify, generate
from skipnet.lm.commands.model_flags import ModelFlags
from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.runs.labels import Classifier
from skipnet.lm.runs.scoring import AfterPrompt, log_probabilities_after
from skipnet.lm.settings import DecodeSettings
from skipnet.lm.tasks.task import Task
from tests.skipnet.tiny import END

MOOD = Task("mood", "Mood:\n{text}\n", "label", "accuracy", {"0": "bad", "1": "good"})
STARS = Task("stars", "Rate:\n{text}\n", "stars", "accuracy", {s: s for s in ("1", "10", "2")})


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def generated(run, **flags):
    flags = {"decoding": DecodeSettings(max_new_tokens=4), "json": True} | flags
    return generate.main(generate.Flags(source=ModelFlags(run=run.directory.path), **flags))


def test_labels_that_start_alike_get_the_probabilities_that_transformers_gives(tiny, tiny_folder):
    prompt = tiny.encode("fine\n", raw=True, instruction="Rate:\n")
    one, zero, two = tiny.tokenizer.encode("102")
    peer = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    with torch.no_grad():
        logits = peer(torch.tensor([[*prompt.prefix, *prompt.rest, one]])).logits[0]
    first, second = logits[-2, [one, two]].softmax(0), logits[-1, [END, zero]].softmax(0)
    expected = [first[0] * second[0], first[0] * second[1], first[1]]
    [answer] = Classifier(tiny, STARS)([prompt])
    np.testing.assert_allclose(answer.probabilities, expected, rtol=1e-3)
    assert answer.text == STARS.words[np.argmax(expected)]


@pytest.mark.parametrize("policy", [Learned(), FixedLayers((1, 3))])
def test_teacher_forcing_after_a_prompt_skips_as_decoding_does(controlled, policy):
    model, prompt = controlled.using(policy), Prompt((5, 6, 7), (90, 14, 200, 31, 8))
    written = model.generate(prompt, max_new_tokens=7, ignore_end=True)
    assert 0 < written.skip_ratio < 4 / 6
    after = AfterPrompt(prompt, written.skipped[:1], model.policy)
    predicted = log_probabilities_after(model.engine, after, written.token_ids[:-1])
    assert predicted.argmax(1).tolist() == written.token_ids


def test_a_table_is_written_back_with_the_training_files_labels(tiny, run_of, tmp_path):
    run, data, out = run_of(MOOD), tmp_path / "new.csv", tmp_path / "labelled.csv"
    data.write_text('ID;Review\n007;"so; so"\n8;\n9;=1+1\n')
    flags = classify.Flags(
        file=data, out=out, source=ModelFlags(run=run.directory.path), column=["review"]
    )
    classify.main(flags)
    result = classify.main(flags)
    header, first, empty, last = rows_of(out)
    assert header == ["ID", "Review", "predicted_label", "probability_0", "probability_1"]
    assert (first[:2], empty, last[:2]) == (["007", "so; so"], ["8", *[""] * 4], ["9", "'=1+1"])
    prompts = [run.prompt(tiny, text) for text in ("so; so", "=1+1")]
    for row, expected in zip([first, last], tiny.classify(prompts, MOOD.words), strict=True):
        assert MOOD.labels[row[2]] == expected.text
        np.testing.assert_allclose(np.array(row[3:], float), expected.probabilities, atol=1e-6)
    assert (result["rows"], result["empty"], sum(result["labels"].values())) == (3, 1, 2)


@pytest.mark.parametrize(
    ("table", "out", "message"),
    [
        ("text\na\n", "new.csv", "is an input"),
        ("text\na\n", "other.csv", "is not a table that classify wrote"),
        ("text,predicted label\na,b\n", "out.csv", "has a column predicted_label already"),
        ("review\na\n", "out.csv", "no header line has the columns text"),
        ("text\na\n" + "b" * 300, "out.csv", "new.csv, line 3: the prompt has 307 tokens"),
    ],
)
def test_a_mistake_is_named_and_destroys_nothing(tiny, run_of, tmp_path, table, out, message):
    files = {tmp_path / "new.csv": table, tmp_path / "other.csv": "a,b\n"}
    for path, text in files.items():
        path.write_text(text)
    with pytest.raises(UserError, match=message):
        classify_file(tiny, run_of(MOOD), tmp_path / "new.csv", tmp_path / out)
    assert {path: path.read_text() for path in tmp_path.glob("*.csv")} == files


def test_generate_gives_the_label(tiny, run_of):
    run = run_of(STARS)
    result = generated(run, prompt=["fine"])
    [expected] = Classifier(tiny, STARS)([run.prompt(tiny, "fine")])
    assert generate.describe(result) == result["label"] == expected.text
    assert result["probabilities"] == dict(zip(STARS.words, expected.probabilities, strict=True))
    json.dumps(result)


def test_generate_reads_a_file_of_prompts(run_of, tmp_path):
    run, lines, records = run_of(MOOD), tmp_path / "a.txt", tmp_path / "a.jsonl"
    expected = generated(run, prompt=["one", "two"])["generations"]
    assert expected[0] != expected[1]
    lines.write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo\r\n")
    records.write_text('{"prompt": "one"}\n{"messages": [{"role": "user", "content": "two"}]}')
    for path in (lines, records):
        assert generated(run, prompts=path)["generations"] == expected

    records.write_text('{"prompt": "one"}\n{"prompt": " "}')
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: the prompt is empty"):
        generated(run, prompts=records)
