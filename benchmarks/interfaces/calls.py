"""python -m benchmarks.interfaces.calls IMPORTS LOAD CALL: times Python source in a new process."""

import json
import shutil
import sys
import time

REPEATED_UNDER_SECONDS = 15

imports, load, call = sys.argv[1:4]
names = {}


def timed(source):
    began = time.perf_counter()
    exec(source, names)
    return time.perf_counter() - began


def again():
    shutil.rmtree("out", ignore_errors=True)
    return timed(call)


importing, first = timed(imports), timed(load) + timed(call)
later = [again()] if first < REPEATED_UNDER_SECONDS else [None]
while later[0] and sum(later) < 2:
    later.append(again())
print(json.dumps({"whole": importing + first, "first": first, "later": min(later)}))
