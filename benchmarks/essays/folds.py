"""python -m benchmarks.essays.folds RECIPE FOLDER

Trains a recipe on each of ASAP's five folds, in FOLDER/0 to FOLDER/4, and averages the reports.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import show
from benchmarks.essays.inputs import ASAP
from skipnet.essays.api import load_recipe, train

FOLDS, REVIEWED = 5, 0.2


def figures_of(report):
    [review] = [point for point in report["review"] if point["share"] == REVIEWED]
    names = "qwk", "length_only_qwk", "human_qwk", "coverage", "flagged", "minutes"
    return {name: report[name] for name in names} | {
        "reviewed_qwk": review["qwk"],
        "randomly_reviewed_qwk": review["random_qwk"],
        "prompts": [own["qwk"] for own in report["prompts"].values()],
    }


if __name__ == "__main__":
    recipe, found = load_recipe(sys.argv[1]), []
    for fold in range(FOLDS):
        report = train(replace(recipe, fold=fold), ASAP, Path(sys.argv[2], str(fold)))
        found.append(figures_of(report))
        show(f"fold {fold}", **found[-1])
    show("mean", **{name: np.mean([own[name] for own in found], 0).tolist() for name in found[0]})
