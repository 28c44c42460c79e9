import os

import pytest

from runkit.errors import UserError
from runkit.storage.outputs import head_of, output_path
from runkit.storage.rundir import RunDirectory


def note_path(out, **options):
    return output_path(out, "a note", lambda path: head_of(path).startswith(b"note"), **options)


def test_only_an_earlier_output_may_be_replaced(tmp_path):
    for name, text in {"earlier": "note", "empty": "", "input": "note", "other": "id,name"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link").symlink_to(tmp_path / "input")
    for name in ("earlier", "empty", "new"):
        assert note_path(tmp_path / name, inputs=[tmp_path / "input", None]) == tmp_path / name
    for name, cause in {"link": "is an input", "other": "not a note", ".": "not a note"}.items():
        with pytest.raises(UserError, match=cause):
            note_path(tmp_path / name, inputs=[tmp_path / "input"])
    with pytest.raises(UserError, match="not a note"):
        note_path(os.devnull)


@pytest.mark.parametrize("name", ["run.json", "Summary.json", "stages/a/b", "model.onnx"])
def test_a_runs_own_files_are_refused_even_before_they_exist(name, tmp_path):
    with RunDirectory.claim(tmp_path, "test", {"size": 1}):
        assert note_path(tmp_path / "mine.txt")
        with pytest.raises(UserError, match="run's own files"):
            note_path(tmp_path / name, run_files=["model.onnx"])


def test_a_url_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="URLs"):
        note_path("s3://bucket/note")
    with pytest.raises(UserError, match="URLs"), RunDirectory.claim("https://bucket/x", "test", {}):
        pass
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["", '{"steps": 1', "{}", "[1]", "\udcff"])
def test_damaged_files_are_named(text, tmp_path):
    with RunDirectory.claim(tmp_path, "test", {"size": 1}) as run:
        assert run.summary() is None
    with pytest.raises(UserError, match=r"run\.json: damaged .*settings"):
        run.description["settings"]
    for name, read in {"summary": run.summary, "run": lambda: run.open(tmp_path, "test")}.items():
        (tmp_path / f"{name}.json").write_text(text, errors="surrogateescape")
        with pytest.raises(UserError, match=rf"{name}\.json: damaged"):
            read()
