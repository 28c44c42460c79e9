import numpy as np
import pytest

from tpu_perf.tuning import tuner
from tpu_perf.tuning.measuring.timing import Bench


@pytest.fixture
def clock(monkeypatch):
    """Replaces timing, so that no test depends on the machine. Set `cost`, of a config.

    The default's config is None. Until `cost` is set, larger blocks are faster.
    """

    class Clock:
        def cost(config):
            return 1 / (1 + config.get("block", 1)) if config else 1.0

    def call(bench, choice, original=Bench.call):
        made = original(bench, choice)
        made.config = bench._space.described(choice)
        return made

    def time_in_turns(calls, rounds):
        return np.tile([Clock.cost(getattr(call, "config", None)) for call in calls], (rounds, 1))

    monkeypatch.setattr(Bench, "call", call)
    monkeypatch.setattr(tuner, "time_in_turns", time_in_turns)
    return Clock
