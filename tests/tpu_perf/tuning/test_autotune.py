import json

import jax
import jax.numpy as jnp
import nbformat
import numpy as np
import pytest
from jax.experimental import pallas
from nbclient import NotebookClient

from runkit.errors import UserError
from tests.helpers import ROOT, command, quick_train, rewrite
from tpu_perf.api import Program, autotune, collect, programs_in
from tpu_perf.tuning.measuring.spaces import space_of
from tpu_perf.tuning.surrogate import next_candidate

X = np.random.default_rng(0).standard_normal((4, 8, 8)).astype(np.float32)
CUSTOM = jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")


def nested(inputs):
    def step(x, _):
        return jax.nn.relu(x @ X[0]), None

    return {"out": jax.lax.scan(step, jax.jit(jnp.matmul)(inputs["x"], inputs["x"]), length=2)[0]}


@pytest.mark.usefixtures("float32_matmuls")
def test_layouts_reach_nested_ops_and_change_no_value():
    space = space_of(nested, [inputs := {"x": X}])
    assert len(space.sizes) == 2
    for choice in ([1, 0], [0, 3], [9, 9]):
        function = space.compiled(np.array(choice))
        ports = sum(map(len, space.config_of(np.array(choice)).values()))
        lowered = jax.export.export(function, platforms=["tpu"], disabled_checks=[CUSTOM])(inputs)
        assert lowered.mlir_module().count("@LayoutConstraint") == ports > 0
        for given in (inputs, {"x": X[0]}):
            np.testing.assert_allclose(function(given)["out"], nested(given)["out"], atol=1e-3)
    gradients = [
        jax.grad(lambda i, f=f: f(i)["out"].sum())(inputs)["x"] for f in (function, nested)
    ]
    np.testing.assert_allclose(*gradients, atol=1e-2)


def test_a_slot_names_the_most_minor_axes_first():
    space = space_of(jnp.matmul, [X, X])
    [option] = [n for n in range(10) if space.options.layouts[n, :2].tolist() == [2, 0]]
    assert (
        "result_layouts = [dense<[2, 0, 1]>"
        in space.compiled(np.array([option])).lower(X, X).as_text()
    )


@pytest.mark.usefixtures("float32_matmuls")
def test_layouts_are_tuned_from_a_run(clock, layout_run):
    clock.cost = lambda config: 1.0 if config and "output" in config.get("dot 0", ()) else 2.0
    tuned = autotune(nested, {"x": X}, run=layout_run["run"], measurements=8)
    assert tuned.speed_up == 2
    assert "output" in tuned.config["dot 0"]


def doubled(x, *, block):
    """A Pallas kernel that drops rows when they do not divide, and refuses a block of 5."""
    assert block != 5, "no such block"

    def kernel(source, target):
        target[...] = 2 * source[...]

    spec = pallas.BlockSpec((block, 8), lambda index: (index, 0))
    options = {"grid": (len(x) // block,), "in_specs": [spec], "out_specs": spec, "interpret": True}
    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)


def test_wrong_and_broken_candidates_are_survived_and_the_answer_is_cached(clock):
    clock.cost = lambda config: {4: 0.5, 3: 0.1}.get(config and config["block"], 1.0)
    tiles = {"block": [1, 2, 3, 4, 5, 8]}
    tuned = autotune(doubled, X[0], tiles=tiles, default={"block": 2})
    assert (tuned.config, tuned.speed_up, tuned.cached) == ({"block": 4}, 2, False)
    causes = {found["config"]["block"]: found["cause"] for found in tuned.rejected}
    assert causes == {
        3: "its outputs differ from the default's",
        5: "AssertionError: no such block",
    }
    np.testing.assert_array_equal(tuned(X[1]), 2 * X[1])

    clock.cost = lambda config: 1.0 if config is None else 0.99
    again = autotune(doubled, X[1], tiles=tiles, default={"block": 2})
    assert (again.config, again.cached) == ({"block": 4}, True)
    other = autotune(doubled, X[0, :4], tiles=tiles, default={"block": 2})
    assert (other.config, other.speed_up, other.cached) == ({"block": 2}, 1, False)


@pytest.mark.parametrize("seed", range(5))
def test_the_surrogate_finds_the_bottom_of_a_bowl_in_few_measurements(seed):
    grid = np.indices((12, 12)).reshape(2, -1).T / 2
    times = 1 + np.square(grid - np.random.default_rng(seed).uniform(1, 5, 2)).sum(1) / 6
    measured = {0: times[0]}
    while len(measured) < 14:
        index = next_candidate(grid, None, measured)
        measured[index] = times[index]
    assert min(measured.values()) < 1.05 * times.min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has 0 dots and convolutions"),
        ({"tiles": {"block": [0.5]}}, "give positive integers"),
        ({"tiles": {"block": [1]}, "default": {"rows": 1}}, "no others in default"),
        ({"tiles": dict.fromkeys("abc", range(1, 99))}, "over 100,000 candidates"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        autotune(jnp.tanh, X, **options)


def test_the_suites_have_20_programs_and_100_tiles():
    layouts, tiles = programs_in(["layouts"]), programs_in(["tiles"])
    assert min(len(layouts), len(tiles)) >= 20
    for program in layouts + tiles:
        jax.eval_shape(lambda *x, p=program: p.function(*x, **p.default), *program.arguments)
    assert min(np.prod([len(sizes) for sizes in p.tiles.values()]) for p in tiles) >= 100


def test_collected_files_train_and_resume_on_their_own_device(tmp_path):
    flags = "--programs", "layouts", "--only", "tucker", "bilinear", "--configs", 3, "--rounds", 2
    first = json.loads(command("tpu_perf.collect", "--out", tmp_path, *flags, "--json").stdout)
    assert list(first["programs"]) == ["layout/train/tucker", "layout/valid/bilinear"]
    assert quick_train("layout:xla:random", tmp_path, tmp_path / "run", steps=2)["steps"] == 2

    programs = programs_in(["layouts"], ["bilinear"])
    own = Program("own", doubled, [X[0]], {"block": [2, 3, 4]})
    second = collect([*programs, own], tmp_path, configs=3, rounds=2)
    assert second["programs"]["layout/valid/bilinear"] == first["programs"]["layout/valid/bilinear"]
    assert second["programs"]["tile/train/own_0"]["configs"] == 2
    [path] = tmp_path.glob("npz/**/tucker.npz")
    rewrite(path, path, device=np.array("TPU v5"))
    with pytest.raises(UserError, match="was measured on TPU v5"):
        collect(programs, tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_kernel")
def test_the_notebook_tunes_a_function(monkeypatch):
    monkeypatch.setenv("TPU_PERF_MEASUREMENTS", "3")
    notebook = nbformat.read(ROOT / "notebooks/autotune.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=ROOT)
    assert "queries" in notebook.cells[7].outputs[-1].data["text/plain"]
