import numpy as np
import pytest
import rax
from scipy import stats

from tpu_perf.ranking import metrics


@pytest.mark.parametrize("levels", [2, 5, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_scipy_rax_and_their_definitions(seed, levels):
    scores, runtimes = np.random.default_rng(seed).integers(1, levels + 1, (2, 60)).astype(float)
    by_score, by_runtime = (np.sign(x[:, None] - x) for x in (scores, runtimes))
    tau_b = (by_score * by_runtime).sum() / np.sqrt(abs(by_score).sum() * abs(by_runtime).sum())
    order = np.argsort(scores, kind="stable")

    found = metrics.graph_metrics("layout", scores, runtimes)
    assert found["kendall_tau"] == pytest.approx(stats.kendalltau(scores, runtimes).statistic)
    assert found["kendall_tau"] == pytest.approx(tau_b)
    assert found["opa"] == pytest.approx(float(rax.opa_metric(-scores, levels - runtimes)))
    assert found["kaggle_score"] == pytest.approx(stats.kendalltau(range(60), runtimes[order])[0])


def test_top_k_and_the_tile_score():
    runtimes = np.array([15.0, 14, 13, 12, 11, 10])
    found = metrics.graph_metrics("tile", np.arange(6.0), runtimes)
    expected = pytest.approx((0.5, 0.1, 0.9))
    assert (found["top1_error"], found["top5_error"], found["kaggle_score"]) == expected


def test_tied_scores_earn_nothing_and_tied_runtimes_do_not_count():
    no_skill = metrics.graph_metrics("layout", np.ones(3), np.arange(1.0, 4))
    no_order = metrics.graph_metrics("layout", np.arange(3.0), np.ones(3))
    assert (no_skill["kendall_tau"], no_skill["opa"]) == (0, 0)
    assert (no_order["kendall_tau"], no_order["opa"]) == (None, None)
    assert metrics.mean_metrics([{"tau": None}, {"tau": 0.5}, {"tau": 1}]) == {"tau": 0.75}
