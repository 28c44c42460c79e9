"""Tables, progress and notices. The last two go to stderr, so that stdout holds only a result."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tqdm import tqdm

from runkit.storage.paths import with_urls


def say(message: str) -> None:
    tqdm.write(with_urls(message), file=sys.stderr)


def progress_bar(iterable: Iterable | None = None, **options: Any) -> tqdm:
    """A bar that appears once the work has taken a second, and redraws rarely in a log."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(iterable, delay=1, mininterval=interval, maxinterval=30, leave=False, **options)


def table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    """Named rows of figures, as aligned text."""
    from tabulate import tabulate

    cells = [{"": name} | {key: _cell(x) for key, x in row.items()} for name, row in rows.items()]
    return tabulate(
        cells, "keys", "plain", stralign="right", colalign=["left"], disable_numparse=True
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if isinstance(value, int) else str(value or "-")
