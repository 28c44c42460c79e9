from typing import NamedTuple

import jax
import numpy as np
import pytest

from runkit.storage import traces
from runkit.storage.traces import keepable, traced_once

pytestmark = pytest.mark.skipif(jax.device_count() > 1, reason="programs are kept for one device")
X = np.arange(3, dtype=np.float32)


@keepable
class Powers(NamedTuple):
    raised: jax.Array
    total: jax.Array


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """Calls a function as a new process would, and tells whether its Python code ran."""
    monkeypatch.setenv("RUNKIT_TRACES", str(tmp_path))
    monkeypatch.setattr(traces, "_source_digest", lambda _: "the code")

    def call(x, power):
        ran = []

        def powers(x, power):
            ran.append(power)
            return Powers(x**power, x.sum())

        found = jax.jit(traced_once(powers), static_argnums=1)(x, power)
        np.testing.assert_array_equal(found.raised, x**power)
        assert found.total == x.sum()
        return bool(ran)

    return call


def test_a_program_is_traced_once_for_each_shape_dtype_and_static_value(traced):
    calls = [(X, 2), (X, 3), (X[:2], 2), (X.astype(np.int32), 2)]
    assert [traced(*call) for call in calls * 2] == [True] * 4 + [False] * 4


def test_new_code_or_settings_are_traced_again(traced, monkeypatch):
    assert traced(X, 2)
    with jax.default_matmul_precision("highest"):
        assert traced(X, 2)
    monkeypatch.setattr(traces, "_source_digest", lambda _: "other code")
    assert traced(X, 2)


def test_a_damaged_program_is_replaced(traced, tmp_path):
    traced(X, 2)
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [traced(X, 2), traced(X, 2)] == [True, False]


def test_a_folder_that_cannot_be_written_only_costs_time(traced, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RUNKIT_TRACES", str(tmp_path / "file/traces"))
    assert traced(X, 2) and traced(X, 2)
