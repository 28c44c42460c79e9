"""A trained scorer: scores for the essays that it can judge, and flags for the others."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from runkit.cli.console import say
from runkit.distributed.devices import data_mesh
from runkit.errors import UserError
from runkit.settings import parse
from runkit.storage.paths import local_path
from runkit.storage.rundir import MANIFEST, RunDirectory
from skipnet.essays.data.grades import Grades, as_written
from skipnet.essays.data.reading import ONLY_PROMPT, Essays, read_essays
from skipnet.essays.data.scales import (
    Scale,
    declared_scale,
    general_for,
    parse_ranges,
    scales_of,
    sorted_prompts,
)
from skipnet.essays.heads.anchors import FEWEST_ANCHORS, anchored
from skipnet.essays.heads.dense import DenseHead
from skipnet.essays.heads.intervals import Intervals
from skipnet.essays.heads.marking import Head, Marker, Scores, estimates_of, markers_of, marks_of
from skipnet.essays.heads.ridge import RidgeHead
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.copying import CopiedText
from skipnet.essays.model.encoder import Encoder
from skipnet.essays.model.examples import Examples
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.model.padding import PaddingDetector, detect
from skipnet.essays.model.validity import ValidityChecks
from skipnet.essays.report.verdict import in_words, verdict_of
from skipnet.essays.results import ColumnReport, ScorerRecord, Setting, Verdict
from skipnet.essays.settings import EssayColumns, ScoredColumns, TrainSettings
from skipnet.hub import same_model
from skipnet.settings import Precision
from skipnet.tables import Table

SYSTEM = "skipnet.essays"
FORMAT = 2
"""Of the weights file. Format 1 has no number, no grades, and no defence against padding."""


class Score(NamedTuple):
    """What a scorer makes of one essay."""

    score: float | str | None
    """A grade if the run was trained on grades. None for a flagged essay."""
    review_reason: str | None
    provisional: dict[str, float | str]
    """The model's score in each column that the prompt has, even for a flagged essay."""
    interval: tuple[float | str, float | str] | None = None
    """The lowest and highest score that a person is likely to give, 9 times in 10."""


class Reading(NamedTuple):
    """Essays that the network has read, and what will score them."""

    examples: Examples
    reasons: np.ndarray
    words: np.ndarray
    markers: list[Marker]

    @property
    def prompts(self) -> np.ndarray:
        return self.examples.essays.prompts

    def scores(self) -> Scores:
        marks = marks_of(self.markers, estimates_of(self.markers, self.examples), self.prompts)
        return Scores(marks, self.reasons, [marker.scale for marker in self.markers], self.words)


