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
        jax.monitoring.register_event_time_span_listener(self._record)
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        elapsed = time.perf_counter() - self._began
        jax.monitoring.unregister_event_time_span_listener(self._record)
        # Spans nest, where one compiled function calls another.
        self.compile_seconds, reached = 0.0, -math.inf
        for start, end in sorted(self._spans):
            self.compile_seconds += max(0, end - max(start, reached))
            reached = max(reached, end)
        self.seconds = elapsed - self.compile_seconds

    def _record(self, event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self._spans.append((start_time, end_time))
