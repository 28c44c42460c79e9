"""Greedy decoders behind one interface, each in a process of its own.

That keeps their thread pools apart, and lets a benchmark alternate between them, so that a noisy
minute hurts all alike.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from skipnet.hub import model_folder


class Contestant:
    def __init__(self, kind, model, variant):
        command = [sys.executable, "-m", __spec__.name, kind, str(model), variant]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, **pipes)

    def __call__(self, batches, new_tokens, prefix=(), end=None):
        """The seconds taken, and each prompt's new tokens. Each prompt follows `prefix`."""
        request = [batches, new_tokens, list(prefix), end]
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def skipnet(name, precision):
    from skipnet.lm.api import LanguageModel

    return _generating(LanguageModel.load(name, precision))


def skipnet_run(path, setting):
    """`setting` is a stage, "float32", "lossless", or a threshold that "voting" may follow."""
    from skipnet.lm.api import Learned, TrainedRun

    run = TrainedRun.open(path)
    if setting == "lossless":
        return _generating(run.model("joint").verified_by(run.model("dense", "float32")))
    if setting == "float32":
        return _generating(run.model("dense", "float32"))
    if setting[0].isdigit():
        threshold, _, voting = setting.partition(" ")
        return _generating(run.model("joint").using(Learned(float(threshold))), bool(voting))
    return _generating(run.model(setting))


def _generating(model, voting=False):
    from skipnet.lm.decoding.prompts import Prompt

    def generate(prompts, new_tokens, prefix, end):
        written = model.generate_many(
            [Prompt(tuple(prefix), tuple(prompt)) for prompt in prompts],
            max_new_tokens=new_tokens,
            ignore_end=end is None,
            batch_size=len(prompts),
            voting=voting,
        )
        return [generation.token_ids for generation in written]

    return generate


def transformers(name, dtype):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder(name), dtype=dtype)

    def generate(prompts, new_tokens, prefix, end):
        rows = [torch.tensor(prefix + prompt) for prompt in prompts]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
        with torch.inference_mode():
            output = model.generate(
                tokens.clamp(min=0),
                attention_mask=tokens >= 0,
                max_new_tokens=new_tokens,
                min_new_tokens=new_tokens if end is None else 0,
                do_sample=False,
            )
        written = output[:, tokens.shape[1] :].tolist()
        return [row[: row.index(end) + 1] if end in row else row for row in written]

    return generate


def llama_cpp(name, attention):
    from benchmarks.lm.llama_cpp_peer import LlamaCpp, write_gguf

    folder, engines, cached = tempfile.TemporaryDirectory(), {}, {}
    write_gguf(model_folder(name), Path(folder.name, "model.gguf"))

    def generate(prompts, new_tokens, prefix, end):
        rows = len(prompts)
        if rows not in engines:
            engines[rows] = LlamaCpp(
                Path(folder.name, "model.gguf"), rows, 1280, attention == "flash"
            )
        reused, cached[rows] = len(prefix) * (cached.get(rows) == prefix), prefix
        written = [[] for _ in prompts]
        for chosen in engines[rows].steps([prefix + p for p in prompts], new_tokens, [end], reused):
            for row, token in chosen.items():
                written[row].append(token)
        return written

    return generate


def serve(kind, *arguments):
    generate = {f.__name__: f for f in (skipnet, skipnet_run, transformers, llama_cpp)}[kind](
        *arguments
    )
    for line in sys.stdin:
        batches, *request = json.loads(line)
        began = time.perf_counter()
        written = [tokens for prompts in batches for tokens in generate(prompts, *request)]
        print(json.dumps([time.perf_counter() - began, written]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
