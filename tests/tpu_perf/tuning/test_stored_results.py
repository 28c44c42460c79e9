"""What `autotune` and `collect` stored is reused only while it is true."""

import hashlib
import json
import platform
import sys
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from runkit.errors import UserError
from tpu_perf.api import Program, autotune, collect
from tpu_perf.tuning.measuring.spaces import TileSpace
from tpu_perf.tuning.measuring.timing import device_name

X = np.arange(16, dtype=np.float32).reshape(4, 4)
TILES = {"block": [1, 2, 3]}


def doubled(x, *, block, edited=None):
    """Blocks of 3 lose a row."""
    return 2 * (x[::-1][::-1] if block == edited else x)[: len(x) // block * block]


@pytest.fixture
def cache(clock, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNKIT_CACHE", str(tmp_path))
    return tmp_path


def tune(**edits):
    tuned = autotune(partial(doubled, **edits), X, tiles=TILES)
    return tuned.config["block"], tuned.speed_up, tuned.cached


def test_a_cached_answer_is_timed_again(cache, clock):
    assert tune() == (2, 3, False)
    clock.cost = lambda config: 0.5 if config else 1.0
    assert tune() == (2, 2, True)
    clock.cost = lambda config: 2.6 if config else 1.0
    assert tune() == (1, 1, False)


def test_an_edit_to_a_candidate_that_lost_starts_a_new_search(cache, clock):
    clock.cost = lambda config: 2.0 if config else 1.0
    assert [tune(), tune()] == [(1, 1, False), (1, 1, True)]
    clock.cost = lambda config: 0.5 if config else 1.0
    assert tune(edited=2) == (2, 2, False)


def test_unchanged_source_spares_the_tracing_and_an_entry_without_it_still_opens(
    cache, monkeypatch
):
    tune()
    with monkeypatch.context() as patch:
        patch.setattr(TileSpace, "fingerprint", None)
        assert tune() == (2, 3, True)
    assert tune(edited=7) == (2, 3, True)
    [path] = cache.glob("tuned-*/*.json")
    entry = json.loads(path.read_text())
    path.write_text(json.dumps(entry | {"checksum": entry["checksum"].partition(":")[0]}))
    assert tune() == (2, 3, True)


EDITS = {
    "a constant": "def f(x, block): return doubled(x, block=block, edited={})",
    "a global": "E = {}\ndef f(x, block): return (lambda: doubled(x, block=block, edited=E))()",
    "a default": "def f(x, block, e={}): return doubled(x, block=block, edited=e)",
    "a closure": "f = (lambda e: lambda x, block: doubled(x, block=block, edited=e))({})",
    "a helper": "g = lambda: {}\nf = lambda x, block: doubled(x, block=block, edited=g())",
    "an attribute": "g = lambda: 0; g.e = {}\n"
    "f = lambda x, block: doubled(x, block=block, edited=g.e)",
    "an object": "own.e = {}\nf = lambda x, block: doubled(x, block=block, edited=own.e)",
    "an import": "own.e = {}\ndef f(x, block):\n"
    "  from own import e\n  return doubled(x, block=block, edited=e)",
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen_wherever_it_is(edit, cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "own", own := SimpleNamespace())
    cached = []
    for block in (None, None, 3):
        exec(EDITS[edit].format(block), names := {"doubled": doubled, "own": own})
        cached.append(autotune(names["f"], X, tiles=TILES).cached)
    assert cached == [False, True, False]


def test_a_damaged_entry_is_replaced(cache):
    tune()
    [path] = cache.glob("tuned-*/*.json")
    whole = path.read_text()
    entry = json.loads(whole)
    changed = [entry | {key: [[9]]} for key in entry] + [dict(list(entry.items())[:1]), [], None]
    for damaged in (whole[:20], *map(json.dumps, changed)):
        path.write_text(damaged)
        assert tune() == (2, 3, False)
    assert tune() == (2, 3, True)


@pytest.mark.parametrize(
    ("choice", "rejected", "cached"), [([1], 3, True), ([0], 2, False), ([1], 7, False)]
)
def test_a_format_1_entry_is_kept_unless_it_is_wrong(choice, rejected, cached, cache):
    program = jax.jit(partial(doubled, block=1)).lower(X).as_text()
    machine = device_name(), platform.node(), jax.__version__
    asked = [TILES, None, None, 24, np.inf, None, 0]
    key = hashlib.sha256(repr((program, machine, asked)).encode()).hexdigest()[:32]
    causes = [{"config": {"block": rejected}, "cause": "its outputs differ from the default's"}]
    entry = {"choice": choice, "speed_up": 1.4, "measurements": 3, "rejected": causes}
    (cache / "tuned-1").mkdir()
    (cache / f"tuned-1/{key}.json").write_text(json.dumps(entry))
    assert [tune(), tune()] == [(2, 3, cached), (2, 3, True)]


def collected(out, function=doubled, x=X, tiles=TILES, **settings):
    return collect([Program("own", function, [x], tiles)], out, **{"rounds": 2} | settings)


@pytest.mark.parametrize(
    "change",
    [
        {"function": partial(doubled, edited=2)},
        {"x": -X},
        {"tiles": {"block": [1, 4]}},
        {"configs": 2},
        {"rounds": 4},
    ],
    ids=lambda change: next(iter(change)),
)
def test_collect_measures_again_what_has_changed(change, tmp_path):
    first = collected(tmp_path)
    [path] = tmp_path.rglob("*.npz")
    before = path.read_bytes()
    assert collected(tmp_path)["programs"] == first["programs"] and path.read_bytes() == before
    result = collected(tmp_path, **change)
    assert path.read_bytes() != before and result["reused"] == []


def test_collect_sees_an_edit_outside_the_function(tmp_path):
    def scaled(x):
        return scale * x @ x

    def on_the_host(x, *, block):
        return jax.pure_callback(lambda x: scale * x, x, x)

    programs = [Program("scaled", scaled, [X]), Program("host", on_the_host, [X], TILES)]
    reused = []
    for scale in (2, 2, 3):  # noqa: B007
        reused.append(collect(programs, tmp_path, configs=2, rounds=2)["reused"])
    assert reused == [[], ["layout/train/scaled"], []]


def test_collect_destroys_nothing(tmp_path):
    collected(tmp_path)
    [path] = tmp_path.rglob("*.npz")
    path.write_bytes(cut := path.read_bytes()[:100])
    for out, message in ((tmp_path, "is damaged, or was not written"), (path, "is not a folder")):
        with pytest.raises(UserError, match=message):
            collected(out)
    assert path.read_bytes() == cut
