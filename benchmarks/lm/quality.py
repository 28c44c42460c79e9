"""WikiText-2 perplexity at each precision, and under the policies that need no training."""

from benchmarks.common import show
from benchmarks.lm.inputs import LARGE, SMALL, TEXTS, wikitext
from skipnet.lm.api import LanguageModel, StaticCut

CHARACTERS = {SMALL: 120_000, LARGE: 20_000, "openai-community/gpt2": 20_000}


def main():
    for name, characters in CHARACTERS.items():
        for precision in ("float32", "int8"):
            perplexity = LanguageModel.load(name, precision).perplexity(wikitext()[:characters])
            show("perplexity", model=name, precision=precision, perplexity=perplexity)

    model = LanguageModel.load(SMALL, "int8")
    calibration = (TEXTS / "wikitext-2/valid.txt").read_text()
    for policy in (model.policy, model.least_useful_layers(calibration, 0.2), StaticCut(0.2)):
        perplexity = model.using(policy).perplexity(wikitext()[:20_000])
        show("policies", policy=repr(policy), perplexity=perplexity)


if __name__ == "__main__":
    main()
