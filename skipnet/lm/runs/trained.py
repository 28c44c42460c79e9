"""A run directory, and the models in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import cast

from runkit.distributed.hosts import on_leader
from runkit.errors import UserError
from runkit.settings import parse
from runkit.storage.files import read_json, write_json
from runkit.storage.rundir import MANIFEST, RunDirectory
from skipnet.hub import same_model
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.stored import Candidate, Description, ShortlistFile, Summary, check_stored
from skipnet.lm.tasks.task import Task, task_named
from skipnet.lm.training.settings import ChoiceSettings, StageName, TrainSettings
from skipnet.lm.training.stages import StageResult, lineage, policy_of
from skipnet.lm.training.tunable import tuned_linear, with_tuned_controllers
from skipnet.settings import Precision
from skipnet.transformer.policies import Learned, Policy
from skipnet.transformer.tuning import Tuned

SYSTEM = "skipnet.lm"
SHORTLIST = "shortlist.json"
THRESHOLDS = (0.8, 0.7, 0.5, 0.4, 0.3)
"""The paper's sweep."""
_TRAIN_AGAIN = "run its train command again"


@dataclass(frozen=True)
class TrainedRun:
    """A run of `train`, from which each finished stage's model can be loaded."""

    directory: RunDirectory
    base: str
    """The pretrained model, which the run does not hold."""

    def __post_init__(self) -> None:
        manifest = self.directory.path / MANIFEST
        check_stored(Description, self.directory.description, manifest, "restore it")

    @classmethod
    def open(cls, path: str | Path, base: str | None = None) -> "TrainedRun":
        """Open a run, finished or not.

        Args:
            path: The run directory.
            base: Where the pretrained model is now, if it has moved.

        Raises:
            UserError: If `path` holds no run of skipnet.lm, or a damaged one.
        """
        directory = RunDirectory.open(path, SYSTEM)
        return cls(directory, base or directory.description["model"])

    @cached_property
    def settings(self) -> TrainSettings:
        description = self.directory.description
        values = description["settings"] | {"model": description["model"]}
        return parse(TrainSettings, values, self.directory.path / MANIFEST)

    @cached_property
    def tasks(self) -> list[Task]:
        manifest = self.directory.path / MANIFEST
        return [parse(Task, task, manifest) for task in self.directory.description["tasks"]]

    @property
    def summary(self) -> Summary | None:
        """The held-out measurements and the choice, once there are any."""
        if (summary := self.directory.summary()) is not None:
            check_stored(Summary, summary, self._summary, f"delete it and {_TRAIN_AGAIN}")
        return cast(Summary | None, summary)

    @property
    def chosen(self) -> Candidate:
        if (summary := self.summary) is None:
            raise UserError(f"{self.directory.path}: is unfinished; {_TRAIN_AGAIN}")
        return summary["chosen"]

    @property
    def choice(self) -> ChoiceSettings:
        return parse(ChoiceSettings, s["choice"] if (s := self.summary) else {}, self._summary)

    def task(self, name: str | None = None) -> Task:
        """One of the run's own, or any built-in task."""
        if name is None and len(self.tasks) > 1:
            names = ", ".join(task.name for task in self.tasks)
            raise UserError(f"{self.directory.path}: was trained on {names}; choose a --task")
        own = (task for task in self.tasks if name in (None, task.name))
        return next(own, None) or task_named(str(name))

    def model(
        self,
        stage: StageName | None = None,
        precision: Precision | None = None,
        whole_head: bool = False,
    ) -> LanguageModel:
        """Load a stage's model, under the skip policy that it trained for.

        Args:
            stage: By default the chosen setting, with its threshold.
            precision: By default the one in which the run chose.
            whole_head: Ignore the run's shortlist.

        Raises:
            UserError: If the stage has not finished, or the base model is another one.
        """
        threshold, choice = None, self.choice
        if stage is None:
            stage, threshold = self.chosen["stage"], self.chosen["threshold"]
        model = self.load(stage, precision or choice.precision, choice.shortlist and not whole_head)
        if self.draft.summary():
            model = model.with_draft_head(self.draft)
        return model if threshold is None else model.using(Learned(threshold))

    def load(self, stage: StageName, precision: Precision, shortlist: bool) -> LanguageModel:
        """Like `model`, but with nothing taken from the run's choice."""
        same_model(self.base, self.directory)
        tuned = self.tuned(stage)
        make_linear = partial(tuned_linear, tuned, self.settings.tuning, precision)
        files = [self.stage(name).weights for name in lineage(self.settings, stage)]
        model = LanguageModel.load(self.base, precision, make_linear=make_linear, tuned_files=files)
        decoder = with_tuned_controllers(model.engine.decoder, tuned, self.settings.bottleneck)
        engine = Engine(decoder, model.engine.mesh, precision)
        if shortlist and (tokens := self.shortlist(stage, engine.architecture.vocabulary)):
            engine = engine.restricted_to(tokens)
        return replace(model, engine=engine, policy=self.policy(stage))

    def policy(self, stage: StageName) -> Policy:
        """The skip policy that a stage trained for."""
        result = self.finished(stage) or {}
        return policy_of(stage, self.settings, result.get("skipped_layers", ()))

    def prompt(self, model: LanguageModel, text: str, task: str | None = None) -> Prompt:
        """`text` inside the template of `task` (by default the run's own), encoded for `model`."""
        if not text.strip():
            raise UserError("the prompt is empty; give some text")
        chosen = self.task(task)
        raw = chosen.is_raw(self.settings.chat)
        return model.encode(chosen.around(text.strip()), raw=raw, instruction=chosen.instruction)

    def stage(self, name: StageName) -> RunDirectory:
        return self.directory.stage(name)

    @property
    def draft(self) -> RunDirectory:
        """Of the chosen model's draft head, which the run's other models use too."""
        return self.directory.stage("draft")

    def finished(self, name: StageName) -> StageResult | None:
        """The stage's result, if it has one."""
        stage = self.stage(name)
        if (result := stage.summary()) and stage.best_record() is None:
            raise UserError(
                f"{stage.path}: has lost its weights; restore them, or delete this folder and "
                f"{_TRAIN_AGAIN}"
            )
        return cast(StageResult | None, result)

    def tuned(self, name: StageName | None) -> Tuned:
        """What the stage and its parents trained."""
        arrays: Tuned = {}
        for stage in lineage(self.settings, name):
            if self.finished(stage) is None:
                raise UserError(
                    f"{self.directory.path}: stage {stage} has not finished; "
                    f"train it with --stages {stage}"
                )
            arrays |= self.stage(stage).best_arrays()
        return arrays

    @on_leader
    def save_shortlist(self, tokens: Sequence[int]) -> None:
        write_json(self._shortlist, {"tokens": tokens})

    def shortlist(self, stage: StageName, vocabulary: int) -> list[int] | None:
        """The tokens that a stage's model may write under a shortlist. The baseline has none."""
        if stage == "dense":
            return None
        if not (path := self._shortlist).exists():
            raise UserError(f"{path}: missing; {_TRAIN_AGAIN}")
        check_stored(ShortlistFile, stored := read_json(path, _TRAIN_AGAIN), path, _TRAIN_AGAIN)
        if max(stored["tokens"]) >= vocabulary:
            raise UserError(f"{path}: damaged (a token is not the model's); {_TRAIN_AGAIN}")
        return stored["tokens"]

    @property
    def _shortlist(self) -> Path:
        return self.directory.path / SHORTLIST

    @property
    def _summary(self) -> Path:
        return self.directory.path / "summary.json"
