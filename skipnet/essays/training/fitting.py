"""The stages between a split and a saved scorer. Each is done once, however often a run resumes."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from runkit.cli.console import say
from runkit.distributed.hosts import on_leader
from runkit.errors import UserError
from runkit.storage.files import remove
from runkit.storage.rundir import RunDirectory
from skipnet.essays.agreement import mean_qwk
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import ANY_PROMPT, Scale, sorted_prompts
from skipnet.essays.data.splits import Split, fold_numbers
from skipnet.essays.heads.dense import DenseHead, centred_targets
from skipnet.essays.heads.intervals import Intervals
from skipnet.essays.heads.marking import Head, estimates_of, markers_of
from skipnet.essays.heads.ridge import distil, fit_ridge, rarity_in, residual_targets
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.copying import CopiedText
from skipnet.essays.model.encoder import Encoder
from skipnet.essays.model.examples import Examples
from skipnet.essays.model.lexical import LexicalFeatures, words_of
from skipnet.essays.model.padding import Detections, PaddingDetector, detect
from skipnet.essays.model.privacy import FEWEST_HASHED_WORDS
from skipnet.essays.model.validity import ValidityChecks
from skipnet.essays.report.baselines import baseline_scores, fit_baselines
from skipnet.essays.results import Baseline, Candidate, ScorerRecord
from skipnet.essays.scorer import FORMAT, as_arrays, lengths_with_copies, prompt_numbers
from skipnet.essays.training import budget
from skipnet.essays.training.cross_validation import CrossValidation
from skipnet.essays.training.probes import fit_detector
from skipnet.essays.training.tuning import Batch, tune
from skipnet.settings import Precision
from skipnet.transformer.tuning import Tuned


class Fitted(NamedTuple):
    """For each route, and what else the way of fitting gives to store."""

    heads: list[Head]
    intervals: list[Intervals]
    held_out: dict[str, np.ndarray]
    record: dict[str, Any]


@dataclass(frozen=True)
class Fitting:
    """Each stage is a property, so a resumed run computes only what it still needs."""

    backbone: Backbone
    essays: Essays
    scales: list[Scale]
    split: Split
    """With no validation part, the run is cross-validated."""
    sources: list[str]
    run: RunDirectory

    def save_scorer(self, columns: dict[str, object]) -> None:
        """Every host tunes the network, and then the leader fits and saves the rest."""
        self._save(self._tuned, columns)

    @on_leader
    def _save(self, tuned: Tuned, columns: dict[str, object]) -> None:
        fitted = self._on_split(tuned) if len(self.split.validation) else self._cross_validated()
        heads, candidates = fitted.heads, self._candidates(fitted.heads)
        seen = np.concatenate(self.split[:2])
        hashed = [len(words_of(text)) >= FEWEST_HASHED_WORDS for text in self.essays.texts[seen]]
        arrays = {
            "tuned": tuned,
            "screen": as_arrays(self._validity(self._seen)),
            "intervals": [as_arrays(intervals) for intervals in fitted.intervals],
            "held_out": fitted.held_out,
            "seen": np.unique(self.essays.take(seen[hashed]).digests()),
        }
        if self._detector:
            arrays["heads"] = [as_arrays(head) for head in heads]
            arrays |= {"copied": as_arrays(self._copied), "padding": as_arrays(self._detector)}
        record: ScorerRecord = {
            "format": FORMAT,
            "columns": columns,
            "prompts": self._prompts,
            "grades": list(self.essays.grades),
            "scales": self.scales,
            "baselines": self._baselines(self.split.train),
            "tuning": self.run.scratch.stage("tuning").summary(),
            "share_read": self._plan["share"],
            "candidates": candidates,
            "chosen": fastest_within(candidates, self.backbone.settings.tolerance),
        }
        self.run.save_best(arrays, {**record, **fitted.record})
        self.run.scratch.stage("tuning").drop_training_state()
        for path in self.run.scratch.path.glob("stages/vectors_*"):
            remove(path)

    def _on_split(self, tuned: Tuned) -> Fitted:
        checks, routes = self._examples("validation"), self.backbone.routes
        heads: list[Head]
        if self.backbone.settings.method == "paper":
            heads = [DenseHead.of(self.backbone, self.essays.scores.shape[1], tuned)] * len(routes)
        else:
            full, *fast = self._examples("train")
            head = fit_ridge(full, checks[0], self.scales, rarity_in(full))
            heads = [head, *(distil(head, full, own, self.scales) for own in fast)]
        intervals = [
            Intervals.fit(check.essays, self._estimates(head, check), self.scales)
            for head, check in zip(heads, checks, strict=True)
        ]
        return Fitted(heads, intervals, {}, {})

    def _cross_validated(self) -> Fitted:
        """The report comes from what each fold was given while it was held out."""
        [examples], rows, scales = self._examples("train"), self._rows("train"), self.scales
        say(f"cross-validating on {len(rows):,} essays")
        folds = fold_numbers(self.essays, self.backbone.settings.seed)[rows]
        validation = CrossValidation(examples, scales, folds)

        def by_baselines(others: np.ndarray, held: np.ndarray) -> np.ndarray:
            baselines = dict(zip(scales, self._baselines(rows[others]), strict=True))
            return baseline_scores(baselines, self.essays.take(rows[held]), self._words[rows[held]])

        def flags(others: np.ndarray, held: np.ndarray) -> np.ndarray:
            checks, own = self._validity(np.intersect1d(rows[others], self._seen)), rows[held]
            prompts = prompt_numbers(self.essays.take(own), self._prompts)
            shares = self._own_texts[1][own], examples.padded[held], examples.stray[held]
            return checks.reasons(self._lexical.take(own), prompts, *shares)

        held_out = {"rows": rows, "marks": np.array(validation.marks())}
        held_out["baselines"] = validation.held_out(by_baselines)
        record = {"held_out_reasons": validation.held_out(flags).tolist()}
        record["learning_curve"] = validation.learning_curve()
        intervals = Intervals.fit(examples.essays, validation.estimates, scales)
        return Fitted([validation.head(np.arange(len(rows)))], [intervals], held_out, record)

    def _validity(self, rows: np.ndarray) -> ValidityChecks:
        vocabulary = self.backbone.tokenizer.vocabulary
        return ValidityChecks.fit(self._lexical.take(rows), self._members(rows), vocabulary)

    def _baselines(self, rows: np.ndarray) -> list[Baseline]:
        return fit_baselines(self.essays.take(rows), self._words[rows], self.scales)

    @cached_property
    def _words(self) -> np.ndarray:
        return lengths_with_copies(self._lexical, self._own_texts[1])

    @cached_property
    def _prompts(self) -> list[str]:
        return sorted_prompts(np.array([s.prompt for s in self.scales if s.prompt != ANY_PROMPT]))

    def _members(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each prompt, its places in `rows`."""
        numbers = prompt_numbers(self.essays.take(rows), self._prompts)
        return [np.flatnonzero(numbers == number) for number in range(len(self._prompts))]

    @cached_property
    def _seen(self) -> np.ndarray:
        """One row for each essay, since five copies of it are still one writer."""
        rows = np.concatenate(self.split[:2])
        return rows[self.essays.take(rows).distinct()]

    @cached_property
    def _copied(self) -> CopiedText:
        seen, members = self.essays.take(self._seen), self._members(self._seen)
        return CopiedText.fit(seen.texts, seen.scores[:, 0], members, self.sources)

    @cached_property
    def _own_texts(self) -> tuple[np.ndarray, np.ndarray]:
        """The texts without what was pasted, and its share. The paper's method removes nothing."""
        if self.backbone.settings.method == "paper":
            return self.essays.texts, np.zeros(len(self.essays))
        return self._copied.removed(self.essays.texts, prompt_numbers(self.essays, self._prompts))

    @cached_property
    def _lexical(self) -> LexicalFeatures:
        return LexicalFeatures.of(self._own_texts[0], self.backbone.tokenizer)

    @cached_property
    def _detector(self) -> PaddingDetector | None:
        def fit() -> PaddingDetector:
            say("learning to tell essays from padding")
            rows, encoder = self.split.train, self._encoder(self._fastest)
            texts, members = self._lexical.texts[rows], self._members(rows)
            share = self._plan["share"]
            return fit_detector(self.backbone, encoder, texts, members, self._copied, share)

        if self.backbone.settings.method == "paper":
            return None
        return PaddingDetector(**self._arrays("detector", lambda: as_arrays(fit())))

    @property
    def _fastest(self) -> Precision:
        return self.backbone.settings.precision or "int8"

    def _encoder(self, precision: Precision) -> Encoder:
        tuned = {} if self.backbone.settings.tuning == "frozen" else self._tuned
        return Encoder.trained(self.backbone.folder, tuned, precision, self.backbone.mesh)

    @on_leader
    def _arrays(self, name: str, make: Callable[[], dict]) -> dict[str, np.ndarray]:
        """A stage whose result is arrays. It is kept until the scorer is saved."""
        stage = self.run.scratch.stage(f"vectors_{FORMAT}_{name}")

        def work() -> dict:
            stage.save_best(make(), {})
            return {}

        stage.once(work, valid=lambda _: _has_arrays(stage))
        return stage.best_arrays()

    @cached_property
    @on_leader
    def _plan(self) -> budget.Plan:
        inputs = self.backbone, self._lexical, self.split, len(self._prompts)
        return self.run.scratch.stage("plan").once(lambda: budget.plan(*inputs))

    @cached_property
    def _tuned(self) -> Tuned:
        def work() -> Mapping[str, Any]:
            (essays, train), (_, validation) = map(self._batch, ("train", "validation"))
            return tune(self.backbone, train, validation, essays, self._plan["minutes"], stage)

        settings, stage = self.backbone.settings, self.run.scratch.stage("tuning")
        if settings.tuning == "frozen" and settings.method != "paper":
            return {}
        stage.once(work, valid=lambda _: stage.best_record() is not None)
        return stage.best_arrays()

    def _batch(self, part: str) -> tuple[int, Batch]:
        if self.backbone.settings.tuning == "frozen":
            routes = self._examples(part)
            targets = np.vstack([centred_targets(route.essays, self.scales) for route in routes])
            return len(targets), Batch.of(np.vstack([route.vectors for route in routes]), targets)
        rows = getattr(self.split, part)
        essays, lexical = self.essays.take(rows), self._lexical.take(rows)
        if self.backbone.settings.method == "paper":
            targets = centred_targets(essays, self.scales)
        else:
            targets = residual_targets(essays, lexical, self.scales)
        return len(rows), Batch.of(self.backbone.packed(lexical), targets)

    def _rows(self, part: str) -> np.ndarray:
        """Those of a part that there is time to read."""
        rows, seed = getattr(self.split, part), self.backbone.settings.seed
        return budget.sample(self.essays, rows, self.scales, self._plan["share"], seed)

    def _examples(self, part: str, precision: Precision | None = None) -> list[Examples]:
        """For each route. One head serves every precision, so it is fitted in the fastest."""
        backbone, precision = self.backbone, precision or self._fastest
        rows = self._rows(part)
        essays, lexical = self.essays.take(rows), self._lexical.take(rows)

        def read() -> dict[str, np.ndarray]:
            detector, encoder = self._detector, self._encoder(precision)
            say(f"reading {len(rows):,} {part} essays in {precision}")
            prompts, routes = prompt_numbers(essays, self._prompts), range(len(backbone.routes))
            return detect(detector, backbone, encoder, lexical, prompts, list(routes))._asdict()

        found = Detections(**self._arrays(f"{part}_{precision}", read))
        return found.examples(essays, lexical, backbone)

    def _candidates(self, heads: list[Head]) -> list[Candidate]:
        """The ways to score, from the full model to the fastest. A single one is not measured."""
        asked, candidates = self.backbone.settings.precision, []
        precisions: list[Precision] = [asked] if asked else ["float32", "int8"]
        for (route, head), precision in itertools.product(enumerate(heads), precisions):
            layers = len(self.backbone.routes[route])
            own = Candidate(precision=precision, skipping=route > 0, layers=layers)
            if len(precisions) * len(heads) > 1:
                examples = self._examples("validation", precision)[route]
                kappas = mean_qwk(examples.essays, self._estimates(head, examples), self.scales)
                own["qwk"], own["unrounded_qwk"] = kappas
            candidates.append(own)
        return candidates

    def _estimates(self, head: Head, examples: Examples) -> np.ndarray:
        return estimates_of(markers_of(head, self.scales, None), examples)


def _has_arrays(stage: RunDirectory) -> bool:
    try:
        return stage.best_record() is not None
    except UserError:  # Damaged, and to be made again.
        return False


def fastest_within(candidates: list[Candidate], tolerance: float) -> Candidate:
    """The last candidate within `tolerance` of the first. They are judged before rounding, which
    would add more noise than the tolerance allows."""
    reference, *faster = candidates
    good = [c for c in faster if c["unrounded_qwk"] >= reference["unrounded_qwk"] - tolerance]
    return good[-1] if good else reference
