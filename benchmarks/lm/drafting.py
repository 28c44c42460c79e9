"""The untouched model at batch 1 on Dolly's validation prompts, beside llama.cpp.

Train its draft head first, on other prompts:
python -m skipnet lm draft --model MODEL --task instructions --data dolly/dev.jsonl
"""

import numpy as np

from benchmarks.common import show
from benchmarks.lm.contestants import Contestant, race
from benchmarks.lm.inputs import SMALL, TEXTS
from skipnet.lm.api import LanguageModel
from skipnet.lm.tasks.reading import read_examples
from skipnet.lm.tasks.task import task_named

PROMPTS, NEW_TOKENS = 12, 96


def main():
    model = LanguageModel.load(SMALL, "int8")
    if model.drafts.head is None:
        raise SystemExit(__doc__)
    examples = read_examples(task_named("instructions"), TEXTS / "dolly/valid.jsonl", "test")
    encoded = [
        model.encode(e.text.strip()) for e in examples[:: len(examples) // PROMPTS][:PROMPTS]
    ]
    [prefix] = {prompt.prefix for prompt in encoded}
    ours, plain = Contestant("skipnet", SMALL, "int8"), Contestant("skipnet", SMALL, "int8 look-up")
    peer = Contestant("llama_cpp", SMALL, "flash")
    entries = {"skipnet, no drafts": (ours, 0), "skipnet, look-up": (plain, None)}
    entries["skipnet, draft head"] = ours, None
    entries |= {f"llama.cpp, look-up of {count}": (peer, count) for count in (0, 1, 3)}
    prompts = [prompt.rest for prompt in encoded]
    results = race(entries, prompts, 1, NEW_TOKENS, prefix, model.end_tokens[0], pieces=12)
    for name, (seconds, written) in results.items():
        undrafted = results["skipnet, no drafts"][1]
        show(
            "drafting",
            contestant=name,
            tokens_per_second=sum(map(len, written)) / seconds,
            same_as_undrafted=np.mean([a == b for a, b in zip(written, undrafted, strict=True)]),
        )
    for contestant in (ours, plain, peer):
        contestant.close()


if __name__ == "__main__":
    main()
