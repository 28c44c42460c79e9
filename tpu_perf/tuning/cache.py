"""Remembers what a search found, for as long as the programs that it measured are unchanged."""

import hashlib
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.storage.files import read_json, write_json
from runkit.storage.paths import cache_root
from tpu_perf.tuning.measuring.correctness.outputs import Rejected
from tpu_perf.tuning.measuring.spaces import Space, TileSpace
from tpu_perf.tuning.measuring.timing import Harness, device_name
from tpu_perf.tuning.source import source_of
from tpu_perf.tuning.tuner import MAX_MEASUREMENTS, TuningResult

FORMAT = 2


class TuningCache:
    """The entry of one space, on this machine, for the keywords in `asked`. It holds no timing."""

    def __init__(self, space: Space, asked: list[Any]) -> None:
        program = space.default.lower(*space.arguments).as_text()
        machine = device_name(), platform.node(), jax.__version__
        self._space, self._key = space, digest((program, machine, asked))

    def read(self) -> TuningResult | None:
        """None if the entry is missing or damaged, or a measured candidate has been edited."""
        match self._stored(FORMAT):
            case {"result": dict(result), "tried": list(tried), "checksum": str(checksum)} if all(
                map(self._is_choice, tried)
            ):
                of_programs, _, of_source = checksum.partition(":")
                if of_source == self._source_checksum(result, tried, of_programs) or (
                    of_programs == self._programs_checksum(result, tried)
                ):
                    return TuningResult(**result)
        return None

    def migrate(self, harness: Harness) -> TuningResult | None:
        """Rewrite and return a format 1 entry, unless it rejected a candidate that is right."""
        match None if self._path(FORMAT).exists() else self._stored(1):
            case {"choice": choice, "measurements": int(count), "rejected": list(rejected)} if (
                self._is_choice(choice) and 0 < count <= MAX_MEASUREMENTS
            ):
                with suppress(UserError, LookupError, TypeError, ValueError):  # Damage.
                    if all(self._is_wrong(record["config"], harness) for record in rejected):
                        # It does not list what was measured, so as many others stand in.
                        others = self._space.candidates(count, np.random.default_rng(0)).tolist()
                        result = TuningResult(choice, count, rejected)
                        self.write(result, [choice, *others])
                        return result
        return None

    def write(self, result: TuningResult, tried: list[list[int]]) -> None:
        """`tried` holds the choices that were measured."""
        stored = result._asdict()
        checksum = self._programs_checksum(stored, tried)
        checksum += f":{self._source_checksum(stored, tried, checksum)}"
        try:
            write_json(self._path(FORMAT), {"result": stored, "tried": tried, "checksum": checksum})
        except UserError as error:
            say(f"the answer was not cached: {error}")

    def _source_checksum(self, *entry: Any) -> str | None:
        """While it is unchanged, no candidate need be traced to look for an edit."""
        with suppress(ValueError, RecursionError):
            return digest((entry, source_of(self._space.code)))
        return None

    def _programs_checksum(self, result: dict[str, Any], tried: list[list[int]]) -> str:
        return digest((result, self._space.fingerprint(np.array(tried))))

    def _is_wrong(self, config: dict[str, Any], harness: Harness) -> bool:
        if not isinstance(self._space, TileSpace):
            return False  # A layout changes no arithmetic.
        try:
            harness.call(np.array(self._space.grid.choice_of(config)))
        except Rejected:
            return True
        return False

    def _is_choice(self, value: Any) -> bool:
        sizes = self._space.sizes
        return (
            isinstance(value, list)
            and len(value) == len(sizes)
            and all(type(x) is int and 0 <= x < size for x, size in zip(value, sizes, strict=True))
        )

    def _stored(self, version: int) -> Any:
        try:
            return read_json(self._path(version))
        except (OSError, RecursionError, UserError):
            return None

    def _path(self, version: int) -> Path:
        return cache_root() / f"tuned-{version}" / f"{self._key}.json"


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
