"""python -m benchmarks.essays.speed RUN

Scoring a fifth of fold 0's test part, beside transformers over the same windows. They take turns
on quarters of it, so that a drift in the machine's speed falls on both. Ours is timed from text to
scores and flags; transformers only from padded tokens to pooled vectors.
"""

import json
import subprocess
import sys

import numpy as np

from benchmarks.common import show, timed
from benchmarks.essays.inputs import fold_0
from skipnet.essays.api import Scorer
from skipnet.essays.model.lexical import LexicalFeatures

TURNS, EVERY = 4, 5


def beside_transformers(scorer, essays):
    command = [sys.executable, "-m", "benchmarks.essays.peer", scorer.backbone.folder]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def windows_of(essays):
        lexical = LexicalFeatures.of(essays.texts, scorer.backbone.tokenizer)
        return [window.tolist() for own in scorer.backbone.windows(lexical) for window in own]

    def peer_seconds(essays, precision, batch_tokens):
        print(
            json.dumps([windows_of(essays), precision, batch_tokens]), file=peer.stdin, flush=True
        )
        return float(peer.stdout.readline())

    def fastest(precisions):
        for precision in precisions:
            peer_seconds(sample.take(np.arange(1)), precision, 1024)
        precision = min(precisions, key=lambda own: peer_seconds(sample, own, 1024))
        return precision, min((512, 1024, 4096), key=lambda n: peer_seconds(sample, precision, n))

    scorer.score_essays(sample := essays.take(np.linspace(0, len(essays) - 1, 24, dtype=int)))
    settings = [fastest(["float32", "bfloat16"]), fastest(["int8"])]
    turns = [essays.take(np.arange(turn, len(essays), TURNS)) for turn in range(TURNS)]
    ours, *theirs = np.sum(
        [
            (timed(scorer.score_essays, part), *(peer_seconds(part, *own) for own in settings))
            for part in turns
        ],
        axis=0,
    )
    peer.communicate()
    show("ours", **scorer.setting, seconds=ours, tokens=sum(map(len, windows_of(essays))))
    for (precision, size), seconds in zip(settings, theirs, strict=True):
        show(
            "transformers",
            precision=precision,
            batch_tokens=size,
            seconds=seconds,
            speed_up=seconds / ours,
        )


if __name__ == "__main__":
    _, essays, test = fold_0()
    beside_transformers(Scorer.load(sys.argv[1]), essays.take(test[::EVERY]))
