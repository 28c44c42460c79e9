"""The stages between a split and a saved scorer. Each is done once, however often a run resumes."""

import shutil
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runkit.console import say
from runkit.hosts import on_leader
from runkit.rundir import Record, RunDirectory
from skipnet.essays.agreement import qwk
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale, sorted_prompts
from skipnet.essays.data.splits import Split
from skipnet.essays.model.dense import fresh_head, from_the_middle, trained_head
from skipnet.essays.model.encoder import Encoder
from skipnet.essays.model.reader import Reader
from skipnet.essays.model.ridge import Examples, beyond_surface, fit_ridge, imitation
from skipnet.essays.model.screen import Screen
from skipnet.essays.model.wording import Wording
from skipnet.essays.report.baselines import fit_baselines
from skipnet.essays.scorer import Head, as_arrays
from skipnet.essays.training import budget
from skipnet.essays.training.tuning import Lesson, tune
from skipnet.settings import Precision
from skipnet.transformer.tuning import Tuned


@dataclass(frozen=True)
class Fitting:
    reader: Reader
    essays: Essays
    scales: list[Scale]
    split: Split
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

        seen = np.concatenate(self.split[:2])
        prompts = sorted_prompts(self.essays.prompts[seen])
        numbers = np.array([prompts.index(prompt) for prompt in self.essays.prompts[seen]])
        screen = Screen.fit(self._wording.take(seen), numbers, self.reader.tokenizer.vocabulary)
        arrays = {
            "tuned": tuned,
            "heads": [as_arrays(head) for head in heads if settings.method != "paper"],
            "screen": as_arrays(screen),
            "seen": self.essays.take(seen).digests(),
        }
        lengths = self._wording.lengths[self.split.train]
        found = {
            "prompts": prompts,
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
    def _wording(self) -> Wording:
        return Wording.of(self.essays.texts, self.reader.tokenizer)

    @cached_property
    @on_leader
    def _plan(self) -> Record:
        if (stage := self.run.scratch.stage("plan")).summary() is None:
            stage.finish(budget.plan(self.reader, self._wording, self.split))
        return stage.summary() or {}

    @cached_property
    def _tuned(self) -> Tuned:
        settings, stage = self.reader.settings, self.run.scratch.stage("tuning")
        if settings.tuning == "frozen" and settings.method != "paper":
            return {}
        if stage.summary() is None:
            (essays, train), (_, validation) = map(self._lesson, ("train", "validation"))
            stage.finish(tune(self.reader, train, validation, essays, self._plan["minutes"], stage))
        return stage.best_arrays()

    def _lesson(self, part: str) -> tuple[int, Lesson]:
        if self.reader.settings.tuning == "frozen":
            routes = self._examples(part)
            targets = np.vstack([from_the_middle(route.essays, self.scales) for route in routes])
            return len(targets), Lesson.of(np.vstack([route.vectors for route in routes]), targets)
        rows = getattr(self.split, part)
        essays, wording = self.essays.take(rows), self._wording.take(rows)
        if self.reader.settings.method == "paper":
            targets = from_the_middle(essays, self.scales)
        else:
            targets = beyond_surface(essays, wording, self.scales)
        return len(rows), Lesson.of(self.reader.packed(wording), targets)

    def _examples(self, part: str, precision: Precision | None = None) -> list[Examples]:
        """For each route. One head serves every precision, so it is fitted in the fastest."""
        reader, settings = self.reader, self.reader.settings
        precision, share = precision or settings.precision or "int8", self._plan["share"]
        rows = budget.sample(
            self.essays, getattr(self.split, part), self.scales, share, settings.seed
        )
        stage, wording = (
            self.run.scratch.stage(f"vectors_{part}_{precision}"),
            self._wording.take(rows),
        )

        @on_leader
        def read() -> None:
            tuned = {} if settings.tuning == "frozen" else self._tuned
            say(f"reading {len(rows):,} {part} essays in {precision}")
            encoder = Encoder.trained(reader.folder, tuned, precision, reader.mesh)
            stage.save_best({"vectors": reader.vectors(encoder, wording, reader.routes)}, {})

        if stage.best_record() is None:
            read()
        return [
            Examples(self.essays.take(rows), wording, x) for x in stage.best_arrays()["vectors"]
        ]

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
        kappas = []
        for index, scale in enumerate(self.scales):
            if len(rows := scale.scored(examples.essays)):
                estimates = head.estimate(examples.take(rows), index, scale)
                forms = np.stack([scale.nearest(estimates), estimates.clip(scale.low, scale.high)])
                kappas.append(qwk(examples.essays.scores[rows, scale.column], forms))
        return dict(zip(("qwk", "unrounded_qwk"), np.mean(kappas, 0).tolist(), strict=True))


def fastest_with_no_loss(candidates: list[Record], tolerance: float) -> Record:
    """Judged before rounding, which would add more noise than the tolerance allows."""
    reference, *faster = candidates
    good = [c for c in faster if c["unrounded_qwk"] >= reference["unrounded_qwk"] - tolerance]
    return good[-1] if good else reference
