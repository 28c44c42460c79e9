import pytest

from runkit.errors import UserError
from skipnet.lm.tasks.holdout import hold_out
from skipnet.lm.tasks.reading import read_examples, with_labels_of
from skipnet.lm.tasks.task import task_named


@pytest.mark.parametrize(
    ("task", "path", "split", "count", "first_answer"),
    [
        ("sst2", "glue", "test", 872, "positive"),
        ("SST-2", "glue/SST-2/train.tsv", "train", 67349, "negative"),
        ("mrpc", "glue/MRPC", "train", 3668, "yes"),
        ("mrpc", "glue/MRPC", "test", 408, "yes"),
        ("rte", "glue", "train", 2490, "no"),
        ("cola", "glue", "train", 8551, "yes"),
        ("cola", "glue", "test", 1043, "yes"),
        ("qnli", "glue", "train", 8999, "no"),
        ("qnli", "glue", "test", 5463, "yes"),
        ("multi30k", "multi30k", "train", 29000, "Two young"),
        ("multi30k", "multi30k/val", "test", 1014, "A group of men"),
        ("wmt23-en-de", "wmt23", "test", 557, ""),
        ("de-en", "wmt23", "test", 549, ""),
        ("en-zh", "wmt23/generaltest2023.en-zh.src.en", "test", 2074, ""),
        ("en-zh", "wmt_train", "train", 15406, ""),
        ("iwslt", "iwslt17", "test", 888, "Last year"),
        ("iwslt", "iwslt17/IWSLT17.TED.tst2010.en-de", "test", 1568, ""),
        ("instructions", "dolly/dev.jsonl", "train", 1000, ""),
        ("instructions", "self_instruct/seed_tasks.jsonl", "train", 175, "Yes, you can"),
    ],
)
def test_the_real_files_are_read_whole(texts, task, path, split, count, first_answer):
    examples = read_examples(task_named(task), texts / path, split)
    assert len(examples) == count
    assert examples[0].answer.startswith(first_answer)


def test_held_out_sst2_sentences_share_no_phrase_with_training(texts):
    task = task_named("sst2")
    training, held = hold_out(task, read_examples(task, texts / "glue", "train"), 100, seed=0)
    assert len(held) == 100
    assert len(training) > 65_000
    held_texts, training_texts = (
        [f" {e.text.strip()} " for e in part] for part in (held, training)
    )
    assert not any(text in "\n".join(held_texts) for text in set(training_texts))
    corpus = "\n".join(training_texts)
    assert not any(text in corpus for text in held_texts)


def test_your_own_labels_are_found_in_any_spelling(tmp_path):
    path = tmp_path / "reviews.csv"
    path.write_text("Review,Stars\n" + "a {b},Good\nc,good. \nd,1.0\ne,1\n" * 2)
    task = with_labels_of(task_named("mine", "Rate {{it}}: {review}\\nStars:", "stars"), path)
    assert (task.words, task.instruction) == (["1.0", "Good"], "Rate {it}: ")
    examples = read_examples(task, path, "train")
    assert examples[:2] == [("a {b}\nStars:", "Good"), ("c\nStars:", "Good")]

    path.write_text("review,stars\na,good\nb,great\n")
    with pytest.raises(UserError, match="line 3: stars is 'great', not one of"):
        read_examples(task, path, "test")


def test_translations_that_do_not_line_up_are_refused(tmp_path):
    (tmp_path / "a.de").write_text("eins\nzwei\ndrei\n")
    for english, message in [
        ("one\ntwo\n", "3 lines but a.en has 2"),
        ("one\n\nthree\n", "line 2"),
    ]:
        (tmp_path / "a.en").write_text(english)
        with pytest.raises(UserError, match=message):
            read_examples(task_named("de-en"), tmp_path / "a", "test")