@dataclass(frozen=True)
class Scorer:
    """A trained run, ready to score essays. Make one with `Scorer.load`."""

    backbone: Backbone
    precision: Precision
    skipping: bool
    record: ScorerRecord
    arrays: dict[str, np.ndarray]
    verdict: Verdict | None = None
    """From the run's report, if it has one."""
    anchors: tuple[Marker, ...] = ()
    anchor_file: str | Path | None = None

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
        report = directory.summary()
        verdict = verdict_of(cast(ColumnReport, report)) if report else None
        return cls(backbone, precision or chosen["precision"], skipping, record, arrays, verdict)

    def anchored(
        self, data: str | Path, columns: EssayColumns | None = None, prompt: str | None = None
    ) -> "Scorer":
        """A scorer that also knows the new prompts in a table of marked essays. It trains nothing.

        Args:
            data: A table with at least 20 marked essays for each new prompt.
            columns: By default, those that training used or those with the usual names.
            prompt: The prompt of all the essays, in place of a column.

        Raises:
            UserError: If the table has no new prompt, or too few essays for one.
        """
        if not isinstance(head := self._head, RidgeHead):
            raise UserError("a run of --method paper takes no --anchors; train one without it")
        _, essays = self.read_marked(data, columns := columns or EssayColumns(), prompt)
        essays = essays.take(
            ~np.isin(essays.prompts, self.prompts) & ~np.isnan(essays.scores[:, 0])
        )
        if not len(essays):
            raise UserError(
                f"{data}: has no marked essay on a prompt that is new to the run; name the new one "
                "with --prompt or in a prompt column"
            )
        for name in sorted_prompts(essays.prompts):
            if (count := len(essays.take(essays.prompts == name).distinct())) < FEWEST_ANCHORS:
                raise UserError(
                    f"{data}: has {count} marked essays on prompt {name[:40]!r}, and anchoring "
                    f"needs {FEWEST_ANCHORS}; add more"
                )
        ranges = parse_ranges(columns.score_range, self.grades[0])
        scales = scales_of(essays, self.columns.score_column[:1], ranges)
        examples = self.examples(essays)[0]
        markers = (anchored(head, examples.take(scale.scored(essays)), scale) for scale in scales)
        return replace(self, anchors=tuple(markers), anchor_file=data)

    def read_marked(
        self, data: str | Path, columns: EssayColumns, prompt: str | None
    ) -> tuple[Table, Essays]:
        """A table's essays, with their scores in the first score column."""
        known = replace(self.columns, score_column=self.columns.score_column[:1], rater_column=())
        asked = ScoredColumns(text_column=columns.text_column, prompt_column=columns.prompt_column)
        table, essays, _ = read_essays(local_path(data), asked, known, self.grades[:1])
        return table, self.with_prompts(essays, prompt)

    def warn(self) -> None:
        """Repeats the run's verdict, unless that was good."""
        if self.verdict and self.verdict["decision"] != "fit to use":
            say(in_words(self.verdict))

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
        ends = np.stack([found.marks.low[:, 0], found.marks.high[:, 0]], 1).tolist()
        rows = zip(found.provisional.tolist(), found.reasons.tolist(), ends, strict=True)
        for row, reason, (low, high) in rows:
            columns = zip(names, row, self.grades, strict=True)
            provisional = {n: as_written(x, grades) for n, x, grades in columns if not np.isnan(x)}
            score, interval = None if reason else provisional.get(names[0]), None
            if not reason and not np.isnan(low):
                interval = as_written(low, self.grades[0]), as_written(high, self.grades[0])
            scores.append(Score(score, reason or None, provisional, interval))
        self.warn()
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
        return self.read(essays, score_range).scores()

    def read(self, essays: Essays, score_range: str | Sequence[str] = ()) -> Reading:
        markers = [*markers_of(self._head, self.scales, self.intervals), *self.anchors]
        markers += self._unseen_markers(essays, score_range)
        return Reading(*self.examples(essays), markers)

    def examples(self, essays: Essays) -> tuple[Examples, np.ndarray, np.ndarray]:
        """The essays as a head sees them, their reasons for review, and their lengths in words."""
        prompts = prompt_numbers(essays, self.prompts)
        texts, copied = essays.texts, np.zeros(len(essays))
        if stored := self.part("copied"):
            texts, copied = CopiedText(**stored).removed(texts, prompts)
        lexical = LexicalFeatures.of(texts, self.backbone.tokenizer)
        detector = PaddingDetector(**probes) if (probes := self.part("padding")) else None
        found = detect(detector, self.backbone, self._encoder, lexical, prompts, [self._route])
        [examples] = found.examples(essays, lexical, self.backbone)
        reasons = self.validity.reasons(lexical, prompts, copied, examples.padded, examples.stray)
        return examples, reasons, lengths_with_copies(lexical, copied)

    @cached_property
    def intervals(self) -> Intervals | None:
        return Intervals(**stored) if (stored := self.part(f"intervals/{self._route}")) else None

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

    def _unseen_markers(self, essays: Essays, score_range: str | Sequence[str]) -> list[Marker]:
        ranges, markers = parse_ranges(score_range, self.grades[0]), []
        known = [*self.prompts, *(anchor.scale.prompt for anchor in self.anchors)]
        for prompt in sorted_prompts(essays.prompts[~np.isin(essays.prompts, known)]):
            declared = declared_scale(ranges, prompt)
            if general := general_for(self.scales, declared):
                say(f"prompt {prompt[:40]!r} is new, and is scored by what the others share")
                markers += [
                    Marker(self.scales[n]._replace(prompt=prompt), self._head, n) for n in general
                ]
            elif declared:
                markers.append(Marker(declared, self._head, None))
            else:
                raise UserError(
                    f"{essays.wheres[np.argmax(essays.prompts == prompt)]}: the run has not seen "
                    f"prompt {prompt[:40]!r}, only {self._listed}; correct it, give "
                    "--anchors with some marked essays, or give --score-range LOW:HIGH for a rank"
                )
        return markers

    @property
    def _listed(self) -> str:
        return ", ".join(prompt[:40] for prompt in self.prompts[:12])

    @property
    def _route(self) -> int:
        return len(self.backbone.routes) - 1 if self.skipping else 0

    @cached_property
    def _encoder(self) -> Encoder:
        backbone = self.backbone
        return Encoder.trained(backbone.folder, self.part("tuned"), self.precision, backbone.mesh)

    @cached_property
    def _head(self) -> Head:
        if self.backbone.settings.method == "paper":
            return DenseHead.of(self.backbone, len(self.columns.score_column), self.part("tuned"))
        return RidgeHead(**self.part(f"heads/{self._route}"))

    @cached_property
    def validity(self) -> ValidityChecks:
        return ValidityChecks(**self.part("screen"))

    def part(self, name: str) -> dict[str, Any]:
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
