import os
import tempfile
from pathlib import Path

import pytest

# Set before JAX starts. Workers and subprocesses inherit one cache, apart from the user's.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="runkit-tests-")
    os.environ["RUNKIT_CACHE"] = _CACHE.name
os.environ["JAX_NUM_CPU_DEVICES"] = "1"


def real_data(name):
    folder = Path(os.environ.get("REAL_DATA", "../shared/data")).resolve() / name
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("REQUIRE_REAL_DATA") else pytest.skip
        stop(f"no real data in {folder}; set REAL_DATA")
    return folder


@pytest.fixture(scope="session")
def tpugraphs():
    return real_data("tpugraphs")


@pytest.fixture(scope="session")
def texts():
    return real_data("text")


@pytest.fixture(scope="session")
def imagenet():
    return real_data("imagenet")


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    from tpu_perf.api import write_demo_collection

    return write_demo_collection(tmp_path_factory.mktemp("demo"), graphs=(4, 2, 2), configs=96)


@pytest.fixture(scope="session")
def layout_run(demo, tmp_path_factory):
    from tests.helpers import quick_train

    return quick_train("layout:xla:random", demo, tmp_path_factory.mktemp("layout"), steps=150)


@pytest.fixture(scope="session")
def tile_run(demo, tmp_path_factory):
    from tests.helpers import quick_train

    return quick_train("tile:xla", demo, tmp_path_factory.mktemp("tile"), steps=150)
