"""From opening the 21,918-node graph's file to its scores, beside the winner's architecture."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.common import LARGE_GRAPH, SMALL_GRAPH, TPUGRAPHS, run, show, timed
from benchmarks.ranking import winner
from tpu_perf.api import Ensemble


def main(folder):
    trained, cache = folder / "run", folder / "cache"
    flags = "--collection", "layout:xla:default", "--data", TPUGRAPHS / "official", "--steps", 100
    run("tpu_perf.train", *flags, "--out", trained, cache=cache)

    model = Ensemble.load(trained)
    ours = statistics.median([timed(model.predict, LARGE_GRAPH) for _ in range(10)][1:])
    show("ours", seconds=ours)

    # The architecture's softmax runs over 128 configs. Fewer fit the cache, but change the scores.
    baseline = winner.Winner([winner.load(LARGE_GRAPH)])
    baseline.score(winner.load(SMALL_GRAPH), bfloat16=winner.BFLOAT16)
    for batch in (128, 16, 4):
        seconds = timed(
            lambda *how: baseline.score(winner.load(LARGE_GRAPH), *how), batch, winner.BFLOAT16
        )
        show(
            "winner",
            batch=batch,
            bfloat16=winner.BFLOAT16,
            seconds=seconds,
            ratio=seconds / ours,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
