import json
import resource
import signal
import time
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from runkit.distributed.devices import data_mesh
from runkit.errors import UserError
from runkit.loop import Position, Task, fit
from runkit.settings import LoopSettings, defaults_of
from runkit.storage.rundir import RunDirectory
from runkit.training.checkpoints import Checkpoints

TRUTH = np.array([1.0, -2.0, 0.5], np.float32)
SETTINGS = LoopSettings(steps=200, learning_rate=0.1, validations=5)


def batch(step):
    inputs = np.random.default_rng(step).normal(size=(8, 3)).astype(np.float32)
    return inputs, inputs @ TRUTH


REGRESSION = Task(
    title="regression",
    params={"weights": np.zeros(3, np.float32)},
    loss=lambda params, batch: jnp.mean((batch[0] @ params["weights"] - batch[1]) ** 2),
    batch=batch,
    validate=lambda params: {"error": float(abs(params["weights"] - TRUTH).max())},
    merit=lambda metrics: -metrics["error"],
)


def run_task(path, task=REGRESSION, settings=SETTINGS):
    with RunDirectory.claim(path, "test", {"size": {"width": 1}}) as run:
        return run, fit(task, settings, run, data_mesh())


def signal_after(step, number, patch=setattr):
    """The process gets a signal, once, when it has made this many steps."""
    progress, waiting = Position.progress, [number]

    def signalling(position, settings):
        if position.step == step and waiting:
            signal.raise_signal(waiting.pop())
        return progress(position, settings)

    patch(Position, "progress", signalling)


def test_fits_logs_and_draws(tmp_path):
    run, outcome = run_task(tmp_path)
    np.testing.assert_allclose(run.best_params(REGRESSION.params)["weights"], TRUTH, atol=0.02)
    assert [record["step"] for record in run.read_log()] == [40, 80, 120, 160, 200]
    assert outcome["steps"] == 200
    assert run.curves.read_bytes().startswith(b"\x89PNG")


def test_keeps_the_best_weights_not_the_last(tmp_path):
    run, outcome = run_task(tmp_path, replace(REGRESSION, merit=lambda metrics: metrics["error"]))
    kept = REGRESSION.validate(run.best_params(REGRESSION.params))
    assert outcome["best_step"] == 40
    assert kept == run.read_log()[0]["validation"]


def test_later_weights_win_when_they_are_within_noise_of_the_best(tmp_path):
    merits = iter([1.0, 0.97, 0.94, 0.91, 0.88])
    drifting = replace(REGRESSION, validate=lambda _: {"merit": next(merits)}, merit_noise=0.07)
    _, outcome = run_task(tmp_path, replace(drifting, merit=lambda metrics: metrics["merit"]))
    assert outcome["best_step"] == 120


