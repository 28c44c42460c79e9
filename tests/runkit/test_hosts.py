import json

import numpy as np
import pytest

from runkit.loop import BATCHES_AHEAD
from runkit.storage.rundir import RunDirectory
from tests.helpers import finished, joining, start
from tests.runkit.test_loop import run_task


@pytest.mark.parametrize("signal", ["SIGTERM", pytest.param("SIGINT", marks=pytest.mark.slow)])
def test_hosts_share_batches_stop_together_and_hear_of_errors(signal, tmp_path):
    line = "tests.runkit.two_hosts", "--out", tmp_path, "--signal", signal, "--json"
    done = list(map(finished, [start(*line, *flags) for flags in joining(2)]))
    assert [host.returncode for host in done] == [0, 0], done
    leader, follower = (json.loads(host.stdout) for host in done)
    assert (leader["share"], follower["share"]) == ([0, 1, 2, 3], [4, 5, 6, 7])
    assert follower["large"] == sum(range(10**6))
    assert leader["exchanges in 20 steps"] == leader["exchanges in 200 steps"] > 0
    assert all(leader["timed"][key] == follower["timed"][key] for key in ("steps", "seconds"))
    assert leader["timed"]["seconds"] >= 1.2
    [saved] = map(int, leader["saved"])
    assert 70 < saved < 10**5 / 5
    assert all(0 <= host["last asked"] + 1 - saved <= BATCHES_AHEAD for host in (leader, follower))
    assert (leader["error"], follower["error"]) == ("host 1: no data here", "no data here")
    one, two = run_task(tmp_path / "one")[0], RunDirectory.open(tmp_path / "200", "test")
    np.testing.assert_allclose(two.best_arrays()["weights"], one.best_arrays()["weights"], 1e-4)
