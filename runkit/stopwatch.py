"""Wall-clock time, with compilation counted apart."""

import math
import time
from typing import Any, Self

import jax.monitoring


class Stopwatch:
    """A context manager. Afterwards `seconds` is the time that was not spent compiling."""

    seconds: float
    compile_seconds: float

    def __enter__(self) -> Self:
        self._spans: list[tuple[float, float]] = []
        self.compile_seconds, self._reached = 0.0, -math.inf
        jax.monitoring.register_event_time_span_listener(self._record)
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = self.read()
        jax.monitoring.unregister_event_time_span_listener(self._record)

    def read(self) -> float:
        """The seconds so far that were not spent compiling."""
        spans, self._spans = self._spans, []
        # Spans nest, where one compiled function calls another.
        for start, end in sorted(spans):
            self.compile_seconds += max(0, end - max(start, self._reached))
            self._reached = max(self._reached, end)
        return max(0, time.perf_counter() - self._began - self.compile_seconds)

    def _record(self, event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self._spans.append((start_time, end_time))
