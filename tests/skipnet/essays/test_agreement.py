import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score

from skipnet.essays.agreement import agreement, qwk


@pytest.mark.parametrize("seed", range(8))
def test_qwk_matches_scikit_learn_with_absent_levels_counted(seed):
    rng = np.random.default_rng(seed)
    first = rng.choice([2, 3, 7, 12], 50)
    second = np.where(rng.random(50) < 0.5, first, rng.choice([2, 7, 9], 50))
    expected = cohen_kappa_score(first, second, labels=range(2, 13), weights="quadratic")
    assert qwk(first, second) == pytest.approx(expected)
    assert qwk(first / 2, second / 2) == pytest.approx(expected)
    assert abs(cohen_kappa_score(first, second, weights="quadratic") - expected) > 1e-5


def test_one_level_is_defined():
    threes = np.full(5, 3.0)
    assert (qwk(threes, threes), qwk(threes, threes + 1)) == (1, 0)
    assert qwk(np.arange(5.0), threes) == pytest.approx(0)
    found = agreement(threes, threes, 1)
    assert (found["pearson"], found["smd"]) == (None, None)


def test_adjacent_means_one_step_of_the_scale():
    human, other = np.array([1, 1.5, 2, 3]), np.array([1, 2, 3, 3])
    found = agreement(human, other, 0.5)
    assert (found["exact"], found["adjacent"]) == (0.5, 0.75)
    assert found["pearson"] == pytest.approx(stats.pearsonr(human, other).statistic)
    assert found["smd"] == pytest.approx(0.375 / stats.tstd(human))
