"""python -m tpu_perf.simulate"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import Options, run_command


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Write the demo collection: made-up programs, timed by a TPU-like cost model."""

    out: Path
    seed: int = 0


def main(flags: Flags) -> dict[str, str | bool]:
    from tpu_perf.data.simulated.files import write_demo_collection

    return {"out": str(write_demo_collection(flags.out, seed=flags.seed)), "simulated": True}


def describe(result: dict[str, str | bool]) -> str:
    return f"wrote simulated data to {result['out']}"


if __name__ == "__main__":
    run_command(Flags, main, describe)
