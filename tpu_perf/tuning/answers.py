"""A decorated function's answers, in a file that can be committed beside it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
import pydantic

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.storage.files import read_json, write_json
from runkit.storage.paths import cache_root
from tpu_perf.tuning.cache import digest
from tpu_perf.tuning.measuring.grid import without_addresses
from tpu_perf.tuning.measuring.spaces import Space

FORMAT = 1
_in_use: set[str] = set()
"""The programs of this process. Two closures may share a name, and must not evict each other."""


class Question(NamedTuple):
    function: str
    arguments: str
    device: str


class Answer(TypedDict):
    function: str
    arguments: str
    device: str
    config: dict[str, Any]
    """For people to read."""
    choice: list[pydantic.NonNegativeInt]
    speed_up: float
    measurements: int
    candidates: str
    traced: str
    lowered: str
    """Digests: of what was asked, and of the default's and the answer's programs."""
    jax: str


class Answers:
    """Of one question, in the user's `file`, or without one in this machine's cache."""

    def __init__(self, file: Path | None, question: Question, space: Space, asked: Any) -> None:
        self._path = file or cache_root() / f"answers-{FORMAT}" / f"{digest(question)}.json"
        self._is_users, self._question, self._space = bool(file), question, space
        self._candidates = digest(asked)

    def recall(self, is_right: Callable[[np.ndarray], bool]) -> Answer | None:
        """A lowered program also changes with JAX's version and a kernel's path. Where the code
        itself may be unchanged, the answer is checked, and not searched for again."""
        for answer in filter(self._is_asked, self._read()):
            choice = np.array(answer["choice"])
            if not (traced := self._traced(choice)):
                continue
            unedited = answer["traced"] == traced or answer["jax"] != jax.__version__
            if unedited and (answer["lowered"] == self._lowered(choice) or is_right(choice)):
                _in_use.add(answer["lowered"])
                return answer
        return None

    def record(self, choice: np.ndarray, speed_up: float, measurements: int) -> None:
        answer: dict[str, Any] = self._question._asdict() | {
            "config": self._space.labels_of(choice),
            "choice": choice.tolist(),
            "speed_up": round(speed_up, 2),
            "measurements": measurements,
            "candidates": self._candidates,
            "traced": self._traced(choice),
            "lowered": self._lowered(choice),
            "jax": jax.__version__,
        }
        kept = [
            x for x in self._read() if _question(x) != self._question or x["lowered"] in _in_use
        ]
        _in_use.add(answer["lowered"])
        try:
            answers = sorted([*kept, answer], key=_question)
            write_json(self._path, {"autotune_format": FORMAT, "answers": answers})
        except UserError as error:
            say(f"the answer was not stored: {error}")

    def _is_asked(self, answer: Answer) -> bool:
        return (_question(answer), answer["candidates"]) == (self._question, self._candidates)

    def _lowered(self, choice: np.ndarray) -> str:
        return self._space.fingerprint(np.stack([0 * choice, choice]))

    def _traced(self, choice: np.ndarray) -> str | None:
        """None if the choice no longer traces. It overlooks constant arrays and index maps."""
        space = self._space
        with suppress(Exception):  # The user's function may refuse a size in any way.
            traced = (f.trace(*space.arguments) for f in (space.default, space.compiled(choice)))
            return digest(
                [space.labels_of(choice), *(without_addresses(str(x.jaxpr)) for x in traced)]
            )
        return None

    def _read(self) -> list[Answer]:
        """A cache entry can be made again, but a user's file is never written over."""
        if not self._path.exists() or not self._path.stat().st_size:
            return []
        try:
            return _answers_in(self._path)
        except UserError:
            if self._is_users:
                raise
            return []


def _answers_in(path: Path) -> list[Answer]:
    fix = "restore it, or give another file"
    match read_json(path, fix):
        case {"autotune_format": int(version)} if version > FORMAT:
            raise UserError(f"{path}: has format {version}; this release reads {FORMAT}; upgrade")
        case {"autotune_format": int(), "answers": answers}:
            with suppress(pydantic.ValidationError):
                return pydantic.TypeAdapter(list[Answer]).validate_python(answers)
    raise UserError(f"{path}: is damaged, or was not written by autotune; {fix}")


def _question(answer: Any) -> Question:
    return Question(*(answer[name] for name in Question._fields))
