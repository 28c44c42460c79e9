import pytest

from runkit.settings import as_plain
from runkit.storage.rundir import RunDirectory
from skipnet.lm.api import TrainedRun
from skipnet.lm.runs.trained import SYSTEM


@pytest.fixture
def run_of(tiny, tiny_folder, tmp_path, monkeypatch):
    """Makes an untrained run of a task, whose every model is the tiny one."""
    monkeypatch.setattr(TrainedRun, "model", lambda *_, **__: tiny)

    def made(task):
        description = {"model": str(tiny_folder), "model_fingerprint": ""}
        description |= {"tasks": [as_plain(task)], "settings": {"chat": False}}
        with RunDirectory.claim(tmp_path / task.name, SYSTEM, description):
            return TrainedRun.open(tmp_path / task.name)

    return made
