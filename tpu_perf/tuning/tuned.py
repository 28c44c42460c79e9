"""What `autotune` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runkit.cli.console import table
from tpu_perf.tuning.measuring.grid import label
from tpu_perf.tuning.results import Measurement, Rejection


@dataclass(frozen=True, repr=False, eq=False)
class Tuned:
    """The tuned function, called without what was chosen. On other shapes it runs the default.

    It prints as a table of the candidates.
    """

    function: Callable
    config: dict[str, Any]
    """The chosen values, or the layouts that were constrained."""
    speed_up: float
    """Over the default, in timings that chose nothing. 1 for the default."""
    measurements: int
    rejected: list[Rejection]
    """The candidates that failed or gave other outputs, each with its cause."""
    cached: bool
    timings: list[Measurement]
    """Of the other candidates, the fastest first. An answer that was stored has few or none."""

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __repr__(self) -> str:
        rows = {
            _spelt(own["config"]): {
                "ms": f"{1e3 * own['seconds']:.4g}",
                "interval": "{:.4g} to {:.4g}".format(*(1e3 * x for x in own["interval"])),
                "note": own["role"],
            }
            for own in self.timings
        }
        for own in self.rejected:
            rows[_spelt(own["config"])] = {"ms": "", "interval": "", "note": own["cause"]}
        source = "stored" if self.cached else f"{self.measurements} measurements"
        head = f"{_spelt(self.config)}: {self.speed_up:.2f}x the default ({source})"
        return f"{head}\n{table(rows)}" if rows else head


def _spelt(config: dict[str, Any]) -> str:
    return ", ".join(f"{name}={label(x)}" for name, x in config.items()) or "XLA's layouts"
