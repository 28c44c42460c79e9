import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Set before JAX starts. Workers and subprocesses inherit one cache, apart from the user's.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="runkit-tests-")
    os.environ["RUNKIT_CACHE"] = _CACHE.name
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
# The tests spend far longer compiling programs than running them.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
# Workers that share cores would wait on each other's threads.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

pytest_plugins = ["tests.stand_ins"]


@pytest.fixture(scope="session", autouse=True)
def _compiled_programs_are_shared():
    import jax

    jax.config.update("jax_compilation_cache_dir", f"{os.environ['RUNKIT_CACHE']}/compiled")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def warm_kernel(monkeypatch):
    """A notebook's kernel shares the tests' compiled programs."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", f"{os.environ['RUNKIT_CACHE']}/compiled")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The source and docs of the first release, from git's history."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "archive", "703613f"], cwd=Path(__file__).parents[1], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone lacks the released commit; run git fetch --unshallow")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture
def empty_bucket(tmp_path_factory, monkeypatch):
    """Makes gs:// URLs lead to a local folder."""
    from tests.runkit.stand_in import gcsfs

    monkeypatch.setenv("TEST_BUCKETS", str(tmp_path_factory.mktemp("objects")))
    monkeypatch.setitem(sys.modules, "gcsfs", gcsfs)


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
def asap_file():
    return real_data("asap") / "training_set_rel3.tsv"


@pytest.fixture(scope="session")
def short_sst2(texts, tmp_path_factory):
    """Sentences that fit the tiny model, and are so alike in length that few shapes compile."""
    (folder := tmp_path_factory.mktemp("glue") / "SST-2").mkdir()
    for name in ("train.tsv", "dev.tsv"):
        header, *lines = (texts / "glue/SST-2" / name).read_text().splitlines(keepends=True)
        (folder / name).write_text(
            "".join([header, *(x for x in lines[:3000] if 35 < len(x) < 42)])
        )
    return folder.parent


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
