import json
from pathlib import Path

import numpy as np
import pytest

from runkit.storage.paths import local_path
from tests.helpers import finished, joining
from tests.runkit.stand_in import gcsfs


def losses(run):
    [log] = run.rglob("metrics.jsonl")
    return [json.loads(line)["loss"] for line in log.read_text().splitlines()]


@pytest.mark.usefixtures("empty_bucket")
def test_two_hosts_of_two_devices_put_one_devices_run_in_a_bucket(trainer, undisturbed, tmp_path):
    outs = ["gs://bucket/leader", tmp_path / "follower"]
    environment = {"JAX_NUM_CPU_DEVICES": "2", "RUNKIT_CACHE": str(tmp_path)}
    environment["PYTHONPATH"] = str(Path(gcsfs.__file__).parent)
    # Pods are accelerators, so this also holds their choices against the CPU's.
    environment["RUNKIT_BACKEND"] = "accelerator"
    hosts = [
        trainer.start(out, *flags, "--json", **environment)
        for out, flags in zip(outs, joining(2), strict=True)
    ]
    for out, done in zip(outs, map(finished, hosts), strict=True):
        assert done.returncode == 0, done.stderr
        assert "on 4 cpu" in done.stderr
        assert json.loads(done.stdout)["run"] == str(out)
    assert not outs[1].exists()
    assert not (tmp_path / "compiled").exists()
    outs[0] = local_path(outs[0])  # From the bucket, since the leader had a cache of its own.
    assert len(list(outs[0].glob("checkpoints/*"))) == len(list(undisturbed.glob("checkpoints/*")))
    np.testing.assert_allclose(losses(outs[0]), losses(undisturbed), rtol=1e-3)
    np.testing.assert_allclose(trainer.weights(outs[0]), trainer.weights(undisturbed), atol=3e-3)
