"""The stages between a split and a saved scorer. Each is done once, however often a run resumes."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runkit.cli.console import say
from runkit.distributed.hosts import on_leader
from runkit.errors import UserError
from runkit.storage.rundir import Record, RunDirectory
from skipnet.essays.agreement import pools, qwk
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import ANY_PROMPT, Scale, sorted_prompts
from skipnet.essays.data.splits import Split
from skipnet.essays.model.copying import CopiedText
from skipnet.essays.model.dense import fresh_head, from_the_middle, trained_head
from skipnet.essays.model.encoder import Encoder
from skipnet.essays.model.padding import Findings, PaddingDetector
from skipnet.essays.model.privacy import FEWEST_HASHED_WORDS
from skipnet.essays.model.reader import Reader
from skipnet.essays.model.ridge import Examples, beyond_surface, fit_ridge, imitation
from skipnet.essays.model.screen import ValidityChecks
from skipnet.essays.model.wording import LexicalFeatures, words_of
from skipnet.essays.report.baselines import fit_baselines
from skipnet.essays.scorer import FORMAT, Head, as_arrays, lengths_with_copies, prompt_numbers
from skipnet.essays.training import budget
from skipnet.essays.training.probes import fit_detector
from skipnet.essays.training.tuning import Batch, tune
from skipnet.settings import Precision
from skipnet.transformer.tuning import Tuned


@dataclass(frozen=True)
class Fitting:
    reader: Reader
    essays: Essays
    scales: list[Scale]
    split: Split
    sources: list[str]
    run: RunDirectory

    def save_scorer(self, record: Record) -> None:
        self._save(self._tuned, record)

    @on_leader
    def _save(self, tuned: Tuned, record: Record) -> None:
        settings, routes = self.reader.settings, self.reader.routes
        heads: list[Head]
        if settings.method == "paper":
            columns = self.essays.scores.shape[1]
            heads = [trained_head(fresh_head(self.reader, columns), tuned)] * len(routes)
        else:
            full, *fast = self._examples("train")
            head = fit_ridge(full, self._examples("validation")[0], self.scales)
            heads = [head, *(imitation(head, full, own, self.scales) for own in fast)]
        candidates = self._candidates(heads)

        seen, rows = np.concatenate(self.split[:2]), self._seen
        screen = ValidityChecks.fit(
            self._wording.take(rows), self._members(rows), self.reader.tokenizer.vocabulary
        )
        hashed = [len(words_of(text)) >= FEWEST_HASHED_WORDS for text in self.essays.texts[seen]]
        arrays = {
            "tuned": tuned,
            "screen": as_arrays(screen),
            "seen": np.unique(self.essays.take(seen[hashed]).digests()),
        }
        if settings.method != "paper":
            arrays["heads"] = [as_arrays(head) for head in heads]
            arrays |= {"copied": as_arrays(self._copied), "padding": as_arrays(self._detector)}
        lengths = lengths_with_copies(self._wording, self._own_texts[1])[self.split.train]
        found = {
            "format": FORMAT,
            "prompts": self._prompts,
            "grades": self.essays.grades,
            "scales": self.scales,
            "baselines": fit_baselines(self.essays.take(self.split.train), lengths, self.scales),
            "tuning": self.run.scratch.stage("tuning").summary(),
            "share_read": self._plan["share"],
            "candidates": candidates,
            "chosen": fastest_with_no_loss(candidates, settings.tolerance),
        }
        self.run.save_best(arrays, record | found)
        self.run.scratch.stage("tuning").drop_training_state()
        for path in self.run.scratch.path.glob("stages/vectors_*"):
            shutil.rmtree(path)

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
        seen = self.essays.take(self._seen)
        return CopiedText.fit(
            seen.texts, seen.scores[:, 0], self._members(self._seen), self.sources
        )

    @cached_property
    def _own_texts(self) -> tuple[np.ndarray, np.ndarray]:
        """And the share of each that was pasted. The paper's method reads them as they are."""
        if self.reader.settings.method == "paper":
            return self.essays.texts, np.zeros(len(self.essays))
        return self._copied.removed(self.essays.texts, prompt_numbers(self.essays, self._prompts))

    @cached_property
    def _wording(self) -> LexicalFeatures:
        return LexicalFeatures.of(self._own_texts[0], self.reader.tokenizer)

    @cached_property
    def _detector(self) -> PaddingDetector:
        def fitted() -> dict[str, np.ndarray]:
            say("learning to tell essays from padding")
            rows, encoder = self.split.train, self._encoder(self._fastest)
            texts, members = self._wording.texts[rows], self._members(rows)
            share = self._plan["share"]
            return as_arrays(
                fit_detector(self.reader, encoder, texts, members, self._copied, share)
            )

        return PaddingDetector(**self._cached("detector", fitted))

    @property
    def _fastest(self) -> Precision:
        return self.reader.settings.precision or "int8"

    def _encoder(self, precision: Precision) -> Encoder:
        tuned = {} if self.reader.settings.tuning == "frozen" else self._tuned
        return Encoder.trained(self.reader.folder, tuned, precision, self.reader.mesh)

    def _cached(
        self, name: str, make: Callable[[], dict[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """Kept until the scorer is saved. What is missing or damaged is made again."""
        stage = self.run.scratch.stage(f"vectors_{FORMAT}_{name}")

        @on_leader
        def arrays() -> dict[str, np.ndarray]:
            try:
                return stage.best_arrays()
            except UserError:
                stage.save_best(made := make(), {})
                return made

        return arrays()

    @cached_property
    @on_leader
    def _plan(self) -> Record:
        if (stage := self.run.scratch.stage("plan")).summary() is None:
            stage.finish(budget.plan(self.reader, self._wording, self.split, len(self._prompts)))
        return stage.summary() or {}

    @cached_property
    def _tuned(self) -> Tuned:
        settings, stage = self.reader.settings, self.run.scratch.stage("tuning")
        if settings.tuning == "frozen" and settings.method != "paper":
            return {}
        if stage.summary() is None or stage.best_record() is None:
            (essays, train), (_, validation) = map(self._lesson, ("train", "validation"))
            stage.finish(tune(self.reader, train, validation, essays, self._plan["minutes"], stage))
        return stage.best_arrays()

    def _lesson(self, part: str) -> tuple[int, Batch]:
        if self.reader.settings.tuning == "frozen":
            routes = self._examples(part)
            targets = np.vstack([from_the_middle(route.essays, self.scales) for route in routes])
            return len(targets), Batch.of(np.vstack([route.vectors for route in routes]), targets)
        rows = getattr(self.split, part)
        essays, wording = self.essays.take(rows), self._wording.take(rows)
        if self.reader.settings.method == "paper":
            targets = from_the_middle(essays, self.scales)
        else:
            targets = beyond_surface(essays, wording, self.scales)
        return len(rows), Batch.of(self.reader.packed(wording), targets)

    def _examples(self, part: str, precision: Precision | None = None) -> list[Examples]:
        """For each route. One head serves every precision, so it is fitted in the fastest."""
        reader, settings = self.reader, self.reader.settings
        precision, share = precision or self._fastest, self._plan["share"]
        rows = budget.sample(
            self.essays, getattr(self.split, part), self.scales, share, settings.seed
        )
        essays, wording = self.essays.take(rows), self._wording.take(rows)

        def read() -> dict[str, np.ndarray]:
            detector = None if settings.method == "paper" else self._detector
            say(f"reading {len(rows):,} {part} essays in {precision}")
            encoder = self._encoder(precision)
            if detector is None:
                return {"vectors": reader.vectors(encoder, wording, reader.routes)}
            prompts, routes = prompt_numbers(essays, self._prompts), range(len(reader.routes))
            return detector.read(reader, encoder, wording, prompts, list(routes))._asdict()

        found = self._cached(f"{part}_{precision}", read)
        if settings.method == "paper":
            return [Examples.as_written(essays, wording, vectors) for vectors in found["vectors"]]
        return Findings(**found).examples(essays, wording, reader)

    def _candidates(self, heads: list[Head]) -> list[Record]:
        """From the reference to the fastest."""
        asked, candidates = self.reader.settings.precision, []
        precisions: list[Precision] = [asked] if asked else ["float32", "int8"]
        if len(precisions) * len(heads) == 1:
            return [{"precision": asked, "skipping": False, "layers": len(self.reader.routes[0])}]
        for route, head in enumerate(heads):
            for precision in precisions:
                layers = len(self.reader.routes[route])
                setting = {"precision": precision, "skipping": route > 0, "layers": layers}
                examples = self._examples("validation", precision)[route]
                candidates.append(setting | self._validated(head, examples))
        return candidates

    def _validated(self, head: Head, examples: Examples) -> Record:
        rubrics, scores = [], []
        for index, scale in enumerate(self.scales):
            if len(rows := scale.scored(examples.essays)):
                estimates = head.estimate(examples.take(rows), index, scale)
                forms = scale.nearest(estimates), estimates.clip(scale.low, scale.high)
                scores.append(np.stack([examples.essays.scores[rows, scale.column], *forms]))
                rubrics.append(scale.rubric)
        terms, weights = zip(*pools(rubrics, [x.shape[1] for x in scores]), strict=True)
        kappas = [qwk(x[0], x[1:]) for x in (np.hstack([scores[i] for i in t]) for t in terms)]
        means = np.average(kappas, axis=0, weights=weights).tolist()
        return dict(zip(("qwk", "unrounded_qwk"), means, strict=True))


def fastest_with_no_loss(candidates: list[Record], tolerance: float) -> Record:
    """Judged before rounding, which would add more noise than the tolerance allows."""
    reference, *faster = candidates
    good = [c for c in faster if c["unrounded_qwk"] >= reference["unrounded_qwk"] - tolerance]
    return good[-1] if good else reference
