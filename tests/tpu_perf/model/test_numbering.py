"""Things share a number exactly when a plain comparison finds them equal."""

from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.tpu_perf.examples import seeded
from tpu_perf.data.reading import ties
from tpu_perf.distinct import distinct
from tpu_perf.model.states import DIRECTIONS, Neighbours, refine

NODES, CONFIGS = 7, 3


def small_numbers(shape, below=3, dtype=np.int32):
    return arrays(dtype, shape, elements=st.integers(0, below - 1), fill=st.nothing())


def assert_same_partition(numbers, keys):
    assert len(set(numbers)) == len(set(keys)) == len(set(zip(numbers, keys, strict=True)))


@seeded
@given(small_numbers(array_shapes(max_dims=2, min_side=0), 2, st.sampled_from(["u1", "i4", "f8"])))
def test_distinct_rows_are_numbered_in_order_of_appearance(rows):
    ids, examples = distinct(rows)
    seen = {}
    assert ids.tolist() == [seen.setdefault(row.tobytes(), len(seen)) for row in rows]
    assert ids[examples].tolist() == list(range(len(seen)))


@seeded
@given(small_numbers((9, 3), dtype=np.uint8), small_numbers(8), small_numbers(8, 2), st.data())
def test_ops_are_tied_exactly_when_their_columns_are_equal(columns, copied, within, data):
    choices = columns[:, copied]
    choices[data.draw(st.integers(0, 8)), data.draw(st.integers(0, 7))] += 1
    with patch.object(ties, "ROWS_AT_ONCE", 4):
        groups = ties.tied_groups(choices, within)
    assert_same_partition(groups, list(zip(within, map(bytes, choices.T), strict=True)))


@seeded
@given(
    small_numbers((NODES, CONFIGS), 2),
    small_numbers(st.tuples(st.integers(0, 12), st.just(2)), NODES),
)
def test_a_new_state_stands_for_one_old_state_and_one_set_of_messages(states, edges):
    def inputs(node, config):
        sent = [(states[producer, config], 0) for consumer, producer in edges if consumer == node]
        sent += [(states[consumer, config], 1) for consumer, producer in edges if producer == node]
        return states[node, config], tuple(sorted(sent))

    new, graph = refine(states, Neighbours.both_ways(NODES, edges))
    expected = [inputs(*cell) for cell in np.ndindex(states.shape)]
    assert_same_partition(new.ravel(), expected)
    assert new.min() == 1
    for state, wanted in zip(new.ravel(), expected, strict=True):
        senders = graph.senders[graph.receivers // DIRECTIONS == state]
        assert (graph.own[state], tuple(sorted(divmod(x, DIRECTIONS) for x in senders))) == wanted
