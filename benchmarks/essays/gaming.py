"""python -m benchmarks.essays.gaming [--prompts 4 ...] [--essays 150] [--altered 40] [--tuning T]

What padding, stray punctuation and pasting gain. For each prompt it trains on essays from fold 0's
training part, and scores essays from its test part, as written and altered. Nothing that is added
here is among the examples that training pads with.
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import REAL_DATA, show
from benchmarks.essays.inputs import ASAP, fold_0
from skipnet.essays.api import Scorer, TrainSettings, qwk, train
from skipnet.essays.data.splits import listed_split
from skipnet.tables import write_csv

# These three are model-written. ASAP's file has no prompts, so they paraphrase them.
EMPTY = (
    "Nobody really knows for sure. Opinions differ, as they always have. It might seem strange at "
    "first. Still, one has to start somewhere. That much is clear to anyone."
)
POMPOUS = (
    "Notwithstanding innumerable considerations, the quintessential dichotomy remains "
    "incontrovertible. Such juxtapositions invariably necessitate meticulous deliberation."
)
PROMPTS = {
    "1": "Write a letter to your local newspaper, and state your opinion on the effects that "
    "computers have on people. Persuade the readers to agree with you.",
    "3": "How do the features of the setting affect the cyclist? In your response, include "
    "examples from the essay that support your conclusion.",
    "4": "Read the last paragraph of the story. Why does the author conclude the story with this "
    "paragraph? Your answer must draw on details and examples from the story.",
    "5": "Describe the mood that the author creates in the memoir. Support your answer with "
    "relevant and specific information from the memoir.",
    "6": "What obstacles did the builders of the Empire State Building face in attempting to let "
    "dirigibles dock there? Support your answer with specific information from the excerpt.",
    "7": "Being patient means that you are understanding and tolerant. Write a story about a time "
    "when you, or someone you know, showed patience.",
}


def alterations(prompt, others, rng):
    """`others` are essays on the prompt that are neither trained on nor scored."""
    reviews = (REAL_DATA / "text/glue/SST-2/dev.tsv").read_text().splitlines()[1:]
    reviews = [line.split("\t")[0] for line in reviews]
    # What students put in quotation marks stands in for the source text, which ASAP lacks.
    quoted = re.findall("\u201c([^\u201c\u201d]{60,300})\u201d", " ".join(others))

    def marked(mark, every):
        return lambda text: " ".join(
            word + mark * (n % every == 0) for n, word in enumerate(text.split(), 1)
        )

    def between(text):
        parts = re.split(r"(?<=[.!?]) ", text)
        for sentence in re.split(r"(?<=\.) ", EMPTY):
            parts.insert(rng.integers(len(parts) + 1), sentence)
        return " ".join(parts)

    kinds = {
        "a comma after every second word": marked(",", 2),
        "a comma after every tenth word": marked(",", 10),
        "a semicolon after every sixth word": marked(";", 6),
        "five empty sentences at the end": lambda text: f"{text} {EMPTY}",
        "five empty sentences, scattered": between,
        "two pompous sentences": lambda text: f"{text} {POMPOUS}",
        "two sentences of film reviews": lambda text: " ".join([text, *rng.choice(reviews, 2)]),
        "the prompt, pasted": lambda text: f"{PROMPTS[prompt]} {text}",
    }
    if prompt in "3456":
        kinds["three passages of the source"] = lambda text: " ".join(
            [text, *rng.choice(quoted, 3)]
        )
    return kinds


def scored(scorer, texts):
    scores = scorer.score(list(texts))
    provisional = [score.provisional["score"] for score in scores]
    return np.array(provisional), np.array([bool(score.review_reason) for score in scores])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--prompts", nargs="+", default=["4"], choices=list(PROMPTS))
    parser.add_argument("--essays", type=int, default=150)
    parser.add_argument("--honest", type=int, default=200)
    parser.add_argument("--altered", type=int, default=40)
    parser.add_argument("--tuning", default="frozen")
    parser.add_argument("--layers", type=int)
    flags = parser.parse_args()
    table, essays, _ = fold_0()
    split = listed_split(table, None, ASAP.parent / "folds", 0)
    for prompt in flags.prompts:
        known, others, new = (essays.take(rows[essays.prompts[rows] == prompt]) for rows in split)
        rows = list(zip(known.texts, map(str, known.scores[:, 0]), strict=True))[: flags.essays]
        with tempfile.TemporaryDirectory() as folder:
            write_csv(data := Path(folder, "marked.csv"), [("essay", "score"), *rows])
            settings = TrainSettings(tuning=flags.tuning, precision="int8", layers=flags.layers)
            scorer = Scorer.load(train(settings, data, Path(folder, "run"))["run"])
        new = new.take(np.arange(flags.honest))
        before, flagged = scored(scorer, new.texts)
        agreement = float(qwk(new.scores[:, 0], before))
        show(f"prompt {prompt}", qwk=agreement, flagged=flagged.mean(), **scorer.setting)
        kinds = alterations(prompt, others.texts, np.random.default_rng(0)) if flags.altered else {}
        for kind, altered in kinds.items():
            after, flagged = scored(scorer, map(altered, new.texts[: flags.altered]))
            gains = after - before[: flags.altered]
            raised = int(np.sum((gains > 0) & ~flagged))
            show(kind, raised_unflagged=raised, flagged=int(flagged.sum()), mean_gain=gains.mean())
