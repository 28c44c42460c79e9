"""Times every command and Python call beside its peers, and writes the table in docs/speed.md."""

import os
import re
import shutil
import tempfile
import tomllib
from contextlib import chdir
from pathlib import Path

import tyro

from benchmarks.common import run, show
from benchmarks.interfaces.inputs import write_inputs
from benchmarks.interfaces.peers import LM

ROOT = Path(__file__).parents[2]
HEADER = (
    "| job | input | command, cold | warm | peak GB | Python, first | later "
    "| peer | its process | its later call |"
)
SCALES = 1, 10
REPEATED_UNDER_SECONDS = 7


def from_python(imports, load, call, cache):
    shutil.rmtree("out", ignore_errors=True)
    return run("benchmarks.interfaces.calls", imports, load, call, cache=cache).result


def from_the_shell(command, cache):
    shutil.rmtree("out", ignore_errors=True)
    return run(*command.split(), cache=cache)


def measured(job, name):
    figures = {}
    with tempfile.TemporaryDirectory() as cache:
        if "command" in job:
            cold, warm = (from_the_shell(job["command"], cache) for _ in range(2))
            quick = warm.seconds < REPEATED_UNDER_SECONDS
            again = from_the_shell(job["command"], cache) if quick else warm
            seconds = min(warm.seconds, again.seconds)
            figures = {"cold": cold.seconds, "warm": seconds, "peak": warm.peak_gigabytes}
        if "keep" in job:
            shutil.rmtree(job["keep"], ignore_errors=True)
            Path("out").rename(job["keep"])
        package = ".".join(re.split(r"[ .]", name)[:-1])
        ours = from_python(f"from {package}.api import *", job.get("load", ""), job["call"], cache)
        peers = {}
        for peer, function in job.get("peers", {}).items():
            source = f"from benchmarks.interfaces.peers import {function}", f"call = {function}()"
            peers[peer] = from_python(*source, "call()", cache)
    return figures | {"first": ours["first"], "later": ours["later"], "peers": peers}


def row(name, size, figures):
    def cell(value):
        return "" if value is None else format(value, "#.2g" if value < 9.95 else ".0f")

    def beside(theirs, ours):
        cells = [
            f"{cell(peer[theirs])} ({peer[theirs] / figures[ours]:.1f}x)"
            for peer in figures["peers"].values()
            if peer[theirs] and figures[ours]
        ]
        return "<br>".join(cells)

    ours = (cell(figures.get(key)) for key in ("cold", "warm", "peak", "first", "later"))
    peers = "<br>".join(figures["peers"]), beside("whole", "warm"), beside("later", "later")
    return "| " + " | ".join([name and f"`{name}`", size, *ours, *peers]) + " |"


def main(only: str = "", folder: Path | None = None):
    """
    Args:
        only: Time the jobs whose names match this pattern, and keep the table's other rows.
        folder: Keep the inputs and runs here, for the next time.
    """
    os.environ["PYTHONPATH"] = str(ROOT)
    page, scratch = ROOT / "docs/speed.md", tempfile.TemporaryDirectory()
    folders = [(folder or Path(scratch.name)).resolve() / str(n) for n in SCALES]
    for n, inputs in zip(SCALES, folders, strict=True):
        if not inputs.exists():
            write_inputs(inputs, n)
    source = Path(__file__).with_name("jobs.toml").read_text().replace("{lm}", LM)
    before, table, after = re.split(r"((?:^\|.*\n)+)", page.read_text(), maxsplit=1, flags=re.M)
    earlier, rows = iter(table.splitlines()[2:]), []
    jobs = (tomllib.loads(source.replace("{n}", str(n)))["job"] for n in SCALES)
    for small, large in zip(*jobs, strict=True):
        name = small.get("name") or re.match(r"skipnet \w+ \w+|\S+", small["command"])[0]
        for job, size, inputs in zip((small, large), small["sizes"], folders, strict=False):
            rows.append(next(earlier, ""))
            if re.search(only, name):
                with chdir(inputs):
                    figures = measured(job, name)
                show(name, input=size, **figures)
                rows[-1] = row(name * (inputs == folders[0]), size, figures)
    rule = "|---" * HEADER.count(" |") + "|"
    page.write_text(before + "\n".join([HEADER, rule, *rows, after]))


if __name__ == "__main__":
    tyro.cli(main)
