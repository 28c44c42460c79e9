"""transformers with length-sorted batches, in any of three precisions. A line is one timing.

It has a process of its own, which keeps its thread pool apart from JAX's.
"""

import functools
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


@functools.cache
def model_in(precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = transformers.AutoModel.from_pretrained(sys.argv[1], dtype=dtype).eval()
    if precision == "int8":
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8)
    return model


if __name__ == "__main__":
    for line in sys.stdin:
        windows, precision, batch_tokens = json.loads(line)
        print(seconds(model_in(precision), list(batches(windows, batch_tokens))), flush=True)
