import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from runkit.errors import UserError
from runkit.storage import paths
from runkit.storage.files import remove, replacing
from runkit.storage.paths import local_path
from runkit.storage.rundir import RunDirectory
from tests.runkit.stand_in import gcsfs
from tests.runkit.test_loop import REGRESSION, batch, run_task

RUN = "gs://bucket/runs/a"


@pytest.fixture(autouse=True)
def new_machine(empty_bucket, tmp_path, monkeypatch):
    """Gives a function that loses this machine's copy of the bucket."""
    monkeypatch.setenv("RUNKIT_CACHE", str(tmp_path / "cache"))
    return lambda: shutil.rmtree(tmp_path / "cache")


def failing(step):
    if step == 130:
        raise KeyboardInterrupt
    return batch(step)


def test_a_run_resumes_on_a_new_machine_from_the_last_whole_checkpoint(tmp_path, new_machine):
    with pytest.raises(KeyboardInterrupt):
        run_task(RUN, replace(REGRESSION, batch=failing))
    assert {key.split("/")[4] for key in gcsfs.objects() if "checkpoints" in key} == {"120"}
    gcsfs.stored(f"{RUN}/checkpoints/160/position/metadata").write_text("half an upload")
    new_machine()

    asked = []
    run_task(Path(RUN), replace(REGRESSION, batch=lambda n: asked.append(n) or batch(n)))
    assert asked[0] == 120
    assert {key.split("/")[4] for key in gcsfs.objects() if "checkpoints" in key} == {"200"}
    new_machine()
    found, (local, _) = RunDirectory.open(RUN, "test"), run_task(tmp_path / "local")
    np.testing.assert_equal(found.best_arrays(), local.best_arrays())
    assert paths.with_urls(str(found.curves)) == f"{RUN}/curves.png" and found.curves.exists()


def test_the_copy_follows_the_bucket():
    for name in ("kept", "changed", "deleted/file"):
        with replacing(Path(RUN, name)) as partial:
            partial.write_text("old")
    local_path(RUN)
    gcsfs.stored(f"{RUN}/changed").write_text("new")
    gcsfs.stored(f"{RUN}/deleted/file").unlink()
    found = {file.name: file.read_text() for file in local_path(RUN).iterdir()}
    assert found == {"kept": "old", "changed": "new"}
    remove(local_path(RUN) / "kept")
    assert gcsfs.objects() == ["bucket/runs/a/changed"]


def test_reading_a_run_leaves_its_training_alone():
    with RunDirectory.claim(RUN, "test", {"size": 1}) as run:
        (unsent := run.path / "unsent").touch()
        assert RunDirectory.open(RUN, "test").description == {"size": 1} and unsent.exists()


def test_other_files_in_a_bucket_are_left_alone(monkeypatch):
    gcsfs.stored(f"{RUN}/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        run_task(RUN)
    monkeypatch.setattr(paths, "MAX_FETCHED_BYTES", 3)
    with pytest.raises(UserError, match=f"{RUN}: is over the limit"):
        run_task(RUN)
    assert gcsfs.objects() == ["bucket/runs/a/notes.txt"]


def test_a_failed_upload_is_named_and_leaves_the_earlier_file(monkeypatch):
    def write(text):
        with replacing(Path(RUN, "note")) as partial:
            partial.write_text(text)

    write("first")
    monkeypatch.setattr(gcsfs.GCSFileSystem, "mv", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match=f"{RUN}/note: cannot be reached"):
        write("second")
    assert [file.read_text() for file in local_path(RUN).iterdir()] == ["first"]


@pytest.mark.parametrize("url", ["gs://bucket", "gs://bucket/../x", "https://host/x"])
def test_other_urls_are_refused(url):
    with pytest.raises(UserError, match="gs://BUCKET/NAME"):
        local_path(url)
