import json

import numpy as np

from runkit.storage.rundir import RunDirectory
from tests.helpers import finished, joining, start
from tests.runkit.test_loop import run_task


def test_hosts_share_batches_stop_and_resume_together_and_hear_of_errors(tmp_path):
    hosts = [
        start("tests.runkit.two_hosts", "--out", tmp_path / "two", "--json", *flags)
        for flags in joining(2)
    ]
    done = list(map(finished, hosts))
    assert [host.returncode for host in done] == [0, 0], done
    leader, follower = (json.loads(host.stdout) for host in done)
    assert (leader["share"], follower["share"]) == ([0, 1, 2, 3], [4, 5, 6, 7])
    assert follower["large"] == sum(range(10**6))
    assert 60 < leader["resumed_at"] == follower["resumed_at"] < 80
    assert (leader["error"], follower["error"]) == ("host 1: no data here", "no data here")
    one, two = run_task(tmp_path / "one")[0], RunDirectory.open(tmp_path / "two", "test")
    np.testing.assert_allclose(two.best_arrays()["weights"], one.best_arrays()["weights"], 1e-4)
