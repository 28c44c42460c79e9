"""What holds across the systems: extras, recipes in a wheel, and options that are read."""

import ast
import functools
import os
import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from skipnet import extras
from skipnet.__main__ import COMMANDS
from tests.helpers import ROOT, command, files_of
from tpu_perf import __main__ as tpu_perf_commands
from tpu_perf.api import TrainSettings, load_recipe

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TPU_PERF = [f"tpu_perf.{name}" for (name,) in tpu_perf_commands.COMMANDS]


@functools.cache
def nodes_in(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def named(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def distributions_of(modules):
    known = packages_distributions()
    return {canonicalize_name(known[module][0]) for module in modules}


def test_tpu_perf_imports_only_what_the_plain_install_brings():
    nodes = nodes_in("runkit", "tpu_perf")
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    ours_and_namespaces = {"runkit", "tpu_perf", "google", "orbax", *sys.stdlib_module_names}
    modules = {name.partition(".")[0] for name in names} - ours_and_namespaces
    assert distributions_of(modules) <= named(PROJECT["dependencies"])


@pytest.mark.parametrize("extra", extras.MODULES)
def test_a_missing_extra_is_named(extra, tmp_path):
    assert distributions_of(extras.MODULES[extra]) == named(PROJECT["optional-dependencies"][extra])
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['huggingface_hub'] = None")
    done = command("skipnet", extra, "evaluate", PYTHONPATH=str(tmp_path))
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert f"pip install '.[{extra}]'" in done.stderr


def test_recipes_are_found_from_any_folder_and_the_users_own_come_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_recipe(TrainSettings, "configs/tile_xla.toml").collection == ("tile:xla",)
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/tile_xla.toml").write_text("reuse = 7")
    assert load_recipe(TrainSettings, "configs/tile_xla.toml").reuse == 7


def test_help_needs_no_jax():
    lines = [*zip(TPU_PERF), *(("skipnet", *words) for words in COMMANDS)]
    for line in lines:
        done = command(*line, "--help", PYTHONPROFILEIMPORTTIME="1")
        assert "--json" in done.stdout and "jaxlib" not in done.stderr, line


def test_the_console_scripts_have_every_command():
    modules = {p.stem for p in ROOT.glob("tpu_perf/[!_]*.py") if "__main__" in p.read_text()}
    assert modules == {name for (name,) in tpu_perf_commands.COMMANDS}
    for line in ("tpu-perf train", "skipnet essays score"):
        script, *words = line.split()
        run = functools.partial(subprocess.run, capture_output=True, text=True)
        script = Path(sys.executable).with_name(script)
        assert line in run([script, *words, "--help"]).stdout
        refused = run([script, "nonsense"])
        assert refused.returncode == 2 and " ".join(words) in refused.stderr


@pytest.mark.parametrize(
    ("variable", "status", "expected"),
    [("v5e-1", 1, "jax[tpu]"), ("", 0, "jax[cuda12]"), ("", 9, "jax")],
)
def test_a_notebook_installs_jax_for_its_device(variable, status, expected, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {status}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", variable)
    assert runpy.run_path(ROOT / "notebooks/runtime.py")["jax_for_this_runtime"]() == expected


def test_only_commands_turn_on_the_compilation_cache(demo, tile_run, tmp_path):
    arguments = tile_run["run"], files_of(demo, "tile:xla", "test")[0]
    call = "import sys, tpu_perf.api as api; api.predict(*sys.argv[1:])"
    environment = os.environ | {"RUNKIT_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", call, *arguments], env=environment, cwd=ROOT, check=True)
    assert not (tmp_path / "compiled").exists()
    command("tpu_perf.predict", "--run", *arguments, RUNKIT_CACHE=str(tmp_path))
    assert any((tmp_path / "compiled").iterdir())
