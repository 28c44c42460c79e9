"""The verdict and the intervals, on simulated scores."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale
from skipnet.essays.heads.intervals import Intervals
from skipnet.essays.report.verdict import verdict_of

PROMPT = {"essays": 200, "qwk": 0.8, "human_qwk": 0.85, "smd": 0.1}
GOOD = PROMPT | {"length_only_qwk": 0.7, "qwk_interval": [0.75, 0.85], "subgroups": {}}


@pytest.mark.parametrize(
    ("changes", "decision", "cause"),
    [
        ({}, "fit to use", "passes"),
        ({"human_qwk": None, "length_only_qwk": None}, "fit to use", "passes"),
        ({"qwk": 0.699, "human_qwk": 0.7, "length_only_qwk": 0}, "do not use", "under 0.70"),
        ({"human_qwk": 0.91}, "do not use", "behind two people"),
        ({"length_only_qwk": 0.8}, "do not use", "counting words"),
        ({"qwk_interval": [0.65, 0.9]}, "use with care", "could really be 0.65"),
        ({"essays": 5}, "use with care", "only 5 essays"),
        ({"prompts": {"a": PROMPT | {"smd": -0.16}}}, "use with care", "lower than people"),
        ({"prompts": {"a": PROMPT, "b": PROMPT | {"qwk": 0.74}}}, "use with care", "prompt b"),
        ({"subgroups": {"year": {"7": PROMPT | {"smd": 0.11}}}}, "use with care", "year is 7"),
    ],
)
def test_each_threshold_decides_the_verdict(changes, decision, cause):
    verdict = verdict_of(GOOD | {"prompts": {"a": PROMPT}} | changes)
    [finding] = verdict["findings"]
    assert verdict["decision"] == decision and cause in finding


def simulated(scale, count, seed):
    """Estimates, and people's scores that scatter round a line through them."""
    rng = np.random.default_rng(seed)
    quality = rng.normal(0.5, 0.2, count)
    human = scale.nearest(scale.score_at(quality + 0.12 * rng.standard_t(5, count)))
    essays = Essays.of([""] * count, ["a"] * count, [""] * count)
    essays = replace(essays, scores=human[:, None], raters=np.zeros((count, 1, 2)))
    return essays, scale.score_at(1.3 * quality - 0.15)[:, None]


@pytest.mark.parametrize("scale", [Scale("a", 0, 0, 3, 1), Scale("a", 0, 0, 30, 0.5)])
def test_intervals_cover_nine_in_ten_new_essays(scale):
    essays, estimates = simulated(scale, 2000, 0)
    intervals = Intervals.fit(essays, estimates, [scale])
    oracle = LinearRegression().fit(estimates, essays.scores[:, 0])
    assert intervals.slopes == pytest.approx(oracle.coef_)

    essays, estimates = simulated(scale, 5000, 1)
    low, high, uncertainty = intervals.confidence(estimates[:, 0], 0, scale)
    human, given = essays.scores[:, 0], scale.nearest(estimates[:, 0])
    assert 0.88 < np.mean((low <= human) & (human <= high)) < 0.93
    assert (low <= given).all() and (given <= high).all()
    errors = np.square(human - given)[np.argsort(uncertainty)]
    assert errors[-1000:].mean() > 1.1 * errors.mean()


def test_eight_essays_vouch_only_for_the_whole_scale():
    essays, estimates = simulated(scale := Scale("a", 0, 1, 6, 1), 8, 0)
    low, high, _ = Intervals.fit(essays, estimates, [scale]).confidence(estimates[:, 0], 0, scale)
    assert set(low) == {1} and set(high) == {6}
