"""python -m benchmarks.essays.classroom PROMPT

200 of a prompt's essays with letter grades, from a workbook to a verdict and a scored workbook,
by the commands and with no compiled program at hand. Then the same with the grades shuffled.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import openpyxl

from benchmarks.common import run, show
from benchmarks.essays.inputs import fold_0

MARKED, NEW, LETTERS = 200, 30, "FDCBA"
SHOWN = "verdict", "qwk", "length_only_qwk", "coverage", "learning_curve"


def write_class(path, *columns):
    book = openpyxl.Workbook()
    for row in zip(*columns, strict=True):
        book.active.append(row)
    book.save(path)
    return path


def main(prompt):
    essays, rng = fold_0()[1], np.random.default_rng(0)
    essays = essays.take(rng.permutation(np.flatnonzero(essays.prompts == prompt))[: MARKED + NEW])
    shares = (essays.scores[:MARKED, 0] - essays.scores.min()) / np.ptp(essays.scores)
    grades = [LETTERS[round(share * (len(LETTERS) - 1))] for share in shares]
    for name, own in {"as marked": grades, "shuffled": rng.permutation(grades).tolist()}.items():
        with tempfile.TemporaryDirectory() as folder:
            marked, new, out, scored = (
                Path(folder, x) for x in ("a.xlsx", "b.xlsx", "run", "c.xlsx")
            )
            write_class(marked, ["Essay", *essays.texts[:MARKED]], ["Grade", *own])
            write_class(new, ["Essay", *essays.texts[MARKED:]])
            command, cache = ("skipnet", "essays"), Path(folder, "cache")
            trained = run(*command, "train", "--data", marked, "--out", out, cache=cache)
            used = run(*command, "score", "--run", out, new, "--out", scored, cache=cache)
        figures = {key: trained.result[key] for key in SHOWN}
        show("classroom", grades=name, seconds=[trained.seconds, used.seconds], **figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
