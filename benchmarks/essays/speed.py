"""python -m benchmarks.essays.speed RUN

Scoring fold 0's test part, beside transformers over the same windows. The two take turns on
quarters of it, so that a drift in the machine's speed falls on both. Ours is timed from text to
scores and flags; transformers only from padded tokens to pooled vectors.
"""

import json
import subprocess
import sys

import numpy as np

from benchmarks.common import show, timed
from benchmarks.essays.inputs import fold_0
from runkit.stopwatch import Stopwatch
from skipnet.essays.api import ScoredColumns, Scorer
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.report.measuring import measure

TURNS = 4


def beside_transformers(scorer, essays):
    command = [sys.executable, "-m", "benchmarks.essays.peer", scorer.backbone.folder]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def peer_seconds(essays, batch_tokens):
        windows = scorer.backbone.windows(
            LexicalFeatures.of(essays.texts, scorer.backbone.tokenizer)
        )
        windows = [window.tolist() for own in windows for window in own]
        print(json.dumps([windows, batch_tokens]), file=peer.stdin, flush=True)
        return float(peer.stdout.readline()), sum(map(len, windows))

    sample = essays.take(np.arange(0, len(essays), 40))
    scorer.score_essays(sample)
    peer_seconds(sample, 1024)
    best = min((512, 1024, 2048, 4096), key=lambda size: peer_seconds(sample, size))
    turns = [essays.take(np.arange(turn, len(essays), TURNS)) for turn in range(TURNS)]
    ours, theirs, tokens = np.sum(
        [(timed(scorer.score_essays, part), *peer_seconds(part, best)) for part in turns], axis=0
    )
    peer.communicate()
    figures = {"ours_seconds": ours, "transformers_seconds": theirs, "speed_up": theirs / ours}
    show("test part", **scorer.setting, **figures, tokens=tokens, peer_batch_tokens=best)


def beside_float32(path, essays):
    for choice in ({}, {"precision": "float32", "skipping": False}):
        scorer = Scorer.load(path, **choice)
        with Stopwatch() as watch:
            report = measure(scorer, essays, ScoredColumns(score_column=("score",)), {})
        seconds = watch.seconds + watch.compile_seconds
        show("quality", **scorer.setting, qwk=report["qwk"], seconds=seconds)


if __name__ == "__main__":
    path = sys.argv[1]
    _, essays, test = fold_0()
    beside_transformers(Scorer.load(path), essays.take(test))
    beside_float32(path, essays.take(test))
