"""Picks the fastest setting whose held-out score is within the user's tolerance."""

from collections.abc import Iterator
from statistics import fmean

from runkit.cli.console import say
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.evaluation import EvalSet
from skipnet.lm.runs.stored import Candidate
from skipnet.lm.runs.trained import THRESHOLDS, TrainedRun
from skipnet.lm.training.corpus import Examples
from skipnet.lm.training.settings import ChoiceSettings, StageName
from skipnet.transformer.policies import Learned

CANDIDATE_STAGES: tuple[StageName, ...] = ("dense", "joint", "static", "static_pretrained")


def candidate_models(
    run: TrainedRun, choice: ChoiceSettings, thresholds: tuple[float, ...] = THRESHOLDS
) -> Iterator[tuple[StageName, float | None, LanguageModel]]:
    """Every way to run the finished stages, dense first. One model is loaded at a time."""
    for stage in filter(run.finished, CANDIDATE_STAGES):
        model = run.load(stage, choice.precision, choice.shortlist)
        for threshold in thresholds if stage == "joint" else [None]:
            yield stage, threshold, model if threshold is None else model.using(Learned(threshold))


def measure_candidates(run: TrainedRun, tasks: Examples, choice: ChoiceSettings) -> list[Candidate]:
    """Score and time each of `candidate_models` on the held-out examples of `tasks`."""
    candidates: list[Candidate] = []
    for stage, threshold, model in candidate_models(run, choice):
        if not candidates:
            sets = [EvalSet.of(*task, model, run.settings.chat, choice.voting) for task in tasks]
        results = [eval_set.evaluate(model, choice.batch_size).summary() for eval_set in sets]
        seconds = sum(result["seconds"] for result in results)
        candidate = Candidate(
            stage=stage,
            threshold=threshold,
            scores={result["task"]: result["score"] for result in results},
            skip_ratio=fmean(result["skip_ratio"] for result in results),
            seconds=seconds,
            speed_up=candidates[0]["seconds"] / seconds if candidates else 1.0,
        )
        candidates.append(candidate)
        score = fmean(candidate["scores"].values())
        say(f"held out: {name_of(stage, threshold)} scores {score:.1f}")
    return candidates


def fastest_within(candidates: list[Candidate], tolerance: float) -> Candidate:
    """No task's score may fall more than `tolerance` points below the first candidate's."""
    # A loss of exactly the tolerance must pass, however it rounds.
    floors = {task: score - tolerance - 1e-9 for task, score in candidates[0]["scores"].items()}
    good = (c for c in candidates if all(c["scores"][task] >= floors[task] for task in floors))
    return min(good, key=lambda candidate: candidate["seconds"])


def name_of(stage: str, threshold: float | None) -> str:
    """A candidate's name in tables."""
    return stage if threshold is None else f"learned {threshold}"
