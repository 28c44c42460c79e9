"""An SST-2 run's pruned model on GLUE's dev set: in skipnet, and exported to transformers.

python -m benchmarks.lm.exported RUN
"""

import sys
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import show
from benchmarks.lm.inputs import TEXTS
from skipnet.lm.api import TrainedRun, export
from skipnet.lm.runs.evaluation import read_eval_set

ROWS = 16


def labels_in_transformers(folder, prompts, label_tokens):
    model, labels = AutoModelForCausalLM.from_pretrained(folder), np.zeros(len(prompts), int)
    order = np.argsort([prompt.length for prompt in prompts])
    for indices in np.array_split(order, len(order) // ROWS):
        rows = [torch.tensor(prompts[i].prefix + prompts[i].rest) for i in indices]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
        with torch.inference_mode():
            output = model(tokens.clamp(min=0), attention_mask=tokens >= 0, logits_to_keep=1)
        labels[indices] = output.logits[:, -1, label_tokens].argmax(1).numpy()
    return labels


def main(path):
    run = TrainedRun.open(path)
    for stage, precision in [("dense", "int8"), ("pruned", "int8"), ("pruned", "float32")]:
        model = run.model(stage, precision)
        eval_set = read_eval_set(model, TEXTS / "glue", None, run, None)
        evaluation = eval_set.evaluate(model, ROWS)
        show("exported", stage=stage, precision=precision, **evaluation.summary())
    words = eval_set.task.words
    with tempfile.TemporaryDirectory() as folder:
        export(run, folder, stage="pruned")
        labels = labels_in_transformers(folder, eval_set.prompts, model.label_tokens(words))
    found = np.array(words)[labels]
    show(
        "exported",
        program="transformers",
        score=100 * np.mean(found == eval_set.references),
        same_as_float32=np.mean(found == [answer.text for answer in evaluation.answers]),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
