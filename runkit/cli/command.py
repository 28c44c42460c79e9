"""Turns a dataclass of options and a function into a command."""

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import tyro

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.settings import load_recipe
from runkit.storage.paths import cache_root, with_urls


@dataclass(frozen=True, kw_only=True)
class Options:
    """Flags that every command has."""

    json: bool = False
    """Print the result as one JSON object."""
    TO_SAVE_MEMORY: ClassVar[str] = "give a smaller model or input"


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(Options):
    """Flags of a command whose defaults can come from a file."""

    config: Path | None = None
    """A TOML recipe. It overrides the defaults, and flags override it."""


@dataclass(frozen=True, kw_only=True)
class HostOptions(Options):
    """Flags of a command that can train on several hosts, each running the same command."""

    distributed: bool = False
    """Train with the other hosts of this TPU pod, or of this Slurm or MPI job."""
    coordinator: str | None = None
    """Elsewhere: ADDRESS:PORT of process 0, with the next two flags."""
    processes: int | None = None
    process_id: int | None = None

    def join(self) -> bool:
        """Returns whether there are other hosts."""
        given = self.coordinator, self.processes, self.process_id
        if any(x is not None for x in given) and not re.fullmatch(r".+:\d+", given[0] or ""):
            raise UserError("give --coordinator ADDRESS:PORT with --processes and --process-id")
        if self.distributed or self.coordinator:
            from runkit.distributed import hosts

            # Gloo announces its connections on stdout, which must hold only the result.
            sys.stdout = os.fdopen(os.dup(1), "w")
            os.dup2(2, 1)
            hosts.join(*given)
            return True
        return False


type Result = dict[str, Any]


def run_command[O: Options, R](
    kind: type[O], action: Callable[[O], R], describe: Callable[[R], str], words: int = 0
) -> None:
    """Parse the flags, act, and print the result. The first `words` arguments name a subcommand."""
    # Importing and tracing make millions of objects that live on. Python would search them for
    # cycles again and again, and once more as it exits.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    with plain_errors():
        options = _parse_flags(kind, words)
        # Only the leader would have a cache, and on CPUs a program that it loaded can deadlock
        # with the same program as the other hosts compiled it.
        joined = isinstance(options, HostOptions) and options.join()
        with contextlib.nullcontext() if joined else _keeping_compiled_programs():
            result = _within_memory(action, options)
    print(with_urls(json.dumps(result, allow_nan=False) if options.json else describe(result)))


def _within_memory[O: Options, R](action: Callable[[O], R], options: O) -> R:
    try:
        return action(options)
    except (RuntimeError, ValueError) as error:  # XLA's failures reach Python as either.
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        raise UserError(f"the device ran out of memory; {options.TO_SAVE_MEMORY}") from None


def run_subcommand(commands: Mapping[tuple[str, ...], str], module: str) -> None:
    """Run the command that the first arguments name.

    `commands` gives each one's purpose. `module`, formatted with a command's words, is the module
    that has its `Flags`, `main` and `describe`.
    """
    length = len(next(iter(commands)))
    if (words := tuple(sys.argv[1 : 1 + length])) in commands:
        with plain_errors():
            command = importlib.import_module(module.format(*words))
        run_command(command.Flags, command.main, command.describe, length)
    elif {"-h", "--help"} & set(words):
        print(f"usage: {_program()} COMMAND [--help]\n")
        print("\n".join(f"  {' '.join(name):18}{purpose}" for name, purpose in commands.items()))
    else:
        say(f"error: give one of these commands: {', '.join(map(' '.join, commands))}")
        sys.exit(2)


@contextlib.contextmanager
def _keeping_compiled_programs() -> Iterator[None]:
    """Unless the user has a cache. JAX reads these variables when a command's job imports it."""
    ours = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_root() / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        ours = {}
    # Only in a process of its own does a command know all the code that it traces.
    if "jax" not in sys.modules:
        ours["RUNKIT_TRACES"] = str(cache_root() / "traced")
    added = ours.keys() - os.environ.keys()
    os.environ.update({name: ours[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _program() -> str:
    """As the user typed it: a console script has no module."""
    module = sys.modules["__main__"].__spec__
    return (
        f"python -m {module.name.removesuffix('.__main__')}" if module else Path(sys.argv[0]).name
    )


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """A user's mistake exits 2 with one line."""
    try:
        yield
    except (UserError, OSError) as error:
        say("error: " + " ".join(str(error).split()))
        sys.exit(2)
    except KeyboardInterrupt:
        say("interrupted; run the same command to continue")
        sys.exit(130)


def _parse_flags[O: Options](kind: type[O], words: int) -> O:
    default = _recipe(kind) if issubclass(kind, RecipeOptions) else None
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(
                kind,
                prog=" ".join([_program(), *sys.argv[1 : 1 + words]]),
                args=sys.argv[1 + words :],
                default=tyro.MISSING_NONPROP if default is None else default,
                config=(tyro.conf.OmitArgPrefixes,),
            )
    except SystemExit as stop:
        if not stop.code:
            raise
        # tyro draws a coloured box round its message.
        raise UserError(
            re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", " ", complaint.getvalue())
        ) from None


def _recipe[O: Options](kind: type[O]) -> O | None:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?")
    path = finder.parse_known_args()[0].config
    return load_recipe(kind, path) if path else None
