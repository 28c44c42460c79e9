"""A graph's costs as a table, in which a config's score is a look-up."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tpu_perf.model.grouped.encoder import GroupEncoder

PROGRAMS_FOR_FULL_TRUST = 32
NEGLIGIBLE = 0.1
"""An untrusted network must move a cost by this much, or a free option stays exactly free."""
ROWS_AT_ONCE = 4096


class Trust(NamedTuple):
    """How far scores move from the prior's costs (0) to the network's (1)."""

    on_new_programs: float = 1
    trained_on: Collection[str] = ()
    """The fingerprints of the programs that the network knows."""

    def of(self, program: str) -> float:
        return 1 if program in self.trained_on else self.on_new_programs


def default_trust(programs: int) -> float:
    """A network fitted to a few programs mostly learns what is peculiar to them."""
    return min(1, programs / PROGRAMS_FOR_FULL_TRUST)


class CostTable(NamedTuple):
    """A config's score is `log_base + log(1 + the sum of its options' costs)`."""

    log_base: float
    costs: Float[np.ndarray, " options"]
    """Each group's best option costs 0."""
    starts: Int[np.ndarray, " groups"]
    leaders: Int[np.ndarray, " groups"]

    @classmethod
    def of(
        cls, encoder: GroupEncoder, log_base: float, learned: np.ndarray, trust: float
    ) -> "CostTable":
        """Blends the network's `learned` costs with the prior's."""

        def least(costs: np.ndarray) -> np.ndarray:
            return np.minimum.reduceat(costs, encoder.starts)

        def above_least(costs: np.ndarray) -> np.ndarray:
            return costs - least(costs)[encoder.graph.owners]

        floor = 1 + least(learned).sum()
        prior = above_least(encoder.graph.prior.costs.astype(float))
        change = trust * (above_least(learned) / floor - prior)
        limit = (1 - trust) * NEGLIGIBLE
        costs = above_least(prior + change - change.clip(-limit, limit))
        return cls(log_base + float(np.log(floor)), costs, encoder.starts, encoder.leaders)

    def scores(self, configs: Int[np.ndarray, "configs ops"]) -> Float[np.ndarray, " configs"]:
        parts = np.split(configs, range(ROWS_AT_ONCE, len(configs), ROWS_AT_ONCE))
        sums = [self.costs[self.starts + part[:, self.leaders]].sum(axis=1) for part in parts]
        return self.log_base + np.log1p(np.concatenate(sums))
