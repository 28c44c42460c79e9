"""python -m benchmarks.essays.flags RUN

How often each kind of essay is flagged. All are made from fold 0's test part.
"""

import sys

import numpy as np

from benchmarks.common import show
from benchmarks.essays.inputs import fold_0
from skipnet.essays.api import Scorer
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.model.validity import ValidityChecks

if __name__ == "__main__":
    scorer, rng = Scorer.load(sys.argv[1]), np.random.default_rng(0)
    _, everything, test = fold_0()
    essays, tokenizer = everything.take(test), scorer.backbone.tokenizer
    texts, prompts = essays.texts, np.array([scorer.prompts.index(p) for p in essays.prompts])
    words = " ".join(texts).split()
    shuffled = np.array([" ".join(rng.permutation(text.split())) for text in texts], object)
    drawn = [
        " ".join(words[i] for i in rng.integers(len(words), size=len(t.split()))) for t in texts
    ]
    kinds = {
        "real": (texts, prompts),
        "pasted twice": (texts + " " + texts, prompts),
        "words shuffled": (shuffled, prompts),
        "words drawn at random": (drawn, prompts),
        "real, then shuffled": (texts + " " + shuffled, prompts),
        "another prompt's": (texts, (prompts + rng.integers(1, 8, len(texts))) % 8),
    }
    for kind, (made, under) in kinds.items():
        show(
            kind,
            flagged=np.mean(
                scorer.validity.reasons(LexicalFeatures.of(made, tokenizer), under) != ""
            ),
        )

    # A run with one prompt has no rival prompts to compare an essay with.
    lexical, rest = (
        LexicalFeatures.of(texts, tokenizer),
        np.delete(np.arange(len(everything)), test),
    )
    rates = []
    for number, prompt in enumerate(scorer.prompts):
        own = LexicalFeatures.of(
            everything.texts[rest[everything.prompts[rest] == prompt]], tokenizer
        )
        validity = ValidityChecks.fit(own, [np.arange(len(own.words))], tokenizer.vocabulary)
        flagged = validity.reasons(lexical, np.zeros_like(prompts)) != ""
        rates.append([flagged[prompts == number].mean(), flagged[prompts != number].mean()])
    real, others = np.transpose(rates)
    show("one prompt", real=real.mean(), others=others.mean(), others_by_prompt=others.tolist())
