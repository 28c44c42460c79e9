import json
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

from runkit.errors import UserError
from tests.helpers import ROOT
from tpu_perf.api import autotune
from tpu_perf.tuning import tuner

X = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)
TILES = {"block": [1, 2, 3]}


@pytest.fixture(autouse=True)
def searches(clock, tmp_path, monkeypatch):
    """The spaces that were searched."""
    monkeypatch.setenv("RUNKIT_CACHE", str(tmp_path / "cache"))
    found, run = [], tuner.Tuner.run
    monkeypatch.setattr(tuner.Tuner, "run", lambda self: found.append(self.space) or run(self))
    return found


def total(x, scale=1.0, *, block=1):
    """It loses rows where the block does not divide them."""
    blocks = x[: len(x) // block * block].reshape(-1, block, x.shape[1])
    return scale * jnp.sin(blocks).sum(0).sum(0)


def blocks_of(function):
    return [tuned.config["block"] for tuned in function.tuned.values()]


def test_three_shapes_tune_three_times_and_a_new_process_tunes_nothing(tmp_path, searches):
    function = autotune(tiles=TILES, file=(file := tmp_path / "tuned.json"))(total)
    for x in (X, X[:6], X[:5], X, jnp.asarray(X[:6])):
        np.testing.assert_allclose(function(x), total(x), atol=1e-5)
    assert (len(searches), blocks_of(function)) == (3, [2, 3, 1])

    script = f"""
from tests.tpu_perf.tuning.test_decorator import *
from tpu_perf.tuning import decorator
decorator.Harness = decorator.Tuner = None
function = autotune(tiles=TILES, file={str(file)!r})(total)
for x in (X, X[:6], X[:5]):
    np.testing.assert_allclose(jax.jit(function)(x), total(x), atol=1e-5)
print(blocks_of(function))"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[2, 3, 1]\n", done.stderr


def sharded(function):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")))


TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])),
    "scan": lambda f: lambda x: jax.lax.map(f, x[None]),
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_tunes_inside_a_transformation(name, searches):
    function, transformed = autotune(tiles=TILES)(total), TRANSFORMATIONS[name]
    np.testing.assert_allclose(transformed(function)(X), transformed(total)(X), atol=1e-5)
    np.testing.assert_allclose(function(X), total(X), atol=1e-5)
    assert (len(searches), blocks_of(function)) == (1, [2])


def test_a_pallas_kernel_is_tuned_and_lowers_for_tpu():
    @autotune(tiles={"block": [8, 16, 24]}, static_argnames="interpret", cache=False)
    def doubled(x, interpret, *, block):
        def kernel(source, target):
            target[...] = 2 * source[...]

        spec = pallas.BlockSpec((block, 128), lambda index: (index, 0))
        grid = {"grid": (len(x) // block,), "in_specs": [spec], "out_specs": spec}
        return pallas.pallas_call(kernel, jax.typeof(x), interpret=interpret, **grid)(x)

    x = np.resize(X, (32, 128))
    np.testing.assert_array_equal(doubled(x, True), 2 * x)
    assert blocks_of(doubled) == [16]
    lowered = jax.export.export(jax.jit(lambda x: doubled(x, False)), platforms=["tpu"])(x)
    assert "tpu_custom_call" in lowered.mlir_module()


def test_only_static_arguments_and_types_tell_calls_apart(searches):
    function = autotune(tiles=TILES, static_argnames="rows")(
        lambda x, rows, scale, *, block: total(x["x"][:rows], scale, block=block)
    )
    for rows, scale in ((8, 2.0), (8, 3.0), (6, 3.0)):
        np.testing.assert_allclose(
            function({"x": X}, rows, scale=scale), total(X[:rows], scale), atol=1e-5
        )
    assert (len(searches), blocks_of(function)) == (2, [2, 3])
    np.testing.assert_array_equal(function({"x": X}, 8, 1, block=3), total(X, block=3))
    assert len(searches) == 2


@pytest.mark.parametrize("placeholder", [np.zeros, np.ones])
def test_a_warm_up_on_placeholders_lets_no_wrong_size_through(placeholder):
    def mean_root(x, *, block):
        return jnp.sqrt(x[: len(x) // block * block]).mean()

    function = autotune(tiles=TILES)(mean_root)
    function(placeholder((8, 8), np.float32))
    assert blocks_of(function) == [2]


def test_what_cannot_be_tuned_runs_its_default(capsys):
    summed = autotune(tiles=TILES)(lambda x, block: jax.lax.psum(total(x, block=block), "i"))
    np.testing.assert_allclose(jax.vmap(summed, axis_name="i")(X[None])[0], total(X), atol=1e-5)
    closure = jax.jit(lambda s: autotune(tiles=TILES)(lambda x, block: total(x, s, block=block))(X))
    np.testing.assert_allclose(closure(2.0), total(X, 2.0), atol=1e-5)
    np.testing.assert_array_equal(autotune(tiles=TILES, search=False)(total)(X), total(X))
    assert capsys.readouterr().err.count("runs its default") == 3


def test_the_default_is_the_signatures_unless_it_is_ruled_out(clock):
    clock.cost = lambda config: 1.0
    decorate = autotune(tiles={"block": [2, 3]}, where=lambda x, block: len(x) % block == 0)
    function = decorate(partial(total, block=4))
    function(X), function(X[:3])
    assert blocks_of(function) == [4, 3]
    with pytest.raises(UserError, match="rules out every candidate"):
        function(X[:5])


def test_a_stored_answer_outlives_jax_but_not_an_edit(tmp_path, searches, monkeypatch):
    file = tmp_path / "tuned.json"

    def tune(lost=None, tiles=TILES, scale=1):
        def edited(x, *, block):
            return scale * total(x[1:] if block == lost else x, block=block)

        monkeypatch.setattr("tpu_perf.tuning.answers._in_use", set())
        (function := autotune(tiles=tiles, file=file)(edited))(X)
        return *blocks_of(function), len(searches)

    assert [tune(), tune(), tune(lost=2), tune()] == [(2, 1), (2, 1), (1, 2), (1, 2)]
    assert tune(tiles={"block": [1, 4]}) == (4, 3)
    assert len(json.loads(file.read_text())["answers"]) == 1
    monkeypatch.setattr(jax, "__version__", "99")
    assert tune(tiles={"block": [1, 4]}, scale=2) == (4, 3)
    assert tune(tiles={"block": [1, 4]}, lost=4) == (1, 4)


def test_an_edit_that_a_jaxpr_does_not_show_is_caught(searches):
    def tune(weights):
        function = autotune(tiles={"block": [1, 2]})(lambda x, block: x * weights[block - 1])
        function(X)
        return *blocks_of(function), len(searches)

    assert [tune([X, X]), tune([-X, -X]), tune([X, -X])] == [(2, 1), (2, 1), (1, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD", "restore it"),
        ('{"name": "mine"}', "not written by autotune"),
        ('{"autotune_format": 1, "answers": [{}]}', "is damaged"),
        ('{"autotune_format": 2}', "upgrade"),
    ],
)
def test_another_file_is_never_written_over(text, message, tmp_path):
    (file := tmp_path / "tuned.json").write_text(text)
    with pytest.raises(UserError, match=message):
        autotune(tiles=TILES, file=file)(total)(X)
    assert file.read_text() == text
