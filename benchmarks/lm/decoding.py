"""Decoding with no skipping and no drafts, beside transformers and llama.cpp."""

import numpy as np

from benchmarks.common import show
from benchmarks.lm.contestants import Contestant
from benchmarks.lm.inputs import LARGE, SMALL, passages

CASES = {SMALL: [(1, 32), (1, 1000), (8, 32)], LARGE: [(1, 32), (1, 1000)]}
NEW_TOKENS = 49
ROUNDS = 3


def main():
    for model, cases in CASES.items():
        entries = {"skipnet int8": Contestant("skipnet", model, "int8")}
        entries["llama.cpp Q8_0"] = Contestant("llama_cpp", model, "flash")
        for dtype in ("float32", "bfloat16"):
            entries[f"transformers {dtype}"] = Contestant("transformers", model, dtype)
            if model == SMALL:
                entries[f"skipnet {dtype}"] = Contestant("skipnet", model, dtype)
        if model == SMALL:
            entries["llama.cpp Q8_0, no flash attention"] = Contestant("llama_cpp", model, "plain")

        for rows, length in cases:
            batch, seconds = passages(rows, length), {name: [] for name in entries}
            for name, entry in entries.items():
                entry(batch, rows, NEW_TOKENS if name.startswith("skipnet") else 2, drafts=0)
            for _ in range(ROUNDS):
                for name, entry in entries.items():
                    seconds[name].append(
                        [entry(batch, rows, n, drafts=0)[0] for n in (1, NEW_TOKENS)]
                    )
            for name, times in seconds.items():
                first, whole = np.min(times, axis=0)
                show(
                    "decoding",
                    model=model,
                    rows=rows,
                    prompt_tokens=length,
                    contestant=name,
                    first_token_seconds=first,
                    tokens_per_second=rows * (NEW_TOKENS - 1) / (whole - first),
                )
        for entry in entries.values():
            entry.close()


if __name__ == "__main__":
    main()