def test_an_interrupted_run_ends_like_an_uninterrupted_one(tmp_path):
    def failing(step):
        if step == 130:
            raise KeyboardInterrupt
        return batch(step)

    asked = []
    whole, _ = run_task(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run_task(tmp_path / "cut", replace(REGRESSION, batch=failing))
    watched = replace(REGRESSION, batch=lambda step: asked.append(step) or batch(step))
    resumed, _ = run_task(tmp_path / "cut", watched)
    assert asked[0] == 120
    for ours, theirs in zip(resumed.read_log(), whole.read_log(), strict=True):
        assert ours | {"seconds": 0} == theirs | {"seconds": 0}


def test_with_a_scratch_folder_a_run_holds_only_results(tmp_path, monkeypatch):
    def failing(step):
        if step == 130:
            raise KeyboardInterrupt
        return batch(step)

    whole, _ = run_task(tmp_path / "whole")
    monkeypatch.setenv("RUNKIT_SCRATCH", str(tmp_path / "scratch"))
    with pytest.raises(KeyboardInterrupt):
        run_task(tmp_path / "drive", replace(REGRESSION, batch=failing))
    assert {path.name for path in (tmp_path / "drive").glob("[!.]*")} == {"run.json"}
    asked = []
    run, _ = run_task(
        tmp_path / "drive", replace(REGRESSION, batch=lambda n: asked.append(n) or batch(n))
    )
    run.finish({"steps": 200})
    assert asked[0] == 120 and not run.checkpoints.exists()
    assert run.best_record()["validation"] == whole.best_record()["validation"]
    assert len(run.read_log()) == 5 and not any((tmp_path / "scratch").iterdir())


def test_preemption_keeps_every_step(tmp_path, monkeypatch):
    signal_after(56, signal.SIGTERM, monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt):
        run_task(tmp_path)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["57"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_checkpoint_that_cannot_be_written_is_named_and_the_last_one_stays(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"x": np.zeros(10**5)}, {"step": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
    try:
        with pytest.raises(UserError, match="File too large"), Checkpoints(tmp_path) as failing:
            failing.save(2, {"x": np.random.default_rng(0).random(10**5)}, {"step": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.restore({"x": np.ones(10**5)})[1] == {"step": 1}


def test_weights_that_a_finite_loss_spoiled_are_not_saved(tmp_path):
    cusp = replace(REGRESSION, loss=lambda params, _: jnp.linalg.norm(params["weights"]))
    with pytest.raises(UserError, match="loss became nan"):
        run_task(tmp_path, cusp, LoopSettings(steps=1))
    assert RunDirectory.open(tmp_path, "test").best_record() is None


def test_a_time_budget_alone_ends_the_run(tmp_path):
    _, outcome = run_task(tmp_path, settings=LoopSettings(max_minutes=0.01))
    assert outcome["seconds"] >= 0.6


def test_a_nan_loss_stops_the_run_and_keeps_the_best_weights(tmp_path):
    poisoned = replace(REGRESSION, batch=lambda n: (batch(n)[0], batch(n)[1] * [1, np.nan][n > 99]))
    with pytest.raises(UserError, match="loss became nan"):
        run_task(tmp_path, poisoned)
    assert RunDirectory.open(tmp_path, "test").best_record()["step"] == 80


def test_refuses_a_different_run_a_busy_run_and_other_files(tmp_path):
    def claim(path, width=1):
        with RunDirectory.claim(path, "test", {"size": {"width": width}}):
            pass

    with RunDirectory.claim(tmp_path / "run", "test", {"size": {"width": 1}}):  # noqa: SIM117
        with pytest.raises(UserError, match="another process"):
            claim(tmp_path / "run")
    with pytest.raises(UserError, match="width was 1, now 2"):
        claim(tmp_path / "run", width=2)
    with pytest.raises(UserError, match="holds other files"):
        claim(tmp_path)


def test_a_setting_added_since_a_run_began_need_only_have_its_default(tmp_path):
    def claim(**settings):
        defaults = {"settings": defaults_of(LoopSettings)}
        with RunDirectory.claim(tmp_path, "test", {"settings": settings}, defaults=defaults):
            pass

    claim(seed=3)
    claim(seed=3, validations=LoopSettings.validations)
    with pytest.raises(UserError, match="validations was 20, now 4"):
        claim(seed=3, validations=4)


def test_a_stage_is_worked_once_while_its_result_is_valid(tmp_path):
    results = iter([{"value": 1}, {"value": 2, "seconds": 7}])
    stage = RunDirectory(tmp_path, {}).stage("fit")
    stage.write_log([{"seconds": 100}])
    first = stage.once(results.__next__)
    assert first["seconds"] > 100 and stage.once(results.__next__) == first
    assert stage.once(results.__next__, lambda x: x["value"] > 1) == {"value": 2, "seconds": 7}


def test_refuses_a_newer_format(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        RunDirectory.open(tmp_path, "test")


def test_compiling_is_not_counted_against_the_minutes(tmp_path):
    def slow_to_trace(params, batch):
        time.sleep(1.5)
        return REGRESSION.loss(params, batch)

    settings = LoopSettings(max_minutes=0.02, validations=1)
    assert run_task(tmp_path, replace(REGRESSION, loss=slow_to_trace), settings)[1]["steps"] > 1
