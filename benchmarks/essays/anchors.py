"""python -m benchmarks.essays.anchors RUN

Each prompt is left out of the heads in turn, and anchored with 30 of its training essays. All its
test essays are then scored. RUN is a frozen run on fold 0, and only reads the essays.
"""

import sys

import numpy as np

from benchmarks.common import show
from benchmarks.essays.inputs import ASAP, fold_0, some
from skipnet.essays.agreement import mean_qwk, qwk
from skipnet.essays.api import Scorer
from skipnet.essays.data.splits import listed_split
from skipnet.essays.heads.anchors import anchored
from skipnet.essays.heads.marking import Marker, estimates_of
from skipnet.essays.heads.ridge import fit_ridge, rarity_in
from skipnet.essays.report.baselines import baseline_scores, fit_baselines

TRAINED, ANCHORS, DRAWS = 200, 30, 20


def as_new(scorer, essays):
    """Read with none of their prompt's own probes or pasted passages."""
    examples, _, words = scorer.examples(essays.with_prompt("new"))
    return examples._replace(essays=essays), words


def left_out(scorer, known, scale, tested):
    own = known.essays.prompts == scale.prompt
    others, rest = np.flatnonzero(~own), [s for s in scorer.scales if s != scale]
    train, check = known.take(others[others % 5 > 0]), known.take(others[others % 5 == 0])
    head, kappas = fit_ridge(train, check, rest, rarity_in(train)), []
    marked, marked_words = as_new(scorer, known.essays.take(own))
    tested, words = as_new(scorer, tested)
    for seed in range(DRAWS):
        anchors = marked.take(rows := np.random.default_rng(seed).permutation(TRAINED)[:ANCHORS])
        markers = anchored(head, anchors, scale), Marker(scale, head, None)
        found = [mean_qwk(tested.essays, estimates_of([m], tested), [scale])[0] for m in markers]
        [baseline] = fit_baselines(anchors.essays, marked_words[rows], [scale])
        by_length = baseline_scores({scale: baseline}, tested.essays, words)[:, 0, 0]
        kappas.append([*found, qwk(tested.essays.scores[:, 0], by_length)])
    return np.mean(kappas, 0)


if __name__ == "__main__":
    scorer, (table, essays, _) = Scorer.load(sys.argv[1]), fold_0()
    assert not scorer.part("tuned"), "a tuned network has seen every prompt's scores"
    split = listed_split(table, None, ASAP.parent / "folds", 0)
    known, test = (
        scorer.examples(essays.take(some(essays, split.train, TRAINED)))[0],
        essays.take(split.test),
    )
    kappas = [left_out(scorer, known, s, test.take(s.scored(test))) for s in scorer.scales]
    for name, own in zip(("anchors", "no anchors", "length"), np.transpose(kappas), strict=True):
        show("left out", contestant=name, qwk=own.mean(), prompts=own.round(3).tolist())
