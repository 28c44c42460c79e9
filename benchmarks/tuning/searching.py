"""`search` on every real layout file, with a run trained on the real xla files."""

import tempfile
from pathlib import Path

from benchmarks.common import TPUGRAPHS, run, show

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        out, data = Path(scratch, "run"), TPUGRAPHS / "official"
        flags = "--collection", "layout:xla:default", "layout:xla:random", "--steps", 300
        run("tpu_perf.train", *flags, "--data", data, "--out", out, cache=scratch)
        for path in sorted(TPUGRAPHS.glob("*/npz/layout/*/*/*/*.npz")):
            found, seconds, _ = run("tpu_perf.search", "--run", out, path, cache=scratch)
            show(
                "/".join(path.parts[-4:]),
                nodes=len(found["nodes"]),
                gain=found["best_listed_score"] - found["score"],
                exact=found["exact"],
                seconds=seconds,
            )
