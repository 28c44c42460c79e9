"""The measurements behind a report."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from runkit.cli.console import say
from skipnet.intervals import paired_interval
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.report.results import Comparison, Point, Report, Row
from skipnet.lm.report.shuffling import shuffled_answers, shuffled_losses
from skipnet.lm.runs.choice import candidate_models, name_of
from skipnet.lm.runs.evaluation import EvalSet, Evaluation
from skipnet.lm.runs.trained import THRESHOLDS, TrainedRun
from skipnet.lm.tasks.metrics import score_of
from skipnet.transformer.policies import SkipDecode

SKIPDECODE_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)
OUTER_THRESHOLDS = (0.99, 0.95, 0.1)
"""Beyond the paper's sweep, so that the curve spans the baselines' speeds."""


def measure(run: TrainedRun, eval_set: EvalSet, batch_sizes: Sequence[int]) -> Report:
    """Score and time every setting and baseline of the run."""
    chosen, choice = name_of(run.chosen["stage"], run.chosen["threshold"]), run.choice
    main_size = choice.batch_size if choice.batch_size in batch_sizes else batch_sizes[0]
    rows: list[Row] = []
    evaluations: dict[tuple[str, int], Evaluation] = {}
    paired: dict[str, Comparison] = {}

    def take(name: str, model: LanguageModel, size: int, threshold: float | None = None) -> None:
        found = evaluations[name, size] = eval_set.evaluate(model, size)
        row: Row = {
            "name": name,
            "threshold": threshold,
            "batch_size": size,
            "speed_up": evaluations["dense", size].seconds / found.seconds,
            **_point(found),
            "mask_variance": found.summary()["mask_variance"],
            "seconds": found.seconds,
        }
        rows.append(row)
        say(f"{name}, batch {size}: {row['score']:.1f} at {row['speed_up']:.2f}x")

    for stage, threshold, model in candidate_models(run, choice, THRESHOLDS + OUTER_THRESHOLDS):
        name = name_of(stage, threshold)
        for size in [main_size] if threshold in OUTER_THRESHOLDS else batch_sizes:
            take(name, model, size, threshold)
        most = 1 - 2 / model.engine.architecture.layers
        # SkipDecode reads a prompt whole, so on a classification it is the dense model.
        for share in SKIPDECODE_SHARES if name == "dense" and not eval_set.task.words else ():
            take(f"skipdecode {share}", model.using(SkipDecode(min(share, most))), main_size)
        if name == "learned 0.5":
            own = evaluations.get((name, 1)) or eval_set.evaluate(model, 1)
            shuffled = shuffled_answers(eval_set, model, own)
            losses = shuffled_losses(run, eval_set, model)

    learned = run.finished("joint") is not None
    subject = "learned 0.5" if learned else "pruned"
    main = evaluations[subject, main_size]
    if learned:
        paired["its own masks, shuffled across inputs (batch 1)"] = _compared(own, shuffled)
    for name in ("dense", "pruned", "static", "static_pretrained"):
        if name != subject and (other := evaluations.get((name, main_size))):
            paired[f"{name} (batch {main_size})"] = _compared(main, other)
    of_main_size = [row for row in rows if row["batch_size"] == main_size]
    return {
        "task": eval_set.task.name,
        "metric": eval_set.task.metric,
        "examples": len(eval_set.prompts),
        "majority_score": main.summary().get("majority_score"),
        "precision": choice.precision,
        "batch_size": main_size,
        "voting": eval_set.voting,
        "chosen": chosen,
        "subject": subject,
        "rows": rows,
        "over_thresholds": [_over_thresholds(rows, size) for size in batch_sizes if learned],
        "equal_speed": _at_equal_speed(of_main_size) if learned else [],
        "paired": paired,
        "shuffled_losses": losses if learned else None,
        "skip_rate_by_layer": np.concatenate([a.skipped for a in main.answers]).mean(0).tolist(),
        "reinforce": {
            name: [[record["step"], record["loss"]] for record in run.stage(name).read_log()]
            for name in ("reinforce", "reinforce_plain")
        },
    }


def _point(evaluation: Evaluation) -> Point:
    summary = evaluation.summary()
    return {"score": summary["score"], "skip_ratio": summary["skip_ratio"]}


def _compared(learned: Evaluation, other: Evaluation) -> Comparison:
    interval = paired_interval(partial(score_of, learned.task), learned.counts, other.counts)
    return {"learned": _point(learned), "other": _point(other), "interval": interval}


def _over_thresholds(rows: list[Row], size: int) -> dict[str, float]:
    of_size = [row for row in rows if row["batch_size"] == size]
    scores = [row["score"] for row in of_size if row["threshold"] in THRESHOLDS]
    average, best = float(np.mean(scores)), max(scores)
    return {"batch_size": size, "dense": of_size[0]["score"], "average": average, "best": best}


def _at_equal_speed(rows: list[Row]) -> list[Row]:
    """Each baseline, with the learned score interpolated at its speed; None beyond the sweep."""
    curve = sorted((row["speed_up"], row["score"]) for row in rows if row["threshold"] is not None)
    speeds, scores = zip(*curve, strict=True)

    def learned_at(speed: float) -> float | None:
        return float(np.interp(speed, speeds, scores)) if speeds[0] <= speed <= speeds[-1] else None

    baselines = [row for row in rows if row["threshold"] is None]
    return [{**row, "learned_score": learned_at(row["speed_up"])} for row in baselines]
