"""The first release's own code writes each run, and today's takes it up."""

import json
import shutil
import signal
import time

import numpy as np
import pytest

from tests.helpers import command, finished

ANSWERS = {"kendall_tau", "opa", "top1_error", "score", "skip_ratio", "top1", "macs", "qwk"}
AS_USERS_RUN = {"XLA_FLAGS": ""}
"""The other tests switch off the compiler's optimiser."""


def answers(trainer, run, **options):
    done = command(*trainer.using, "--run", run, "--json", **options)
    assert done.returncode == 0, done.stderr
    return {key: value for key, value in json.loads(done.stdout).items() if key in ANSWERS}


def test_a_released_run_opens_resumes_and_gives_the_same_answers(trainer, released, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    old = trainer.start(whole, cwd=released)
    while old.poll() is None and not any(whole.glob("**/checkpoints/*[0-9]")):
        time.sleep(0.005)
    old.send_signal(signal.SIGSTOP)
    shutil.copytree(whole, cut)
    old.send_signal(signal.SIGCONT)
    assert (done := finished(old)).returncode == 0, done.stderr

    expected = answers(trainer, whole, cwd=released)
    assert expected and answers(trainer, whole, **AS_USERS_RUN) == pytest.approx(expected, abs=1e-4)
    assert (done := trainer.run(cut, **AS_USERS_RUN)).returncode == 0, done.stderr
    assert "resuming" in done.stderr
    resumed, straight = (trainer.weights(run, trainer.trained_prefix) for run in (cut, whole))
    np.testing.assert_allclose(resumed, straight, atol=3e-3, rtol=1e-3)
