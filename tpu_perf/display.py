"""Results as text, for commands run without `--json`."""

from runkit.cli.command import Result
from runkit.cli.console import table


def marked(text: str, result: Result) -> str:
    return text + "\n(from simulated data)" * result["simulated"]


def describe_collections(result: Result) -> str:
    return marked(table(result["collections"]), result)


def describe_submission(result: Result) -> str:
    return marked(f"wrote {result['rows']} rows to {result['out']}", result)
