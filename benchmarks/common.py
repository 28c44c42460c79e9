"""What the benchmarks share: the real data, and commands run as a user runs them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

REAL_DATA = Path(os.environ.get("REAL_DATA", "../shared/data"))
TPUGRAPHS = REAL_DATA / "tpugraphs"
SMALL_GRAPH = TPUGRAPHS / "alexnet/npz/layout/xla/random/valid/alexnet.npz"
LARGE_GRAPH = (
    TPUGRAPHS / "official/npz/layout/nlp/default/test/3a0c5517a87df8d82fd637b83298a3ba.npz"
)


class Finished(NamedTuple):
    result: dict
    seconds: float
    peak_gigabytes: float


def start(module, *arguments, cache, python=sys.executable):
    command = [python, "-m", module, *map(str, arguments), "--json"]
    environment = os.environ | {"RUNKIT_CACHE": str(cache)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def run(module, *arguments, cache, python=sys.executable):
    began = time.perf_counter()
    process = start(module, *arguments, cache=cache, python=python)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{module} failed")
    return Finished(json.loads(output), time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9)


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def show(name, **figures):
    print(json.dumps({"benchmark": name, **figures}), flush=True)
