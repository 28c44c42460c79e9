"""Progress and notices. They go to stderr, so that stdout holds only a command's result."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(iterable: Iterable | None = None, **options: Any) -> tqdm:
    """A bar that appears once the work has taken a second, and redraws rarely in a log."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(iterable, delay=1, mininterval=interval, maxinterval=30, leave=False, **options)
