"""Settings are frozen dataclasses. This module checks them and reads them from TOML recipes."""

import functools
import tomllib
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from runkit.errors import UserError
from runkit.storage.files import read_text

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
_adapter: Callable[[type], TypeAdapter] = functools.cache(TypeAdapter)


@dataclass(frozen=True)
class LoopSettings:
    """The optimiser and the length of the run."""

    seed: NonNegativeInt = 0
    steps: PositiveInt | None = None
    """Stop after this many steps. With no limit given, the system chooses one from its data."""
    max_minutes: Positive | None = None
    """Stop after this much training, not counting compilation. The schedule fits the budget."""
    learning_rate: Positive = 3e-3
    """AdamW's peak rate, between a linear warm-up and a cosine decay."""
    weight_decay: Fraction = 0.01
    average_decay: Fraction = 0.99
    """Decay of the moving average of weights that is validated and kept; 0 for no averaging."""
    validations: PositiveInt = 20
    """How many times to validate and checkpoint, evenly through the run."""


def parse[T](kind: type[T], values: dict[str, Any], source: object = "settings") -> T:
    """Build `kind` from plain values. An unknown key or a bad value is the user's error."""
    try:
        return _adapter(kind).validate_python(values, extra="forbid")
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        unknown = problem["type"] == "unexpected_keyword_argument"
        cause = "unknown key; see --help" if unknown else problem["msg"]
        raise UserError(f"{source}: {key}: {cause}") from None


def as_plain(settings: Any) -> dict[str, Any]:
    """The JSON form of a settings dataclass; the inverse of `parse`."""
    return _adapter(type(settings)).dump_python(settings, mode="json", warnings=False)


def defaults_of(kind: type) -> dict[str, Any]:
    """The JSON form of the fields that have a default."""
    found = {
        f.name: f.default_factory() if callable(f.default_factory) else f.default
        for f in fields(kind)
    }
    return as_plain({name: x for name, x in found.items() if x is not MISSING})


def checked[T](settings: T) -> T:
    """Enforce the annotated types and ranges, which a dataclass's constructor does not."""
    return parse(type(settings), as_plain(settings))


def part_of[T](settings: Any, kind: type[T]) -> T:
    """The fields that `settings` inherits from `kind`."""
    return kind(**{field.name: getattr(settings, field.name) for field in fields(kind)})  # type: ignore[arg-type]


def load_recipe[T](kind: type[T], path: str | Path) -> T:
    """Read settings from a TOML file.

    Args:
        kind: The dataclass of settings.
        path: The file. `configs/NAME.toml` also finds a recipe of that name in a subfolder of
            `configs`, and failing that, among the project's own.

    Raises:
        UserError: If the file is missing or empty, or has an unknown key or a bad value.
    """
    path = Path(path).expanduser()
    if "configs" in path.parts[-3:-1]:
        # A wheel holds the project's inside this package, and a clone beside it.
        roots = Path(), *Path(__file__).parents[:2]
        found = (x for root in roots for x in sorted((root / path.parent).rglob(path.name)))
        path = path if path.exists() else next(found, path)
    if not path.exists() or path.is_dir():
        raise UserError(f"{path}: no such recipe; give a TOML file, or one of configs/")
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: not a TOML file: {error}") from None
    if not values:
        raise UserError(f"{path}: holds no settings; fill it in, or leave out --config")
    return parse(kind, values, path)
