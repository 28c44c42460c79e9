"""Measures programs on this machine, into files that `train` reads."""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.cli.console import progress_bar, say
from runkit.errors import UserError
from runkit.storage.outputs import output_path
from runkit.storage.paths import local_path
from tpu_perf.data.collection import npz_files, split_folder
from tpu_perf.data.hlo.nodes import Arrays
from tpu_perf.data.reading.npz import write_npz
from tpu_perf.ranking.metrics import kendall_tau
from tpu_perf.tuning.examples import random_like
from tpu_perf.tuning.measuring.candidates import Choices
from tpu_perf.tuning.measuring.correctness.jaxprs import nested_equations
from tpu_perf.tuning.measuring.correctness.outputs import Rejected, numpy_leaves
from tpu_perf.tuning.measuring.grid import Tiles
from tpu_perf.tuning.measuring.spaces import Space, space_of
from tpu_perf.tuning.measuring.timing import Harness, device_name, time_interleaved
from tpu_perf.tuning.results import CollectResult, ProgramTimings

FORMAT = 2
MAX_CONFIGS = 1024
"""All of a program's candidates are held compiled, so that they can take turns."""
SUITES = ("layouts", "tiles")
_SPLITS = ("train", "valid", "train", "test", "train")


@dataclass(frozen=True)
class Program:
    """A function for `collect` to measure: its `tiles` as in `autotune`, or else its layouts."""

    name: str
    function: Callable
    arguments: Sequence[Any]
    """Arrays, or `jax.ShapeDtypeStruct`s to be filled with random numbers."""
    tiles: Tiles | None = None
    default: Mapping[str, int] | None = None

    @property
    def collection(self) -> str:
        return "layout:xla:random" if self.tiles is None else "tile:xla"

    @property
    def file_name(self) -> str:
        """A tile file's name ends with its kernel's number."""
        return f"{self.name}{'' if self.tiles is None else '_0'}.npz"

    def example(self) -> list[Any]:
        """The arguments, with seeded random numbers in place of each `ShapeDtypeStruct`."""
        rng = np.random.default_rng(0)

        def filled(x: Any) -> Any:
            return random_like(x, rng) if isinstance(x, jax.ShapeDtypeStruct) else x

        return jax.tree.map(filled, list(self.arguments))


def programs_in(modules: Sequence[str] = SUITES, only: Sequence[str] = ()) -> list[Program]:
    """Find the `Program`s that modules define, alone or in a list.

    Args:
        modules: Importable names, or the built-in suites "layouts" and "tiles".
        only: If given, the names of the programs to keep.

    Raises:
        UserError: If a module or a name is missing, or there is no program.
    """
    programs: list[Program] = []
    for name in modules:
        try:
            module = import_module(f"{__package__}.suite.{name}" if name in SUITES else name)
        except ImportError as error:
            raise UserError(f"--programs {name}: {error}; name a module without .py") from None
        values = (x for v in vars(module).values() for x in (v if isinstance(v, list) else [v]))
        programs += {id(x): x for x in values if isinstance(x, Program)}.values()
    if not programs:
        raise UserError(f"--programs {' '.join(modules)}: defines no Program")
    if missing := set(only) - {program.name for program in programs}:
        raise UserError(f"--only {min(missing)}: no program has that name")
    return [program for program in programs if not only or program.name in only]


def collect(
    programs: Sequence[Program], out: str | Path, configs: int = 128, rounds: int = 32
) -> CollectResult:
    """Time the programs' candidates, into a folder that `train` reads.

    Args:
        programs: A program's file is kept if it was measured from the same code and arguments,
            with the same settings, on the same kind of machine. Otherwise it is measured again.
        out: The folder.
        configs: The most candidates of a program.
        rounds: How often each candidate is timed. Half give the runtimes, and half a retest.

    Returns:
        Each file's figures in `programs`, and in `reused` the files that were kept.

    Raises:
        UserError: If `out` holds files of another kind or device, or an output cannot be checked.
    """
    if not 2 <= configs <= MAX_CONFIGS or rounds < 2:
        raise UserError(f"give --configs from 2 to {MAX_CONFIGS:,}, and at least 2 --rounds")
    results: dict[str, ProgramTimings] = {}
    reused = []
    for program, path in progress_bar(_assign_splits(programs, local_path(out)), desc="collecting"):
        name = f"{program.collection.partition(':')[0]}/{path.parent.name}/{path.stem}"
        try:
            arrays, is_new = _up_to_date(program, _stored(path), configs, rounds)
        except UserError as error:
            raise UserError(f"program {program.name}: {error}") from None
        if is_new:
            write_npz(path, arrays)
        else:
            reused.append(name)
        runtimes, retest = arrays["config_runtime"], arrays["retest_runtime"]
        results[name] = {
            "configs": len(runtimes),
            "default_ms": float(runtimes[0] / 1e6),
            "best_speed_up": float(retest[0] / retest[runtimes.argmin()]),
            "retest_tau": kendall_tau(retest, runtimes),
        }
    return {"out": str(out), "device": device_name(), "programs": results, "reused": reused}


