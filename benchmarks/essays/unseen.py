"""python -m benchmarks.essays.unseen PROMPT LOW:HIGH [MINUTES]

Trains without one prompt, and then scores that prompt's part of fold 0's test.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import show
from benchmarks.essays.inputs import ASAP, fold_0
from skipnet.essays.api import ScoredColumns, Scorer, TrainSettings, evaluate, train
from skipnet.tables import write_csv

if __name__ == "__main__":
    prompt, score_range, *minutes = sys.argv[1:]
    table, essays, test = fold_0()
    parts = {"others": np.flatnonzero(essays.prompts != prompt)}
    parts["unseen"] = test[essays.prompts[test] == prompt]
    with tempfile.TemporaryDirectory() as folder:
        others, unseen, out = (Path(folder, name) for name in ("others.csv", "unseen.csv", "run"))
        for path in (others, unseen):
            write_csv(path, [table.names, *(table.rows[row] for row in parts[path.stem])])
        settings = TrainSettings(max_minutes=float(minutes[0]) if minutes else None)
        trained = train(settings, others, out, ASAP.parent / "folds")
        found = evaluate(
            Scorer.load(out), unseen, columns=ScoredColumns(score_range=(score_range,))
        )
    show("seen prompts", qwk=trained["qwk"], minutes=trained["minutes"], **trained["setting"])
    show(f"prompt {prompt}, unseen", **{k: found[k] for k in ("qwk", "pearson", "smd", "flagged")})
