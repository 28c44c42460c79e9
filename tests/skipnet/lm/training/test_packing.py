import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.training.packing import PADDING, Encoded, Packer

TOKENS = st.lists(st.integers(0, 99), min_size=1, max_size=9).map(tuple)
PROMPTS = st.builds(Prompt, st.sampled_from([(), (1,), (1, 2, 3)]), TOKENS)
EXAMPLES = st.lists(st.builds(Encoded, PROMPTS, TOKENS), min_size=1, max_size=20)


def unpacked(packed):
    """A row's examples, rebuilt from its arrays alone."""
    tokens, positions, segments, deciders = (x[0] for x in packed.rows)
    predictors, targets = packed.predictors[packed.counted], packed.targets[packed.counted]
    assert (segments[np.count_nonzero(segments != PADDING) :] == PADDING).all()
    for segment in range(1, segments.max() + 1):
        own, answers = np.flatnonzero(segments == segment), segments[predictors] == segment
        seen, last = np.isin(segments, [0, segment]), predictors[answers][0]
        assert positions[seen].tolist() == list(range(seen.sum()))
        assert deciders[own].tolist() == np.maximum(own, last).tolist()
        assert predictors[answers].tolist() == own[own >= last].tolist()
        assert tokens[own[own > last]].tolist() == targets[answers][:-1].tolist()
        prompt = Prompt(tuple(tokens[segments == 0]), tuple(tokens[own[own <= last]]))
        yield Encoded(prompt, tuple(targets[answers]))


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(EXAMPLES, st.integers(20, 64), st.integers(0, 9), st.integers(0, 2))
def test_an_epoch_gives_back_each_example_once(examples, tokens, seed, epoch):
    packer = Packer(examples, tokens, seed)
    rows = [packer.rows([epoch * packer.rows_per_epoch + n]) for n in range(packer.rows_per_epoch)]
    assert {row.rows.tokens.shape for row in rows} == {(1, tokens)}
    assert sorted(example for row in rows for example in unpacked(row)) == sorted(examples)


def test_a_row_holds_its_prefix_once():
    examples = [Encoded(Prompt((1,) * 8, (2,) * 8), (3,))] * 10
    assert Packer(examples, 48, seed=0).rows_per_epoch == 2
