"""Picks the fastest setting whose held-out score is within the user's tolerance."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

from runkit.cli.console import say
from skipnet.intervals import paired_interval
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.evaluation import EvalSet, Evaluation
from skipnet.lm.runs.stored import Candidate
from skipnet.lm.runs.trained import THRESHOLDS, TrainedRun
from skipnet.lm.tasks.metrics import score_of
from skipnet.lm.training.corpus import Examples
from skipnet.lm.training.settings import ChoiceSettings, StageName
from skipnet.transformer.policies import Learned

CANDIDATE_STAGES: tuple[StageName, ...] = (
    "dense",
    "pruned",
    "joint",
    "static",
    "static_pretrained",
)
DOUBT = 3.0
"""The points by which a loss's interval may reach past the tolerance. An interval from a few
hundred examples is about this wide on each side, so none could lie wholly within one point."""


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
    dense: list[Evaluation] = []
    for stage, threshold, model in candidate_models(run, choice):
        if not candidates:
            sets = [EvalSet.of(*task, model, run.settings.chat, choice.voting) for task in tasks]
        evaluations = [eval_set.evaluate(model, choice.batch_size) for eval_set in sets]
        dense = dense or evaluations
        results = [evaluation.summary() for evaluation in evaluations]
        seconds = sum(result["seconds"] for result in results)
        candidate = Candidate(
            stage=stage,
            threshold=threshold,
            scores={result["task"]: result["score"] for result in results},
            intervals={
                own.task.name: lead_interval(own, full)
                for own, full in zip(evaluations, dense, strict=True)
            },
            skip_ratio=fmean(result["skip_ratio"] for result in results),
            mask_variance=fmean(result["mask_variance"] for result in results),
            seconds=seconds,
            speed_up=candidates[0]["seconds"] / seconds if candidates else 1.0,
        )
        candidates.append(candidate)
        score = fmean(candidate["scores"].values())
        say(f"held out: {name_of(stage, threshold)} scores {score:.1f}")
    return candidates


def lead_interval(own: Evaluation, other: Evaluation) -> list[float]:
    """The 95% interval of `own`'s score less `other`'s, on the same examples."""
    if own is other:
        return [0, 0]
    score = partial(score_of, own.task)
    low, high = paired_interval(score, own.counts, other.counts)
    # The bootstrap is certain wherever a few rows happen to agree. By the rule of three, 3 in n
    # examples could differ although none of these n did.
    lead, unseen = score(own.counts) - score(other.counts), 300 / len(own.counts)
    return [min(low, lead - unseen), max(high, lead + unseen)]


def objection(candidate: Candidate, dense: Candidate, tolerance: float) -> str | None:
    """Why the candidate cannot stand in for the dense model, if it cannot."""
    for task, score in candidate["scores"].items():
        # A loss of exactly the tolerance must pass, however it rounds.
        if (loss := dense["scores"][task] - score) > tolerance + 1e-9:
            return f"it loses {loss:.1f} points on {task}, past --tolerance {tolerance:g}"
    for task, (low, _) in candidate["intervals"].items():
        if -low > tolerance + DOUBT:
            return f"too few {task} examples are held out to rule out a loss of {-low:.1f} points"
    return None


def fastest_within(candidates: list[Candidate], tolerance: float) -> Candidate:
    """Among those that can stand in for the first, which is the dense model."""
    good = (c for c in candidates if not objection(c, candidates[0], tolerance))
    return min(good, key=lambda candidate: candidate["seconds"])


def name_of(stage: str, threshold: float | None) -> str:
    """A candidate's name in tables."""
    return stage if threshold is None else f"learned {threshold}"
