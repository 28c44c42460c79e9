import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import zscore

from tpu_perf.ranking.losses import Labels, graph_loss


@pytest.mark.parametrize("length", [20, 70])
def test_losses_follow_their_formulas_whatever_the_padding(length):
    rng = np.random.default_rng(0)
    scores, seconds = rng.normal(size=length), rng.uniform(1, 2, 20)
    merits = -3 * zscore(scores[:20])[np.argsort(seconds)]
    expected = {
        "listmle": np.mean([logsumexp(merits[i:]) - merits[i] for i in range(20)]),
        "hinge": np.maximum(0, 1 - (merits[:, None] - merits))[np.triu_indices(20, 1)].mean(),
        "mse": np.mean((scores[:20] - np.log(seconds)) ** 2),
    }
    for name, value in expected.items():
        loss = graph_loss(name, scores, Labels.of(seconds, length), 3)
        assert loss == pytest.approx(value, rel=1e-4)


def test_labels_keep_runtimes_apart_that_float32_would_merge():
    seconds = (70_950_843_334 + np.array([1, 0, 1, 2])) * 1e-9
    assert Labels.of(seconds, 4).ranks.tolist() == [1, 0, 1, 2]


@pytest.mark.parametrize("name", ["listmle", "hinge"])
def test_one_config_gives_zero_gradients(name):
    gradient = jax.grad(lambda scores: graph_loss(name, scores, Labels.of(np.ones(1), 64), 1.0))
    assert not np.any(gradient(np.ones(64, np.float32)))
