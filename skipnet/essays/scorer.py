"""A trained scorer: scores for the essays that it can judge, and flags for the others."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from runkit.cli.console import say
from runkit.distributed.devices import data_mesh
from runkit.errors import UserError
from runkit.settings import parse
from runkit.storage.files import local_path
from runkit.storage.rundir import MANIFEST, Record, RunDirectory
from skipnet.essays.data.grades import Grades, as_written
from skipnet.essays.data.reading import ONLY_PROMPT, Essays
from skipnet.essays.data.scales import (
    Scale,
    declared_scale,
    general_for,
    parse_ranges,
    sorted_prompts,
)
from skipnet.essays.model.copying import CopiedText
from skipnet.essays.model.dense import DenseHead, fresh_head, trained_head
from skipnet.essays.model.encoder import Encoder
from skipnet.essays.model.padding import PaddingDetector
from skipnet.essays.model.reader import Reader
from skipnet.essays.model.ridge import Examples, RidgeHead
from skipnet.essays.model.screen import ValidityChecks
from skipnet.essays.model.wording import LexicalFeatures
from skipnet.essays.settings import ScoredColumns, TrainSettings
from skipnet.hub import same_model
from skipnet.settings import Precision

SYSTEM = "skipnet.essays"
FORMAT = 2
"""Of the weights file. Format 1 has no number, no grades, and no defence against padding."""
_RECORDED = ("chosen", "columns", "prompts", "scales", "baselines", "candidates")
type Head = RidgeHead | DenseHead


class Score(NamedTuple):
    score: float | str | None
    """A grade if the run was trained on grades. None for a flagged essay."""
    review_reason: str | None
    provisional: dict[str, float | str]
    """The model's score in each column that the prompt has, even for a flagged essay."""


class Scores(NamedTuple):
    provisional: Float[np.ndarray, "essays columns"]
    reasons: np.ndarray
    scales: list[Scale]
    """The run's own, and then those of the prompts that it has not seen."""
    words: np.ndarray


