"""Measures programs on this machine, into files that `train` reads."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.console import progress_bar, say
from runkit.errors import UserError
from runkit.rundir import Record
from tpu_perf.data.collection import npz_files, split_folder
from tpu_perf.data.hlo.nodes import Arrays
from tpu_perf.data.npz import write_npz
from tpu_perf.ranking.metrics import kendall_tau
from tpu_perf.tuning.spaces import Tiles, space_of
from tpu_perf.tuning.timing import Bench, Rejected, device_name, time_in_turns

MAX_CONFIGS = 1024
"""All of a program's candidates are held compiled, so that they can take turns."""
SUITES = ("layouts", "tiles")
_SPLITS = ("train", "valid", "train", "test", "train")


@dataclass(frozen=True)
class Program:
    """With `tiles` it is a tile program, as for `autotune`; otherwise a layout program."""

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
        rng = np.random.default_rng(0)

        def filled(x: Any) -> Any:
            if not isinstance(x, jax.ShapeDtypeStruct):
                return x
            return (rng.standard_normal(x.shape, np.float32) / 4).astype(x.dtype)

        return jax.tree.map(filled, list(self.arguments))


def programs_in(modules: Sequence[str] = SUITES, only: Sequence[str] = ()) -> list[Program]:
    """Every `Program` that the modules define, alone or in a list."""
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
) -> Record:
    """A program that has its file already is not measured again."""
    if not 2 <= configs <= MAX_CONFIGS or rounds < 2:
        raise UserError(f"give --configs from 2 to {MAX_CONFIGS:,}, and at least 2 --rounds")
    results: dict[str, Record] = {}
    for program, path in progress_bar(_placed(programs, Path(out) / "npz"), desc="collecting"):
        if not path.exists():
            write_npz(path, _measured(program, configs, rounds))
        with np.load(path) as file:
            runtimes, retest = file["config_runtime"], file["retest_runtime"]
        results[f"{program.collection.partition(':')[0]}/{path.parent.name}/{path.stem}"] = {
            "configs": len(runtimes),
            "default_ms": float(runtimes[0] / 1e6),
            "best_speed_up": float(retest[0] / retest[runtimes.argmin()]),
            "retest_tau": kendall_tau(retest, runtimes),
        }
    return {"out": str(out), "device": device_name(), "programs": results}


def _placed(programs: Sequence[Program], root: Path) -> list[tuple[Program, Path]]:
    """Three programs of five train. One that was measured earlier stays in its split."""
    placed = []
    for collection in dict.fromkeys(program.collection for program in programs):
        folders = {split: split_folder(root, collection, split) for split in _SPLITS}
        paths = {path.name: path for folder in folders.values() for path in npz_files(folder)}
        for path in paths.values():
            with np.load(path) as file:
                if (device := str(file.get("device", "another device"))) != device_name():
                    raise UserError(f"{path}: was measured on {device}; choose another --out")
        own = [program for program in programs if program.collection == collection]
        for program in own:
            if not program.name.isidentifier() or [p.name for p in own].count(program.name) > 1:
                raise UserError(f"{program.name!r}: give each program its own one-word name")
            folder = folders[_SPLITS[len(paths) % len(_SPLITS)]]
            placed.append(
                (program, paths.setdefault(program.file_name, folder / program.file_name))
            )
    return placed


def _measured(program: Program, configs: int, rounds: int) -> Arrays:
    space = space_of(program.function, program.example(), program.tiles, program.default)
    choices = space.candidates(configs, np.random.default_rng(zlib.crc32(program.name.encode())))
    bench, calls = Bench(space), {}
    for index, choice in enumerate(choices):
        with suppress(Rejected):
            calls[index] = bench.call(choice)
    if lost := len(choices) - len(calls):
        say(f"{program.name}: left out {lost} candidates that failed or gave other outputs")
    seconds = time_in_turns(list(calls.values()), rounds)
    runtimes, retest = (np.ceil(1e9 * seconds[half::2].min(0)).astype(np.int64) for half in (0, 1))
    labels = {
        "config_runtime": runtimes,
        "retest_runtime": retest,
        "device": np.array(device_name()),
    }
    if space.kind == "tile":
        labels["config_runtime_normalizers"] = np.full_like(runtimes, runtimes[0])
    return space.arrays(choices[list(calls)]) | labels
