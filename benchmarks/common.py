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


# A process's peak memory starts at its parent's, so a small parent does the measuring.
_MEASURING = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def start(module, *arguments, cache, parent=()):
    command = [*parent, sys.executable, "-m", module, *map(str, arguments), "--json"]
    environment = os.environ | {
        "RUNKIT_CACHE": str(cache),
        # Python calls then share the cache that commands keep.
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/compiled",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def run(module, *arguments, **options):
    process = start(module, *arguments, **options, parent=(sys.executable, "-c", _MEASURING))
    lines = process.communicate()[0].splitlines()
    if process.returncode:
        raise SystemExit(f"{module} failed")
    seconds, kibibytes = map(float, lines[-1].split())
    return Finished(json.loads(lines[-2]), seconds, kibibytes * 1024 / 1e9)


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def show(name, **figures):
    print(json.dumps({"benchmark": name, **figures}), flush=True)
