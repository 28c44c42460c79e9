"""Scores in points, each a function of counts that add up over examples.

That makes a bootstrap sample a weighted sum. Matthews correlation runs from -100 to 100, and
the others from 0 to 100.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from sacrebleu.metrics import BLEU

from skipnet.lm.tasks.task import Task

type Counts = Int[np.ndarray, "examples counts"]


def counts_of(task: Task, predictions: Sequence[str], answers: Sequence[str]) -> Counts:
    """A row for each example: a cell of the confusion matrix, or BLEU's n-gram counts."""
    pairs = zip(predictions, answers, strict=True)
    if words := task.words:
        # A one-hot confusion matrix, with a last column for a prediction that is no label.
        cells = np.zeros((len(answers), len(words) + 1, len(words) + 1), np.int8)
        for row, (predicted, answer) in enumerate(pairs):
            cells[row, words.index(answer), [*words, predicted].index(predicted)] = 1
        return cells.reshape(len(answers), -1)
    chinese = task.languages is not None and task.languages[1] == "zh"
    bleu = BLEU(tokenize="zh" if chinese else "13a", effective_order=True)
    scores = (bleu.sentence_score(predicted, [answer]) for predicted, answer in pairs)
    return np.array([[*s.counts, *s.totals, s.sys_len, s.ref_len] for s in scores])


def scores_of(task: Task, total: Int[np.ndarray, " counts"]) -> dict[str, float]:
    if not task.words:
        *grams, length, reference = total.tolist()
        return {"bleu": BLEU.compute_bleu(grams[:4], grams[4:], length, reference, "exp").score}
    confusion = total.reshape(len(task.words) + 1, -1) / total.sum()
    true, predicted, right = confusion.sum(1), confusion.sum(0), confusion.diagonal()
    f1 = 2 * right / np.maximum(true + predicted, 1e-12)
    spread = np.sqrt(max(0, (1 - true @ true) * (1 - predicted @ predicted)))
    scores = {
        "accuracy": right.sum(),
        "f1": f1[1] if len(task.words) == 2 else f1[true + predicted > 0].mean(),
        "matthews": (right.sum() - true @ predicted) / spread if spread > 1e-7 else 0,
    }
    return {name: 100 * float(value) for name, value in scores.items()}


def score_of(task: Task, counts: Counts) -> float:
    return scores_of(task, counts.sum(0))[task.metric]


def majority_score(task: Task, answers: Sequence[str]) -> float:
    """Of always giving the commonest answer."""
    commonest = max(task.words, key=answers.count)
    return score_of(task, counts_of(task, [commonest] * len(answers), answers))
