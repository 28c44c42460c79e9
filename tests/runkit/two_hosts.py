"""One host's part in test_hosts.py. It prints what it saw."""

import signal
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from runkit.cli.command import HostOptions, run_command
from runkit.distributed import hosts
from runkit.errors import UserError
from tests.runkit.test_loop import REGRESSION, batch, run_task


@dataclass(frozen=True, kw_only=True)
class Flags(HostOptions):
    out: Path


def main(flags):
    seen, asked = {}, []

    def own_share(step):
        asked.append(step)
        return tuple(x[share] for x in batch(step))

    def preempt_the_follower(batch):
        if flags.process_id and len(asked) > 70:
            signal.raise_signal(signal.SIGTERM)
        return batch

    with hosts.together():
        share = hosts.share(8)
        seen["share"] = list(range(8))[share]
        seen["large"] = int(hosts.on_leader(np.arange)(10**6).sum())
    task = replace(REGRESSION, batch=own_share)
    with suppress(KeyboardInterrupt):
        run_task(flags.out, replace(task, in_one_shape=preempt_the_follower))
    asked.clear()
    run_task(flags.out, task)
    seen["resumed_at"] = asked[0]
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
