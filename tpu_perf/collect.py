"""python -m tpu_perf.collect"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import Options, run_command
from runkit.cli.console import table
from tpu_perf.tuning.results import CollectResult


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Measure programs on this machine into a folder for train's --data. It resumes."""

    out: Path
    programs: tuple[str, ...] = ("layouts", "tiles")
    """The built-in suites, or Python modules of your own that define Programs."""
    only: tuple[str, ...] = ()
    """Measure only the programs with these names."""
    configs: int = 128
    """The most candidates of a program."""
    rounds: int = 32
    """How often each candidate is timed. Half give the runtimes, and half a retest."""


def main(options: Flags) -> CollectResult:
    from tpu_perf.tuning.measuring.collecting import collect, programs_in

    programs = programs_in(options.programs, options.only)
    return collect(programs, options.out, options.configs, options.rounds)


def describe(result: CollectResult) -> str:
    lines = [table(result["programs"]), f"measured on {result['device']}, in {result['out']}"]
    if result["reused"]:
        lines.append(f"unchanged, and so kept from an earlier run: {', '.join(result['reused'])}")
    return "\n".join(lines)


if __name__ == "__main__":
    run_command(Flags, main, describe)
