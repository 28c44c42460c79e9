"""python -m benchmarks.essays.few_essays

A default run on 120 of fold 0's training essays for each prompt, and then 100 test essays of each:
its intervals and its review, and whether its reasons are true.
"""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import show
from benchmarks.essays.inputs import ASAP, fold_0, some
from skipnet.essays.api import Scorer, load_recipe, train
from skipnet.essays.data.splits import listed_split
from skipnet.essays.report.baselines import baseline_scores
from skipnet.essays.report.measuring import report_of
from skipnet.essays.report.reasons import reasons_for
from skipnet.tables import write_csv

TRAINED, TESTED, ALTERED = 120, 100, 6
SHOWN = "qwk", "length_only_qwk", "coverage", "review"


def first_half(text):
    return " ".join((words := text.split())[: len(words) // 2])


ALTERATIONS = {
    "the second half is cut": first_half,
    "commas and capitals are removed": lambda text: text.replace(",", "").lower(),
    "longer words are spelt backwards": lambda text: re.sub(
        r"[a-z]{4,}", lambda word: word[0][::-1], text
    ),
}


def changes_in_points(scorer, reading, alter):
    """The mean size of the change in each part, in shares of the scale."""
    examples, changes = reading.examples, []
    for marker in reading.markers:
        marked = examples.take(marker.scale.scored(examples.essays))
        before = marked.take(np.arange(ALTERED))
        texts = np.array([alter(text) for text in before.essays.texts], object)
        after = scorer.examples(replace(before.essays, texts=texts))[0]
        old, new = (np.array(reasons_for(marker, x, marked)[:3]) for x in (before, after))
        changes.append(abs(new - old).mean(1) / (marker.scale.high - marker.scale.low))
    return dict(zip(("length", "mechanics", "content"), np.mean(changes, 0), strict=True))


def main():
    table, essays, _ = fold_0()
    split = listed_split(table, None, ASAP.parent / "folds", 0)
    with tempfile.TemporaryDirectory() as folder:
        data, rows = Path(folder, "marked.csv"), some(essays, split.train, TRAINED)
        write_csv(data, [table.names, *(table.rows[row] for row in rows)])
        settings = replace(load_recipe("configs/essays_asap.toml"), fold=None, tuning=None)
        trained = train(settings, data, Path(folder, "run"))
        scorer = Scorer.load(trained["run"])
    show("cross-validated", **{key: trained[key] for key in (*SHOWN, "learning_curve", "minutes")})

    reading = scorer.read(tested := essays.take(some(essays, split.test, TESTED)))
    baselines = dict(zip(scorer.scales, scorer.record["baselines"], strict=True))
    simple = baseline_scores(baselines, tested, reading.words)
    report = report_of(scorer, tested, reading.scores(), simple, scorer.columns, {})
    show("test essays", **{key: report[key] for key in SHOWN})
    for name, alter in ALTERATIONS.items():
        show("reasons", alteration=name, **changes_in_points(scorer, reading, alter))


if __name__ == "__main__":
    main()
