"""A trained scorer: scores for the essays that it can judge, and flags for the others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float

from runkit.cli.console import say
from runkit.distributed.devices import data_mesh
from runkit.errors import UserError
from runkit.settings import parse
from runkit.storage.rundir import MANIFEST, RunDirectory
from skipnet.essays.data.grades import Grades, as_written
from skipnet.essays.data.reading import ONLY_PROMPT, Essays
from skipnet.essays.data.scales import (
    Scale,
    declared_scale,
    general_for,
    parse_ranges,
    sorted_prompts,
)
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.copying import CopiedText
from skipnet.essays.model.dense import DenseHead
from skipnet.essays.model.encoder import Encoder
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.model.padding import PaddingDetector, detect
from skipnet.essays.model.ridge import RidgeHead
from skipnet.essays.model.validity import ValidityChecks
from skipnet.essays.results import ScorerRecord, Setting
from skipnet.essays.settings import ScoredColumns, TrainSettings
from skipnet.hub import same_model
from skipnet.settings import Precision

SYSTEM = "skipnet.essays"
FORMAT = 2
"""Of the weights file. Format 1 has no number, no grades, and no defence against padding."""
type Head = RidgeHead | DenseHead


class Score(NamedTuple):
    """What a scorer makes of one essay."""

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

    @property
    def flags(self) -> dict[str, int]:
        return dict(Counter(filter(None, self.reasons.tolist())))


@dataclass(frozen=True)
class Scorer:
    """A trained run, ready to score essays. Make one with `Scorer.load`."""

    backbone: Backbone
    precision: Precision
    skipping: bool
    record: ScorerRecord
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
        """Open the scorer that `train` saved.

        Args:
            run: The run directory.
            precision: By default, what validation chose.
            skipping: Whether to skip layers. By default, what validation chose.
            model: Where the pretrained model is now, if its folder has moved.
            devices: By default, all of this host's.

        Raises:
            UserError: If the run is unfinished or damaged, or `model` is not the one that it used.
        """
        directory = RunDirectory.open(run, SYSTEM)
        arrays, record = directory.best_arrays(), cast(ScorerRecord, directory.best_record())
        _check(directory.path, record, arrays)
        description, chosen = directory.description, record["chosen"]
        settings = parse(TrainSettings, description["settings"], directory.path / MANIFEST)
        folder = same_model(model or description["model"], directory)
        backbone = Backbone.open(folder, settings, data_mesh(devices))
        skipping = chosen["skipping"] if skipping is None else skipping
        return cls(backbone, precision or chosen["precision"], skipping, record, arrays)

    def score(
        self,
        texts: Sequence[str],
        prompt: str | int | Sequence[str | int] = ONLY_PROMPT,
        score_range: str | Sequence[str] = (),
    ) -> list[Score]:
        """Score essays, and flag those that a person should read.

        Args:
            texts: The essays.
            prompt: One for all the texts, or one for each. A run with one prompt needs none.
            score_range: LOW:HIGH, for a prompt that the run has not seen.

        Returns:
            A `Score` for each text, in order.

        Raises:
            UserError: If a prompt is missing or unknown, or an essay is over the size limit.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise UserError("give the essays as a list of strings")
        prompts = [prompt] * len(texts) if np.ndim(prompt) == 0 else list(prompt)  # type: ignore[arg-type]
        if len(prompts) != len(texts):
            raise UserError(f"{len(texts)} essays have {len(prompts)} prompts; give one for each")
        if not len(texts):
            return []
        wheres = [f"essay {number}" for number in range(1, len(texts) + 1)]
        essays = self.with_prompts(Essays.of(texts, prompts, wheres))
        found = self.score_essays(essays, score_range)
        names, scores = self.columns.score_column, []
        for row, reason in zip(found.provisional.tolist(), found.reasons.tolist(), strict=True):
            columns = zip(names, row, self.grades, strict=True)
            provisional = {n: as_written(x, grades) for n, x, grades in columns if not np.isnan(x)}
            score = None if reason else provisional.get(names[0])
            scores.append(Score(score, reason or None, provisional))
        return scores

    def with_prompts(self, essays: Essays, prompt: str | None = None) -> Essays:
        """The essays under `prompt`, or under the run's only prompt if they name none."""
        if prompt is not None:
            return essays.with_prompt(prompt)
        if set(essays.prompts) != {ONLY_PROMPT} or ONLY_PROMPT in self.prompts:
            return essays
        if len(self.prompts) > 1:
            raise UserError(
                f"{essays.wheres[0]}: names no prompt, and the run has {self._listed}; "
                "give --prompt-column, or --prompt for all the essays"
            )
        return essays.with_prompt(self.prompts[0])

    def score_essays(self, essays: Essays, score_range: str | Sequence[str] = ()) -> Scores:
        """`score` for essays that have been checked, with the result as arrays."""
        unseen = self._unseen_scales(essays, score_range)
        scales: list[tuple[Scale, int | None]] = [(s, n) for n, s in enumerate(self.scales)]
        prompts = prompt_numbers(essays, self.prompts)
        texts, copied = essays.texts, np.zeros(len(essays))
        if stored := self._part("copied"):
            texts, copied = CopiedText(**stored).removed(texts, prompts)
        lexical = LexicalFeatures.of(texts, self.backbone.tokenizer)
        detector = PaddingDetector(**probes) if (probes := self._part("padding")) else None
        found = detect(detector, self.backbone, self._encoder, lexical, prompts, [self._route])
        [examples] = found.examples(essays, lexical, self.backbone)
        provisional = np.full((len(essays), len(self.columns.score_column)), np.nan)
        blank = lexical.lengths == 0
        for scale, index in scales + unseen:
            if len(rows := np.flatnonzero(essays.prompts == scale.prompt)):
                estimates = self._head.estimate(examples.take(rows), index, scale)
                nearest = scale.nearest(estimates)
                provisional[rows, scale.column] = np.where(blank[rows], scale.low, nearest)
        reasons = self.validity.reasons(lexical, prompts, copied, examples.padded, examples.stray)
        words = lengths_with_copies(lexical, copied)
        return Scores(provisional, reasons, [scale for scale, _ in scales + unseen], words)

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
    def setting(self) -> Setting:
        return {"precision": self.precision, "layers": len(self.backbone.routes[self._route])}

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
        return len(self.backbone.routes) - 1 if self.skipping else 0

    @cached_property
    def _encoder(self) -> Encoder:
        backbone = self.backbone
        return Encoder.trained(backbone.folder, self._part("tuned"), self.precision, backbone.mesh)

    @cached_property
    def _head(self) -> Head:
        if self.backbone.settings.method == "paper":
            return DenseHead.of(self.backbone, len(self.columns.score_column), self._part("tuned"))
        return RidgeHead(**self._part(f"heads/{self._route}"))

    @cached_property
    def validity(self) -> ValidityChecks:
        return ValidityChecks(**self._part("screen"))

    def _part(self, name: str) -> dict[str, Any]:
        found = (key for key in self.arrays if key.startswith(f"{name}/"))
        return {key.removeprefix(f"{name}/"): self.arrays[key] for key in found}


