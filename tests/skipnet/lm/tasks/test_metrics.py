from functools import partial

import numpy as np
import pytest
import sacrebleu
from sklearn import metrics

from skipnet.intervals import paired_interval
from skipnet.lm.tasks.metrics import counts_of, majority_score, score_of, scores_of
from skipnet.lm.tasks.reading import read_examples
from skipnet.lm.tasks.task import Task, task_named


@pytest.mark.parametrize("words", ["ab", "abcd"])
@pytest.mark.parametrize("seed", range(3))
def test_classification_scores_are_scikit_learns(words, seed):
    rng, task = (
        np.random.default_rng(seed),
        Task("t", "{x}", "y", "accuracy", {w: w for w in words}),
    )
    true = rng.choice(list(words), 60)
    predicted = np.where(rng.random(60) < 0.5, true, rng.choice(list(words), 60))
    averaging = {"pos_label": "b"} if len(words) == 2 else {"average": "macro"}
    assert scores_of(
        task, counts_of(task, predicted.tolist(), true.tolist()).sum(0)
    ) == pytest.approx(
        {
            "accuracy": 100 * metrics.accuracy_score(true, predicted),
            "f1": 100 * metrics.f1_score(true, predicted, **averaging),
            "matthews": 100 * metrics.matthews_corrcoef(true, predicted),
        }
    )


def test_the_majority_class_scores():
    answers = ["yes", "yes", "yes", "no"]
    scores = [majority_score(task_named(name), answers) for name in ("rte", "mrpc", "cola")]
    assert scores == pytest.approx([75, 600 / 7, 0])


@pytest.mark.parametrize(("name", "tokenizer"), [("en-de", "13a"), ("en-zh", "zh")])
def test_bleu_is_sacrebleus_corpus_score(texts, name, tokenizer):
    task = task_named(name)
    references = [example.answer for example in read_examples(task, texts / "wmt23", "test")[:50]]
    predictions = [text[len(text) // 3 :] + text[:4] for text in references]
    expected = sacrebleu.corpus_bleu(predictions, [references], tokenize=tokenizer).score
    assert 20 < expected < 90
    assert score_of(task, counts_of(task, predictions, references)) == pytest.approx(expected)


def test_the_paired_interval_is_near_the_normal_one():
    task, answers = task_named("rte"), ["yes"] * 400
    first, second = (counts_of(task, ["yes"] * n + ["no"] * (400 - n), answers) for n in (240, 200))
    half_width = 196 * np.sqrt(0.1 * 0.9 / 400)
    assert paired_interval(partial(score_of, task), first, second) == pytest.approx(
        (10 - half_width, 10 + half_width), abs=0.4
    )
