"""The models and the text that the language-model benchmarks use."""

import functools

from benchmarks.common import REAL_DATA
from skipnet.hub import model_folder
from skipnet.transformer.loading.tokenizer import Tokenizer

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXTS = REAL_DATA / "text"


@functools.cache
def wikitext():
    return (TEXTS / "wikitext-2/test_raw.txt").read_text()


def passages(rows, length):
    """Token ids of different passages of WikiText-2. Both models have the same tokenizer."""
    tokens = Tokenizer(model_folder(SMALL)).encode(wikitext()[: 8 * rows * length])
    return [tokens[row * length : (row + 1) * length] for row in range(rows)]
