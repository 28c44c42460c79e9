"""A Multi30k run from prompt to last token, beside its dense weights in transformers and llama.cpp.

python -m benchmarks.lm.translation RUN
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.common import show
from benchmarks.lm.contestants import Contestant
from benchmarks.lm.inputs import TEXTS
from skipnet.hub import Tensors, model_folder
from skipnet.lm.api import TrainedRun
from skipnet.lm.runs.evaluation import read_eval_set
from skipnet.lm.tasks.metrics import counts_of, score_of
from skipnet.transformer.loading.checkpoint import family_of
from skipnet.transformer.loading.families import Stored

SENTENCES = 48
ROUNDS = 2


def save_dense(run, folder):
    """The dense baseline as a Llama checkpoint: each LoRA update goes back to its own tensors."""
    base, tuned = model_folder(run.base), run.tuned("dense")
    family, checkpoint = family_of(base), Tensors(base)
    tensors = {name: checkpoint.read(name).astype(np.float32) for name in checkpoint.files}
    for role in ("qkv", "out", "up", "down"):
        stored = family.modules[role]
        stored = Stored((stored,)) if isinstance(stored, str) else stored
        for index, update in enumerate(tuned[f"block.{role}.up"] @ tuned[f"block.{role}.down"]):
            parts = [tensors[f"model.{name.format(index)}.weight"] for name in stored.names]
            owners = stored.convert(index, *(np.full(len(x), n) for n, x in enumerate(parts)))
            for number, part in enumerate(parts):
                part += update[owners == number]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name in ("config.json", "generation_config.json"):
        shutil.copy(base / name, folder)


def main(path):
    run = TrainedRun.open(path)
    model = run.model("dense")
    eval_set = read_eval_set(model, TEXTS / "multi30k", None, run, SENTENCES)
    order = np.argsort([prompt.length for prompt in eval_set.prompts], kind="stable")
    prompts, references = (
        [eval_set.prompts[i] for i in order],
        [eval_set.references[i] for i in order],
    )
    [prefix] = {prompt.prefix for prompt in prompts}

    with tempfile.TemporaryDirectory() as folder:
        save_dense(run, Path(folder))
        ours = {"dense": "dense", "learned 0.5": "0.5", "learned 0.5, voting": "0.5 voting"}
        ours |= {"dense float32": "float32", "lossless": "lossless"}
        entries = {f"skipnet {k}": Contestant("skipnet_run", path, v) for k, v in ours.items()}
        entries["llama.cpp Q8_0"] = Contestant("llama_cpp", folder, "flash")
        for dtype in ("bfloat16", "float32"):
            entries[f"transformers {dtype}"] = Contestant("transformers", folder, dtype)

        for rows in (1, 8):
            batches = [[p.rest for p in prompts[i : i + rows]] for i in range(0, SENTENCES, rows)]
            request = eval_set.max_new_tokens, prefix, model.end_tokens[0]
            for name, entry in entries.items():
                entry(batches if name.startswith("skipnet") else batches[:1], *request)
            rounds = [
                {name: e(batches, *request) for name, e in entries.items()} for _ in range(ROUNDS)
            ]
            for name in entries:
                seconds, written = min(results[name] for results in rounds)
                texts = [model.tokenizer.decode(tokens) for tokens in written]
                dense = rounds[0]["skipnet dense float32"][1]
                show(
                    "translation",
                    rows=rows,
                    contestant=name,
                    sentences_per_second=SENTENCES / seconds,
                    tokens_per_second=sum(map(len, written)) / seconds,
                    bleu=score_of(eval_set.task, counts_of(eval_set.task, texts, references)),
                    same_as_float32=np.mean([a == b for a, b in zip(written, dense, strict=True)]),
                )
        for entry in entries.values():
            entry.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
