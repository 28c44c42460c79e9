"""A Multi30k run from prompt to last token, beside its dense weights in llama.cpp.

python -m benchmarks.lm.translation RUN
"""

import sys
import tempfile

import numpy as np

from benchmarks.common import show
from benchmarks.lm.contestants import Contestant, race
from benchmarks.lm.inputs import TEXTS
from skipnet.lm.api import TrainedRun, export
from skipnet.lm.runs.evaluation import read_eval_set

SENTENCES = {1: 32, 8: 64}
"""At each batch size."""


def main(path):
    run = TrainedRun.open(path)
    model = run.model("dense")
    with tempfile.TemporaryDirectory() as folder:
        export(run, folder, stage="dense")
        pruned, dense = (Contestant("skipnet_run", path, stage) for stage in ("pruned", "dense"))
        peer = Contestant("llama_cpp", folder, "flash")
        for rows, count in SENTENCES.items():
            entries = {"skipnet pruned": (pruned, None), "skipnet dense": (dense, 0)}
            entries["llama.cpp"] = peer, 0
            if rows == 1:
                entries["skipnet pruned, no drafts"] = pruned, 0
                entries["llama.cpp, look-up of 2"] = peer, 2
            eval_set = read_eval_set(model, TEXTS / "multi30k", None, run, count)
            [prefix] = {prompt.prefix for prompt in eval_set.prompts}
            prompts = [prompt.rest for prompt in eval_set.prompts]
            request = eval_set.max_new_tokens, prefix, model.end_tokens[0]
            results = race(entries, prompts, rows, *request, pieces=4 if rows == 1 else 1)
            for name, (seconds, written) in results.items():
                own = results["skipnet pruned"][1]
                show(
                    "translation",
                    rows=rows,
                    contestant=name,
                    sentences_per_second=count / seconds,
                    tokens_per_second=sum(map(len, written)) / seconds,
                    same_as_pruned=np.mean([a == b for a, b in zip(written, own, strict=True)]),
                )
        for contestant in (pruned, dense, peer):
            contestant.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