def _check(run: Path, record: ScorerRecord, arrays: dict[str, np.ndarray]) -> None:
    if (version := record.get("format", 1)) > FORMAT:
        raise UserError(
            f"{run}: its scorer has format {version}; this release reads {FORMAT}; upgrade"
        )
    if {"seen", "screen/topics"} - arrays.keys() or ScorerRecord.__required_keys__ - record.keys():
        raise UserError(f"{run}: best.safetensors holds no essay scorer; restore it")
    if version == 1:
        say(
            f"{run} is from an earlier release: padding raises its scores, and it holds students' "
            "phrases; train a new run, and delete this one"
        )


def prompt_numbers(essays: Essays, prompts: Sequence[str]) -> np.ndarray:
    """The place of each essay's prompt in `prompts`, or -1."""
    numbers = {prompt: number for number, prompt in enumerate(prompts)}
    return np.array([numbers.get(prompt, -1) for prompt in essays.prompts])


def lengths_with_copies(lexical: LexicalFeatures, copied: np.ndarray) -> np.ndarray:
    """For the length-only baseline, which must not be weakened by what the scorer removes."""
    return np.round(lexical.lengths / np.where(copied < 1, 1 - copied, 1))


def as_arrays(part: Any) -> dict[str, np.ndarray]:
    """The fields of a dataclass that `Scorer` builds again."""
    return {field.name: np.ascontiguousarray(getattr(part, field.name)) for field in fields(part)}