def _assign_splits(programs: Sequence[Program], out: Path) -> list[tuple[Program, Path]]:
    """Three programs of five train. One that was measured earlier stays in its split."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out}: is not a folder; choose another --out")
    placed = []
    for collection in dict.fromkeys(program.collection for program in programs):
        folders = {split: split_folder(out / "npz", collection, split) for split in _SPLITS}
        paths = {path.name: path for folder in folders.values() for path in npz_files(folder)}
        for path in paths.values():
            if (stored := _stored(path)) and stored["device"] != device_name():
                raise UserError(f"{path}: was measured on {stored['device']}; choose another --out")
        own = [program for program in programs if program.collection == collection]
        for program in own:
            if not program.name.isidentifier() or [p.name for p in own].count(program.name) > 1:
                raise UserError(f"{program.name!r}: give each program its own one-word name")
            folder = folders[_SPLITS[len(paths) % len(_SPLITS)]]
            path = paths.setdefault(program.file_name, folder / program.file_name)
            output_path(path, "a collected file", lambda path: bool(_stored(path)))
            placed.append((program, path))
    return placed


def _stored(path: Path) -> Arrays:
    """What `collect` wrote there, if anything."""
    if not path.exists() or not path.stat().st_size:
        return {}
    with suppress(Exception), np.load(path) as file:  # NumPy has many errors for a damaged file.
        runtimes = np.stack([file["config_runtime"], file["retest_runtime"]])
        if runtimes.ndim == 2 and runtimes.min() > 0 and file["device"].ndim == 0:
            return dict(file)
    raise UserError(
        f"{path}: is damaged, or was not written by collect; remove it, or choose another --out"
    )


def _up_to_date(program: Program, stored: Arrays, configs: int, rounds: int) -> tuple[Arrays, bool]:
    """The arrays of its file, and whether they are newly measured."""
    space = space_of(program.function, program.example(), program.tiles, program.default)
    choices = space.candidates(configs, np.random.default_rng(zlib.crc32(program.name.encode())))
    fingerprint = _fingerprint(space, choices, rounds)
    if str(stored.get("fingerprint")) == fingerprint and not _calls_python(space):
        return stored, False
    if stored:
        say(f"{program.name}: its code or settings may have changed, so it is measured again")
    return _measured(program, space, choices, rounds) | {"fingerprint": np.array(fingerprint)}, True


def _calls_python(space: Space) -> bool:
    """An edit to a callback does not show in the program."""
    equations = nested_equations(space.default.trace(*space.arguments).jaxpr)
    return any("callback" in equation.primitive.name for equation in equations)


def _fingerprint(space: Space, choices: Choices, rounds: int) -> str:
    """A hash of all that the runtimes depend on."""
    cpus = Path("/proc/cpuinfo")
    processor = re.findall("model name.*", cpus.read_text())[:1] if cpus.exists() else []
    host = (processor, os.process_cpu_count()) if jax.default_backend() == "cpu" else None
    compiler = jax.__version__, jax.devices()[0].client.platform_version, os.getenv("XLA_FLAGS")
    measured = space.fingerprint(choices), choices.tolist(), rounds, host, compiler
    digest = hashlib.sha256(repr(measured).encode())
    for leaf in numpy_leaves(space.arguments):
        digest.update(leaf.tobytes())
    return f"{FORMAT}:{digest.hexdigest()}"


def _measured(program: Program, space: Space, choices: Choices, rounds: int) -> Arrays:
    harness, calls = Harness(space), {}
    for index, choice in enumerate(choices):
        with suppress(Rejected):
            calls[index] = harness.call(choice)
    if lost := len(choices) - len(calls):
        say(f"{program.name}: left out {lost} candidates that failed or gave other outputs")
    seconds = time_interleaved(list(calls.values()), rounds)
    runtimes, retest = (np.ceil(1e9 * seconds[half::2].min(0)).astype(np.int64) for half in (0, 1))
    labels = {
        "config_runtime": runtimes,
        "retest_runtime": retest,
        "device": np.array(device_name()),
    }
    if space.kind == "tile":
        labels["config_runtime_normalizers"] = np.full_like(runtimes, runtimes[0])
    return space.arrays(choices[list(calls)]) | labels
