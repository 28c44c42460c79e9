"""Results as text, for commands run without `--json`."""

from collections.abc import Mapping
from typing import Any

from runkit.cli.console import table
from tpu_perf.results import Counts, Evaluation, Submission, Training


def marked(text: str, result: Mapping[str, Any]) -> str:
    """`text`, with a last line that says so if the result comes from simulated data."""
    return text + "\n(from simulated data)" * result["simulated"]


def describe_collections(result: Counts | Evaluation | Training) -> str:
    return marked(table(result["collections"]), result)


def describe_submission(result: Submission) -> str:
    return marked(f"wrote {result['rows']} rows to {result['out']}", result)
