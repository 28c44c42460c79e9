"""transformers in bfloat16 with length-sorted batches. Each line of input is one timing.

It has a process of its own, which keeps its thread pool apart from JAX's.
"""

import json
import sys
import time

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


def batches(windows, batch_tokens):
    windows = sorted(map(torch.tensor, windows), key=len, reverse=True)
    while windows:
        size = max(1, batch_tokens // len(windows[0]))
        yield pad_sequence(windows[:size], batch_first=True)
        del windows[:size]


@torch.inference_mode()
def seconds(model, padded):
    began = time.perf_counter()
    for tokens in padded:
        mask = tokens != 0
        states = model(tokens, attention_mask=None if mask.all() else mask).last_hidden_state
        (states * mask[..., None]).sum(1)
    return time.perf_counter() - began


if __name__ == "__main__":
    model = transformers.AutoModel.from_pretrained(sys.argv[1], dtype=torch.bfloat16).eval()
    for line in sys.stdin:
        print(seconds(model, list(batches(*json.loads(line)))), flush=True)
