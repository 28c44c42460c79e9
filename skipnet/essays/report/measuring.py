"""A scorer beside people's scores: the figures of a report."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from runkit.errors import UserError
from runkit.rundir import Record
from skipnet.essays.agreement import agreement, qwk
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale, sorted_prompts
from skipnet.essays.report.baselines import by_length
from skipnet.essays.scorer import Scorer, Scores
from skipnet.essays.settings import ScoredColumns
from skipnet.intervals import interval, resampled

_AVERAGED = ("qwk", "exact", "adjacent", "pearson", "smd", "human_qwk", "length_only_qwk")


class _Sitting(NamedTuple):
    """The essays of one prompt that have a score in one column."""

    scale: Scale
    baseline: Record | None
    rows: np.ndarray
    human: np.ndarray
    model: np.ndarray


def measure(scorer: Scorer, essays: Essays, columns: ScoredColumns, left_out: Record) -> Record:
    """Flagged essays count, with their provisional scores: leaving them out would flatter."""
    scores = scorer.score_essays(essays, columns.score_range)
    baselines = dict(zip(scorer.scales, scorer.record["baselines"], strict=True))
    reports = {}
    for column, name in enumerate(columns.score_column):
        sittings = [
            _Sitting(scale, baselines.get(scale), rows, *(x[rows, column] for x in both))
            for both in [(essays.scores, scores.provisional)]
            for scale in scores.scales
            if scale.column == column and len(rows := scale.scored(essays))
        ]
        if sittings:
            reports[name] = _of_column(sittings, essays, scores)
        elif column == 0:
            raise UserError(f"no essay can be compared in {name}; name another --score-column")
    (headline, first), *traits = reports.items()
    return first | {
        "column": headline,
        "traits": dict(traits),
        "flagged": float(np.mean(scores.reasons != "")),
        "review_reasons": dict(Counter(filter(None, scores.reasons.tolist()))),
        "left_out": left_out,
        "setting": scorer.setting,
        "validation": scorer.record["candidates"],
    }


def _of_column(sittings: list[_Sitting], essays: Essays, scores: Scores) -> Record:
    samples = np.array([resampled(qwk, s.human, s.model, seed=n) for n, s in enumerate(sittings)])
    prompts: dict[str, Record] = {
        sitting.scale.prompt: _of_prompt(sitting, essays, scores) | {"qwk_interval": interval(own)}
        for sitting, own in zip(sittings, samples, strict=True)
    }
    human, model = (np.concatenate(x) for x in zip(*(s[-2:] for s in sittings), strict=True))
    means = [s.baseline["mean"] if s.baseline else s.human.mean() for s in sittings]
    guesses = [
        s.scale.nearest(np.full(len(s.rows), mean)) for s, mean in zip(sittings, means, strict=True)
    ]
    return {key: _mean(prompt[key] for prompt in prompts.values()) for key in _AVERAGED} | {
        "qwk_interval": interval(samples.mean(0)),
        "essays": len(human),
        "pooled_qwk": float(qwk(human, model)),
        "pooled_qwk_of_prompt_means": float(qwk(human, np.concatenate(guesses))),
        "prompts": prompts,
        "subgroups": {name: _by_group(sittings, groups) for name, groups in essays.groups.items()},
    }


def _of_prompt(sitting: _Sitting, essays: Essays, scores: Scores) -> Record:
    scale, baseline, rows, human, model = sitting
    raters = essays.raters[rows, scale.column]
    raters = raters[~np.isnan(raters).any(1)]
    between = agreement(raters[:, 0], raters[:, 1], scale.step) if len(raters) else None
    pairs, counts = np.unique(np.stack([human, model], 1), axis=0, return_counts=True)
    return agreement(human, model, scale.step) | {
        "scale": {"low": scale.low, "high": scale.high, "step": scale.step},
        "seen_in_training": baseline is not None,
        "off_scale": int((abs(scale.nearest(human) - human) > 1e-3).sum()),
        "between_raters": between,
        "human_qwk": between and between["qwk"],
        "length_only_qwk": baseline and float(qwk(human, by_length(baseline, scores.words[rows]))),
        "flagged": float(np.mean(scores.reasons[rows] != "")),
        "confusion": [[*pair, n] for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)],
    }


def _by_group(sittings: list[_Sitting], groups: np.ndarray) -> Record:
    """Gaps are in each prompt's human standard deviations, so that prompts can be pooled."""
    gaps = np.concatenate([(s.model - s.human) / (s.human.std() or s.scale.step) for s in sittings])
    groups = groups[np.concatenate([sitting.rows for sitting in sittings])]
    return {
        group: {
            "essays": len(own),
            "smd": float(own.mean()),
            "smd_interval": interval(resampled(np.mean, own)),
            "exact": float(np.mean(abs(own) < 1e-6)),
        }
        for group in sorted_prompts(groups)
        for own in [gaps[groups == group]]
    }


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None
