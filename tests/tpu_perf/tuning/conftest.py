import jax
import numpy as np
import pytest

from tpu_perf.tuning import tuner
from tpu_perf.tuning.measuring.timing import Harness


@pytest.fixture
def clock(monkeypatch):
    """Replaces timing, so that no test depends on the machine. Set `cost`, of a config.

    The default's config is None. Until `cost` is set, larger blocks are faster.
    """

    class Clock:
        def cost(config):
            return 1 / (1 + config.get("block", 1)) if config else 1.0

    def call(harness, choice, original=Harness.call):
        made = original(harness, choice)
        made.config = harness._space.config_of(choice)
        return made

    def time_interleaved(calls, rounds):
        return np.tile([Clock.cost(getattr(call, "config", None)) for call in calls], (rounds, 1))

    monkeypatch.setattr(Harness, "call", call)
    monkeypatch.setattr(tuner, "time_interleaved", time_interleaved)
    return Clock


@pytest.fixture
def float32_matmuls(monkeypatch):
    """An accelerator multiplies float32 in fewer bits, unless it is told otherwise."""
    precision = None if jax.default_backend() == "cpu" else "highest"
    if precision:
        monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", precision)
    with jax.default_matmul_precision(precision):
        yield