@dataclass(frozen=True)
class Scorer:
    reader: Reader
    precision: Precision
    skipping: bool
    record: Record
    arrays: dict[str, np.ndarray]

    @classmethod
    def load(
        cls,
        run: str | Path,
        *,
        precision: Precision | None = None,
        skipping: bool | None = None,
        model: str | None = None,
        devices: Sequence[jax.Device] | None = None,
    ) -> "Scorer":
        """By default as validation chose. `model` is the pretrained model, if it has moved."""
        directory = RunDirectory.open(local_path(run).expanduser(), SYSTEM)
        arrays, record = directory.best_arrays(), directory.best_record() or {}
        _check(directory.path, record, arrays)
        description, chosen = directory.description, record["chosen"]
        settings = parse(TrainSettings, description["settings"], directory.path / MANIFEST)
        folder = same_model(model or description["model"], directory)
        reader = Reader.open(folder, settings, data_mesh(devices))
        skipping = chosen["skipping"] if skipping is None else skipping
        return cls(reader, precision or chosen["precision"], skipping, record, arrays)

    def score(
        self,
        texts: Sequence[str],
        prompt: str | int | Sequence[str | int] = ONLY_PROMPT,
        score_range: str | Sequence[str] = (),
    ) -> list[Score]:
        """`prompt` is one for all the texts, or one for each."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise UserError("give the essays as a list of strings")
        prompts = [prompt] * len(texts) if np.ndim(prompt) == 0 else list(prompt)  # type: ignore[arg-type]
        if len(prompts) != len(texts):
            raise UserError(f"{len(texts)} essays have {len(prompts)} prompts; give one for each")
        if not len(texts):
            return []
        wheres = [f"essay {number}" for number in range(1, len(texts) + 1)]
        found = self.score_essays(self.placed(Essays.of(texts, prompts, wheres)), score_range)
        names, scores = self.columns.score_column, []
        for row, reason in zip(found.provisional.tolist(), found.reasons.tolist(), strict=True):
            columns = zip(names, row, self.grades, strict=True)
            provisional = {n: as_written(x, grades) for n, x, grades in columns if not np.isnan(x)}
            scores.append(
                Score(None if reason else provisional.get(names[0]), reason or None, provisional)
            )
        return scores

    def placed(self, essays: Essays) -> Essays:
        """Essays that name no prompt belong to the run's only one."""
        if set(essays.prompts) != {ONLY_PROMPT} or ONLY_PROMPT in self.prompts:
            return essays
        if len(self.prompts) > 1:
            raise UserError(
                f"{essays.wheres[0]}: names no prompt, and the run has {self._listed}; "
                "give --prompt-column, or --prompt for all the essays"
            )
        return essays.under(self.prompts[0])

    def score_essays(self, essays: Essays, score_range: str | Sequence[str] = ()) -> Scores:
        unseen = self._unseen_scales(essays, score_range)
        scales: list[tuple[Scale, int | None]] = [(s, n) for n, s in enumerate(self.scales)]
        prompts = prompt_numbers(essays, self.prompts)
        wording, copied, examples = self._read(essays, prompts)
        provisional = np.full((len(essays), len(self.columns.score_column)), np.nan)
        for scale, index in scales + unseen:
            if len(rows := np.flatnonzero(essays.prompts == scale.prompt)):
                estimates = (
                    self._head.estimate_unseen(examples.take(rows), scale)
                    if index is None
                    else self._head.estimate(examples.take(rows), index, scale)
                )
                blank = wording.lengths[rows] == 0
                provisional[rows, scale.column] = np.where(
                    blank, scale.low, scale.nearest(estimates)
                )
        reasons = self.screen.reasons(
            wording, prompts, copied=copied, padded=examples.padded, stray=examples.stray
        )
        words = lengths_with_copies(wording, copied)
        return Scores(provisional, reasons, [scale for scale, _ in scales + unseen], words)

    def _read(
        self, essays: Essays, prompts: np.ndarray
    ) -> tuple[LexicalFeatures, np.ndarray, Examples]:
        """The wording without what was pasted, the share that was, and what the head sees."""
        reader = self.reader
        if not (probes := self._part("padding")):
            wording = LexicalFeatures.of(essays.texts, reader.tokenizer)
            [vectors] = reader.vectors(self._encoder, wording, [reader.routes[self._route]])
            return wording, np.zeros(len(essays)), Examples.as_written(essays, wording, vectors)
        texts, copied = CopiedText(**self._part("copied")).removed(essays.texts, prompts)
        wording = LexicalFeatures.of(texts, reader.tokenizer)
        found = PaddingDetector(**probes).read(
            reader, self._encoder, wording, prompts, [self._route]
        )
        return wording, copied, found.examples(essays, wording, reader)[0]

    @cached_property
    def grades(self) -> list[Grades]:
        """For each score column."""
        return [tuple(x) for x in self.record.get("grades", [()] * len(self.columns.score_column))]

    @cached_property
    def columns(self) -> ScoredColumns:
        return parse(ScoredColumns, self.record["columns"])

    @cached_property
    def scales(self) -> list[Scale]:
        return [Scale(*values) for values in self.record["scales"]]

    @property
    def prompts(self) -> list[str]:
        return self.record["prompts"]

    @property
    def setting(self) -> Record:
        layers = len(self.reader.routes[self._route])
        return {"precision": self.precision, "layers": layers}

    def _unseen_scales(
        self, essays: Essays, score_range: str | Sequence[str]
    ) -> list[tuple[Scale, int | None]]:
        """Each with the number of the rubric's head that scores it, if one does."""
        ranges = parse_ranges(score_range, self.grades[0])
        scales: list[tuple[Scale, int | None]] = []
        for prompt in sorted_prompts(essays.prompts[~np.isin(essays.prompts, self.prompts)]):
            declared = declared_scale(ranges, prompt)
            if general := general_for(self.scales, declared):
                say(f"prompt {prompt[:40]!r} is new, and is scored by what the others share")
                scales += [(self.scales[n]._replace(prompt=prompt), n) for n in general]
            elif declared:
                scales.append((declared, None))
            else:
                raise UserError(
                    f"{essays.wheres[np.argmax(essays.prompts == prompt)]}: the run has not seen "
                    f"prompt {prompt[:40]!r}, only {self._listed}; correct it, or give its "
                    "--score-range LOW:HIGH for rougher scores"
                )
        return scales

    @property
    def _listed(self) -> str:
        return ", ".join(prompt[:40] for prompt in self.prompts[:12])

    @property
    def _route(self) -> int:
        return len(self.reader.routes) - 1 if self.skipping else 0

    @cached_property
    def _encoder(self) -> Encoder:
        reader = self.reader
        return Encoder.trained(reader.folder, self._part("tuned"), self.precision, reader.mesh)

    @cached_property
    def _head(self) -> Head:
        if self.reader.settings.method == "paper":
            head = fresh_head(self.reader, len(self.columns.score_column))
            return trained_head(head, self._part("tuned"))
        return RidgeHead(**self._part(f"heads/{self._route}"))

    @cached_property
    def screen(self) -> ValidityChecks:
        return ValidityChecks(**self._part("screen"))

    def _part(self, name: str) -> dict[str, Any]:
        found = (key for key in self.arrays if key.startswith(f"{name}/"))
        return {key.removeprefix(f"{name}/"): self.arrays[key] for key in found}


def _check(run: Path, record: Record, arrays: dict[str, np.ndarray]) -> None:
    if (version := record.get("format", 1)) > FORMAT:
        raise UserError(
            f"{run}: its scorer has format {version}; this release reads {FORMAT}; upgrade"
        )
    if not ({"seen", "screen/topics"} <= arrays.keys() and record.keys() >= set(_RECORDED)):
        raise UserError(f"{run}: best.safetensors holds no essay scorer; restore it")
    if version == 1:
        say(
            f"{run} is from an earlier release: padding raises its scores, and it holds students' "
            "phrases; train a new run, and delete this one"
        )


def prompt_numbers(essays: Essays, prompts: Sequence[str]) -> np.ndarray:
    """-1 for a prompt that is not listed."""
    numbers = {prompt: number for number, prompt in enumerate(prompts)}
    return np.array([numbers.get(prompt, -1) for prompt in essays.prompts])


def lengths_with_copies(wording: LexicalFeatures, copied: np.ndarray) -> np.ndarray:
    """For the length-only baseline, which must not be weakened by what the scorer removes."""
    return np.round(wording.lengths / np.where(copied < 1, 1 - copied, 1))


def as_arrays(part: Any) -> dict[str, np.ndarray]:
    """Of a dataclass that `Scorer` builds again."""
    return {field.name: np.ascontiguousarray(getattr(part, field.name)) for field in fields(part)}
