"""One host's part in test_hosts.py. It prints what it saw."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from runkit.cli.command import HostOptions, run_command
from runkit.distributed import hosts
from runkit.errors import UserError
from runkit.settings import LoopSettings
from tests.runkit.test_loop import REGRESSION, SETTINGS, batch, run_task, signal_after


@dataclass(frozen=True, kw_only=True)
class Flags(HostOptions):
    out: Path
    signal: str


def main(flags):
    seen, asked, exchanges = {}, [], []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    def own_share(step):
        asked.append(step)
        return tuple(x[share] for x in batch(step))

    with hosts.together():
        share = hosts.share(8)
        seen["share"] = list(range(8))[share]
        seen["large"] = int(hosts.on_leader(np.arange)(10**6).sum())
    task = replace(REGRESSION, batch=own_share)

    all_gather = hosts.all_gather
    hosts.all_gather = lambda value: exchanges.append(value) or all_gather(value)
    for steps in (20, 200):
        exchanges.clear()
        run_task(flags.out / str(steps), task, replace(SETTINGS, steps=steps))
        seen[f"exchanges in {steps} steps"] = len(exchanges)
    seen["timed"] = run_task(flags.out / "timed", task, LoopSettings(max_minutes=0.02))[1]

    # A stop is agreed in the background, so the run must last until then.
    if flags.process_id:
        signal_after(70, getattr(signal, flags.signal))
    with suppress(KeyboardInterrupt):
        run_task(flags.out / "stopped", task, replace(SETTINGS, steps=10**5))
    with hosts.together():
        seen["saved"] = hosts.on_leader(os.listdir)(flags.out / "stopped/checkpoints")
    seen["last asked"] = asked[-1]
    try:
        with hosts.together():
            if flags.process_id:
                raise UserError("no data here")
            hosts.gather(None)
    except UserError as error:
        seen["error"] = str(error)
    return seen


if __name__ == "__main__":
    run_command(Flags, main, str)
