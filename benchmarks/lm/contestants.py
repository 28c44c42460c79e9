"""Greedy decoders behind one interface, each in a process of its own.

That keeps their thread pools apart, and lets a benchmark alternate between them, so that a noisy
minute hurts all alike.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from skipnet.hub import model_folder


class Contestant:
    def __init__(self, kind, model, variant):
        command = [sys.executable, "-m", __spec__.name, kind, str(model), variant]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, **pipes)

    def __call__(self, prompts, rows, new_tokens, prefix=(), end=None, drafts=None):
        """The seconds taken, and each prompt's new tokens. Each prompt follows `prefix`.

        `drafts` is the tokens to draft in a pass; by default, the contestant's own default.
        """
        request = [prompts, rows, new_tokens, list(prefix), end, drafts]
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def skipnet(name, variant):
    """`variant` is a precision, which "look-up" may follow, to leave out a draft head."""
    from skipnet.lm.api import LanguageModel

    precision, _, lookup = variant.partition(" ")
    model = LanguageModel.load(name, precision)
    return _generating(replace(model, drafts=model.drafts._replace(head=None)) if lookup else model)


def skipnet_run(path, stage):
    from skipnet.lm.api import TrainedRun

    return _generating(TrainedRun.open(path).model(stage))


def _generating(model):
    from skipnet.lm.decoding.prompts import Prompt

    def generate(prompts, rows, new_tokens, prefix, end, drafts):
        written = model.drafting(drafts).generate_many(
            [Prompt(tuple(prefix), tuple(prompt)) for prompt in prompts],
            max_new_tokens=new_tokens,
            ignore_end=end is None,
            batch_size=rows,
        )
        return [generation.token_ids for generation in written]

    return generate


def transformers(name, dtype):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder(name), dtype=dtype)

    def generate(prompts, rows, new_tokens, prefix, end, _):
        batches = itertools.batched(prompts, rows, strict=False)
        return [row for batch in batches for row in of_batch(batch, new_tokens, prefix, end)]

    def of_batch(prompts, new_tokens, prefix, end):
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
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    from benchmarks.lm.llama_cpp_peer import LlamaCpp, write_gguf

    folder, engines = tempfile.TemporaryDirectory(), {}
    write_gguf(model_folder(name), Path(folder.name, "model.gguf"))

    def generate(prompts, rows, new_tokens, prefix, end, drafts):
        if rows not in engines:
            path = Path(folder.name, "model.gguf")
            engines[rows] = LlamaCpp(path, rows, 1280, attention == "flash")
        lookup = LlamaPromptLookupDecoding(3, drafts) if drafts else None
        return engines[rows].generate(prompts, new_tokens, prefix, end, lookup)

    return generate


def race(entries, prompts, rows, *request, rounds=2, pieces=4):
    """Each entry's seconds and tokens. An entry is a contestant and its `drafts`.

    They take turns on pieces of the prompts, and each piece counts with its best round. The first
    round compiles.
    """
    size = -(-len(prompts) // pieces)
    results = {name: [0, []] for name in entries}
    for piece in itertools.batched(prompts, size, strict=False):
        timed = [
            {name: c(piece, rows, *request, drafts) for name, (c, drafts) in entries.items()}
            for _ in range(rounds)
        ]
        for name, result in results.items():
            seconds, written = min(times[name] for times in timed)
            result[0] += seconds
            result[1] += written
    return results


def serve(kind, *arguments):
    generate = {f.__name__: f for f in (skipnet, skipnet_run, transformers, llama_cpp)}[kind](
        *arguments
    )
    for line in sys.stdin:
        request = json.loads(line)
        began = time.perf_counter()
        written = generate(*request)
        print(json.dumps([time.perf_counter() - began, written]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
