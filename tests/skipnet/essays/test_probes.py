"""The padding probes' margins, on simulated states."""

import numpy as np

from skipnet.essays.model.padding import PADDED_SENTENCE, SOURCE
from skipnet.essays.training.probes import _Sentences


def test_a_probe_that_cuts_one_prompts_own_words_is_lowered_for_that_prompt():
    states = np.random.default_rng(0).standard_normal((4000, 1, 1, 1, 1))
    pieces, prompts = np.arange(4000), np.arange(4000) // 200
    honest = _Sentences(pieces, (1, 1, 1))
    honest.add(states, pieces[:, None])
    weights, biases = np.full((1, 20, 4, 1), 0.1), np.full((1, 20, 4), -1.0)
    weights[0, 3, SOURCE] = 1.2
    margins = honest.margins(weights, biases, prompts)[0]
    logits = 1.2 * states.ravel()[prompts == 3] - 1
    assert np.mean(logits > PADDED_SENTENCE) > 0.2
    assert 0.03 < np.mean(logits - margins[3, SOURCE] > PADDED_SENTENCE + 1e-5) < 0.05
    assert np.count_nonzero(margins) == 1
