import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from skipnet.essays.model.windows import SLOTS, pack, windows_of

CLS, SEP = 2, 3


def essays_of(lengths, window):
    """No two tokens are alike, so that one in the wrong place shows."""
    bodies = np.split(5 + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return bodies, [windows_of(np.r_[CLS, body, SEP], window) for body in bodies]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 4) | st.integers(0, 200), min_size=1), st.integers(16, 64))
@example([0] * 20, 64)
@example([14, 15, 28], 16)
def test_every_essay_can_be_read_back_from_the_packed_rows(lengths, window):
    bodies, essays = essays_of(lengths, window)
    rows, owners, shares = pack(essays, window)
    assert rows.tokens.shape[1] == window
    np.testing.assert_array_equal(rows.members.any(-1), shares > 0)
    np.testing.assert_array_equal(rows.members.any(1), rows.segments != -1)
    found = [[] for _ in essays]
    for row, slot in zip(*np.nonzero(shares), strict=True):
        first, *body, last = tokens = rows.tokens[row, rows.members[row, slot]]
        assert (first, last) == (CLS, SEP)
        assert rows.positions[row, rows.members[row, slot]].tolist() == list(range(len(tokens)))
        whole = sum(map(len, essays[owners[row, slot]]))
        assert shares[row, slot] == np.float32(len(tokens) / whole)
        found[owners[row, slot]].append(body)
    assert [len(own) for own in found] == [max(1, -(-n // (window - 2))) for n in lengths]
    assert [np.concatenate(sorted(own)).tolist() for own in found] == [x.tolist() for x in bodies]
    # Two rows that could have been one would be a waste.
    has_free_slot = (shares > 0).sum(1) < SLOTS
    assert np.sum(has_free_slot & ((rows.segments > 0).sum(1) <= window // 2)) <= 1


def test_many_essays_leave_little_room_unused():
    for longest in (40, 200, 900):
        _, essays = essays_of(np.random.default_rng(0).integers(0, longest, 300), 64)
        assert (pack(essays, 64).rows.segments > 0).mean() > 0.9
    assert len(pack(essays_of([1] * 300, 64)[1], 64).essays) == -(-300 // SLOTS)
