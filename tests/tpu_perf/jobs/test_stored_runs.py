import json

import numpy as np
import pytest

from tests.helpers import files_of, quick_train
from tests.tpu_perf.jobs.stored_run import write_stored_run
from tpu_perf.api import UserError, explain, predict, search
from tpu_perf.data.dataset import Dataset

COLLECTION = "layout:xla:default"
RELEASED_SCORES = {
    False: [2.427485, 2.011082, 2.009268, 2.011039, 2.425808, 2.008515],
    True: [2.45929, 2.002787, 1.999934, 2.002752, 2.457272, 1.999749],
}
"""Of every 200th row of unet3d, from the code at 703613f, without and with frequencies."""


@pytest.mark.parametrize("frequency", RELEASED_SCORES)
def test_a_released_run_gives_the_scores_that_it_gave(tpugraphs, tmp_path, frequency):
    (path,) = files_of(tpugraphs / "official", COLLECTION, "train")
    run = write_stored_run(tmp_path / "run", candidate_frequency=frequency)
    scores = predict(run, path)["scores"]
    np.testing.assert_allclose(scores[::200], RELEASED_SCORES[frequency], atol=2e-5)
    change = explain(run, path, 0, 200)["change"]
    assert change == pytest.approx(np.expm1(scores[0] - scores[200]), abs=1e-4)
    if frequency:
        with pytest.raises(UserError, match="always uses frequencies"):
            predict(run, path, graph_only=True)
        with pytest.raises(UserError, match="candidate-frequency"):
            search(run, path)
    else:
        found = search(run, path)
        assert found["score"] < min(scores) and not found["exact"]


@pytest.mark.parametrize("frequency", [False, True])
def test_a_released_runs_own_command_still_reopens_it(demo, tmp_path, frequency):
    run = write_stored_run(
        tmp_path / "run",
        Dataset.load([COLLECTION], demo).fingerprint,
        True,
        candidate_frequency=frequency,
    )
    (run / "summary.json").write_text(json.dumps({"steps": 20}))
    assert quick_train(COLLECTION, demo, run) == {"steps": 20, "run": str(run)}
