"""Turns a dataclass of options and a function into a command."""

import argparse
import contextlib
import io
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tyro

from runkit.console import say
from runkit.errors import UserError
from runkit.settings import load_recipe


@dataclass(frozen=True, kw_only=True)
class Options:
    """Flags that every command has."""

    json: bool = False
    """Print the result as one JSON object."""


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(Options):
    """Flags of a command whose defaults can come from a file."""

    config: Path | None = None
    """A TOML recipe. It overrides the defaults, and flags override it."""


O = TypeVar("O", bound=Options)  # noqa: E741
Result = dict[str, Any]


def run_command(
    kind: type[O], action: Callable[[O], Result], describe: Callable[[Result], str], words: int = 0
) -> None:
    """Parse the flags, act, and print the result. A user's mistake exits 2 with one line.

    The first `words` arguments are the name of a subcommand.
    """
    try:
        options = _parse_flags(kind, words)
        result = action(options)
    except (UserError, OSError) as error:
        say("error: " + " ".join(str(error).split()))
        sys.exit(2)
    except KeyboardInterrupt:
        say("interrupted; run the same command to continue")
        sys.exit(130)
    print(json.dumps(result, allow_nan=False) if options.json else describe(result))


def _parse_flags(kind: type[O], words: int) -> O:
    module = sys.modules["__main__"].__spec__.name.removesuffix(".__main__")  # type: ignore[union-attr]
    default = _recipe(kind) if issubclass(kind, RecipeOptions) else None
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(
                kind,
                prog=" ".join(["python -m", module, *sys.argv[1 : 1 + words]]),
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


def _recipe(kind: type[O]) -> O | None:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?")
    path = finder.parse_known_args()[0].config
    return load_recipe(kind, path) if path else None
