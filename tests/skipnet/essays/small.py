"""A tiny random DistilBERT, and simulated essays whose scores follow their words."""

import csv

import numpy as np
import torch
import transformers
from tokenizers import BertWordPieceTokenizer

TOPICS = {
    "rivers": ["river", "bridge", "water", "boat", "fish", "shore"],
    "space": ["planet", "rocket", "orbit", "moon", "star", "comet"],
    "farms": ["barn", "wheat", "horse", "field", "goat", "plough"],
}
GOOD, POOR = ["vivid", "subtle", "lucid"], ["thingy", "stuffy", "blandy"]
LINKS = ["is near", "was under", "will be beside", "has been above"]
# As in a real vocabulary, the topics' words come after many commoner ones.
COMMON = [a + b + c for a in "qxz" for b in "abcdefghij" for c in "abcdefghij"]


def save_tiny(folder):
    """Returns transformers' model."""
    words = ["the", *" ".join(LINKS).split(), *GOOD, *POOR, *COMMON, *np.ravel([*TOPICS.values()])]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *map(str, words)]
    config = transformers.DistilBertConfig(
        vocab_size=len(tokens),
        max_position_embeddings=160,
        n_layers=4,
        n_heads=2,
        dim=32,
        hidden_dim=48,
    )
    torch.manual_seed(0)
    model = transformers.DistilBertForMaskedLM(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer = BertWordPieceTokenizer({token: i for i, token in enumerate(tokens)})
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.distilbert


def essay(topic, quality, rng, sentences=10):
    """`quality` is the share of good adjectives."""

    def noun(good):
        return f"the {rng.choice(GOOD if good else POOR)} {rng.choice(TOPICS[topic])}"

    good = rng.permutation(np.arange(2 * sentences) < 2 * sentences * quality).reshape(-1, 2)
    return " ".join(f"{noun(a)} {rng.choice(LINKS)} {noun(b)}." for a, b in good)


def write_essays(path, topics=("rivers", "space"), count=60, seed=0):
    """Rivers are scored 0 to 4, and the others 1 to 3 in half points. Only rivers have a trait."""
    rng = np.random.default_rng(seed)
    rows = [["id", "prompt", "essay", "score", "length", "rater1", "rater2", "school"]]
    for topic in topics:
        for index in range(count):
            level, sentences = index % 5, int(rng.integers(6, 12))
            score = level if topic == "rivers" else 1 + level / 2
            trait = sentences // 2 if topic == "rivers" else ""
            text, school = essay(topic, level / 4, rng, sentences), ["<b>North", "South"][index % 2]
            rows.append([len(rows), topic, text, score, trait, level, max(level, 1), school])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path
