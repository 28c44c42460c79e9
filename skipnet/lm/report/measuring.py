"""The measurements behind a report."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from runkit.cli.console import say
from runkit.storage.rundir import Record
from skipnet.intervals import paired_interval
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.report.shuffling import shuffled_answers, shuffled_losses
from skipnet.lm.runs.choice import name_of, settings_of
from skipnet.lm.runs.evaluation import Evaluation, read_exam
from skipnet.lm.runs.trained import THRESHOLDS, TrainedRun
from skipnet.lm.tasks.metrics import score_of
from skipnet.transformer.policies import SkipDecode

SKIPDECODE_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)
OUTER_THRESHOLDS = (0.99, 0.95, 0.1)
"""Beyond the paper's sweep, so that the curve spans the baselines' speeds."""
_KEPT = ("score", "skip_ratio", "mask_variance", "seconds")


def measure(
    run: TrainedRun,
    data: Path,
    task: str | None,
    batch_sizes: Sequence[int],
    examples: int | None,
    voting: bool,
) -> Record:
    run.tuned("joint")
    chosen = name_of(run.chosen)
    choice, eval_set = run.choice, read_exam(run.model("dense"), data, task, run, examples, voting)
    main_size = choice.batch_size if choice.batch_size in batch_sizes else batch_sizes[0]
    rows: list[Record] = []
    evaluations: dict[tuple[str, int], Evaluation] = {}

    def take(name: str, model: LanguageModel, size: int, threshold: float | None = None) -> None:
        evaluations[name, size] = eval_set.taken_by(model, size)
        summary = evaluations[name, size].summary()
        speed_up = evaluations["dense", size].seconds / summary["seconds"]
        rows.append(
            {"name": name, "threshold": threshold, "batch_size": size, "speed_up": speed_up}
        )
        rows[-1] |= {key: summary[key] for key in _KEPT}
        say(f"{name}, batch {size}: {summary['score']:.1f} at {speed_up:.2f}x")

    for setting, model in settings_of(run, choice, THRESHOLDS + OUTER_THRESHOLDS):
        name, threshold = name_of(setting), setting["threshold"]
        for size in [main_size] if threshold in OUTER_THRESHOLDS else batch_sizes:
            take(name, model, size, threshold)
        layers = model.engine.architecture.layers
        # SkipDecode reads a prompt whole, so on a classification it is the dense model.
        for share in SKIPDECODE_SHARES if name == "dense" and not eval_set.task.words else ():
            take(
                f"skipdecode {share}",
                model.using(SkipDecode(min(share, 1 - 2 / layers))),
                main_size,
            )
        if name == "learned 0.5":
            own = evaluations.get((name, 1)) or eval_set.taken_by(model, 1)
            shuffled, losses = (
                shuffled_answers(eval_set, model, own),
                shuffled_losses(run, eval_set, model),
            )

    def against(other: Evaluation, learned: Evaluation) -> Record:
        return {
            "learned": {key: learned.summary()[key] for key in _KEPT[:2]},
            "other": {key: other.summary()[key] for key in _KEPT[:2]},
            "interval": paired_interval(
                partial(score_of, eval_set.task), learned.counts, other.counts
            ),
        }

    paired = {"its own masks, shuffled across inputs (batch 1)": against(shuffled, own)}
    for name in ("dense", "static", "static_pretrained"):
        if other := evaluations.get((name, main_size)):
            paired[f"{name} (batch {main_size})"] = against(
                other, evaluations["learned 0.5", main_size]
            )
    return {
        **{key: own.summary().get(key) for key in ("task", "metric", "examples", "majority_score")},
        "precision": choice.precision,
        "batch_size": main_size,
        "voting": voting,
        "chosen": chosen,
        "rows": rows,
        "over_thresholds": [_over_thresholds(rows, size) for size in batch_sizes],
        "equal_speed": _at_equal_speed([row for row in rows if row["batch_size"] == main_size]),
        "paired": paired,
        "shuffled_losses": losses,
        "skip_rate_by_layer": np.concatenate([a.skipped for a in own.answers]).mean(0).tolist(),
        "reinforce": {
            name: [[record["step"], record["loss"]] for record in run.stage(name).read_log()]
            for name in ("reinforce", "reinforce_plain")
        },
    }


def _over_thresholds(rows: list[Record], size: int) -> Record:
    of_size = [row for row in rows if row["batch_size"] == size]
    scores = [row["score"] for row in of_size if row["threshold"] in THRESHOLDS]
    average, best = float(np.mean(scores)), max(scores)
    return {"batch_size": size, "dense": of_size[0]["score"], "average": average, "best": best}


def _at_equal_speed(rows: list[Record]) -> list[Record]:
    """Each baseline, with the learned score interpolated at its speed; None beyond the sweep."""
    curve = sorted((row["speed_up"], row["score"]) for row in rows if row["threshold"] is not None)
    speeds, scores = zip(*curve, strict=True)

    def learned_at(speed: float) -> float | None:
        return float(np.interp(speed, speeds, scores)) if speeds[0] <= speed <= speeds[-1] else None

    return [
        row | {"learned_score": learned_at(row["speed_up"])}
        for row in rows
        if row["threshold"] is None
    ]
