import json
import os
import random
import resource
import shutil
import signal
import time

import numpy as np

from tests.helpers import command, finished

KILLS = int(os.environ.get("KILLS", 1))
"""At random moments. Raise it for a longer trial."""


def wait_for(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.001)


def names_in(folder):
    return [name for _, folders, files in os.walk(folder) for name in folders + files]


def last_line(done, status):
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()[-1]


def test_a_run_that_meets_every_fault_ends_like_an_undisturbed_one(trainer, undisturbed, tmp_path):
    out = tmp_path / "run"
    full = trainer.start(out, PYTHONDONTWRITEBYTECODE="1")
    resource.prlimit(full.pid, resource.RLIMIT_FSIZE, (4000, 4000))
    assert "cannot be written (File too large)" in last_line(finished(full), 2)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    first = trainer.start(out)
    wait_for(first, lambda: "training" in first.stderr.readline())
    first.send_signal(signal.SIGSTOP)
    assert "another process is training here" in last_line(trainer.run(out), 2)
    first.send_signal(signal.SIGINT)
    first.send_signal(signal.SIGCONT)
    assert "run the same command to continue" in last_line(finished(first), 130)

    with trainer.start(out) as saving:
        wait_for(saving, lambda: any("orbax-checkpoint-tmp" in name for name in names_in(out)))
        saving.kill()
    assert saving.returncode == -signal.SIGKILL
    rng = random.Random(0)
    for _ in range(KILLS):
        with trainer.start(out) as process:
            wait_for(process, lambda: "training" in process.stderr.readline())
            time.sleep(rng.uniform(0, 1))
            process.kill()

    moved = out.rename(tmp_path / "moved")
    assert (done := trainer.run(moved)).returncode == 0, done.stderr
    np.testing.assert_array_equal(trainer.weights(moved), trainer.weights(undisturbed))


def test_a_loss_of_nan_stops_the_run_and_spoils_no_file(trainer, tmp_path):
    assert "the loss became nan" in last_line(trainer.run(tmp_path, trainer.rate_flag, 1e30), 2)
    assert not (tmp_path / "summary.json").exists()


def test_a_newer_format_is_refused_by_name(trainer, undisturbed, tmp_path):
    run = shutil.copytree(undisturbed, tmp_path / "newer")
    (run / "run.json").write_text(json.dumps({"format": 99}))
    assert f"{run}: has format 99" in last_line(command(*trainer.using, "--run", run), 2)
