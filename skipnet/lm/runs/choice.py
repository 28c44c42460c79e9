"""Picks the fastest setting whose held-out score is within the user's tolerance."""

from collections.abc import Iterator

import numpy as np

from runkit.cli.console import say
from runkit.storage.rundir import Record
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.evaluation import EvalSet
from skipnet.lm.runs.trained import THRESHOLDS, TrainedRun
from skipnet.lm.training.corpus import Examples
from skipnet.lm.training.settings import ChoiceSettings, StageName
from skipnet.transformer.policies import Learned

CANDIDATE_STAGES: tuple[StageName, ...] = ("dense", "joint", "static", "static_pretrained")


def settings_of(
    run: TrainedRun, choice: ChoiceSettings, thresholds: tuple[float, ...] = THRESHOLDS
) -> Iterator[tuple[Record, LanguageModel]]:
    """Every way to run the finished stages, dense first. One model is loaded at a time."""
    for stage in filter(run.finished, CANDIDATE_STAGES):
        model = run.load(stage, choice.precision, choice.shortlist)
        if stage == "joint":
            for threshold in thresholds:
                yield {"stage": stage, "threshold": threshold}, model.using(Learned(threshold))
        else:
            yield {"stage": stage, "threshold": None}, model


def measure_candidates(run: TrainedRun, held_out: Examples, choice: ChoiceSettings) -> list[Record]:
    candidates: list[Record] = []
    for setting, model in settings_of(run, choice):
        if not candidates:
            eval_sets = [
                EvalSet.of(task, examples, model, run.settings.chat, choice.voting)
                for task, examples in held_out
            ]
        results = [eval_set.taken_by(model, choice.batch_size).summary() for eval_set in eval_sets]
        candidates.append(
            setting
            | {
                "scores": {result["task"]: result["score"] for result in results},
                "skip_ratio": float(np.mean([result["skip_ratio"] for result in results])),
                "seconds": sum(result["seconds"] for result in results),
            }
        )
        say(f"held out: {name_of(setting)} scores {np.mean([r['score'] for r in results]):.1f}")
    return [c | {"speed_up": candidates[0]["seconds"] / c["seconds"]} for c in candidates]


def fastest_within(candidates: list[Record], tolerance: float) -> Record:
    """The first candidate is the dense model. Every task must be within the tolerance."""
    floors = {
        task: score - tolerance * abs(score) for task, score in candidates[0]["scores"].items()
    }
    good = (c for c in candidates if all(c["scores"][task] >= floors[task] for task in floors))
    return min(good, key=lambda candidate: candidate["seconds"])


def name_of(setting: Record) -> str:
    threshold = setting["threshold"]
    return setting["stage"] if threshold is None else f"learned {threshold}"
