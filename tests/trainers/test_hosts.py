import json

import numpy as np

from tests.helpers import finished, joining


def losses(run):
    [log] = run.rglob("metrics.jsonl")
    return [json.loads(line)["loss"] for line in log.read_text().splitlines()]


def test_two_hosts_of_two_devices_give_the_run_of_one_device(trainer, undisturbed, tmp_path):
    outs = [tmp_path / "leader", tmp_path / "follower"]
    environment = {"JAX_NUM_CPU_DEVICES": "2", "RUNKIT_CACHE": str(tmp_path)}
    # Pods are accelerators, so this also holds their choices against the CPU's.
    environment["RUNKIT_BACKEND"] = "accelerator"
    hosts = [
        trainer.start(out, *flags, "--json", **environment)
        for out, flags in zip(outs, joining(2), strict=True)
    ]
    for done in map(finished, hosts):
        assert done.returncode == 0, done.stderr
        assert "on 4 cpu" in done.stderr
        assert json.loads(done.stdout)["run"]
    assert not outs[1].exists()
    assert not (tmp_path / "compiled").exists()
    assert len(list(outs[0].glob("checkpoints/*"))) == len(list(undisturbed.glob("checkpoints/*")))
    np.testing.assert_allclose(losses(outs[0]), losses(undisturbed), rtol=1e-3)
    np.testing.assert_allclose(trainer.weights(outs[0]), trainer.weights(undisturbed), atol=3e-3)
