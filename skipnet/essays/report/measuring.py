"""A scorer beside people's scores: the figures of a report."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runkit.errors import UserError
from runkit.storage.rundir import Record
from skipnet.essays.agreement import agreement, pools, qwk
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
    rows: np.ndarray
    human: np.ndarray
    model: np.ndarray
    by_length: np.ndarray
    """NaN for a prompt that the run has not seen."""
    by_mean: np.ndarray

    @classmethod
    def of(
        cls, scale: Scale, baseline: Record | None, essays: Essays, scores: Scores
    ) -> "_Sitting":
        rows = scale.scored(essays)
        human, model = (x[rows, scale.column] for x in (essays.scores, scores.provisional))
        lengthwise = by_length(baseline, scores.words[rows]) if baseline else human * np.nan
        mean = baseline["mean"] if baseline else human.mean()
        return cls(scale, rows, human, model, lengthwise, scale.nearest(np.full(len(rows), mean)))

    @classmethod
    def joined(cls, sittings: Sequence["_Sitting"]) -> "_Sitting":
        scales, *arrays = zip(*sittings, strict=True)
        return cls(min(scales, key=lambda scale: scale.step), *map(np.concatenate, arrays))


def measure(scorer: Scorer, essays: Essays, columns: ScoredColumns, left_out: Record) -> Record:
    """Flagged essays count, with their provisional scores: leaving them out would flatter."""
    scores = scorer.score_essays(essays, columns.score_range)
    baselines = dict(zip(scorer.scales, scorer.record["baselines"], strict=True))
    reports = {}
    for column, name in enumerate(columns.score_column):
        sittings = [
            _Sitting.of(scale, baselines.get(scale), essays, scores)
            for scale in scores.scales
            if scale.column == column and len(scale.scored(essays))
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
    prompts: dict[str, Record] = {}
    samples = [resampled(qwk, s.human, s.model, seed=n) for n, s in enumerate(sittings)]
    for sitting, own in zip(sittings, samples, strict=True):
        figures = _of_prompt(sitting, essays, scores)
        prompts[sitting.scale.prompt] = figures | {"qwk_interval": interval(own)}
    terms, draws = [], []
    members, weights = zip(
        *pools([s.scale.rubric for s in sittings], [len(s.rows) for s in sittings]), strict=True
    )
    for first, *others in members:
        pool = _Sitting.joined([sittings[index] for index in (first, *others)])
        terms.append(_of_prompt(pool, essays, scores))
        draws.append(
            resampled(qwk, pool.human, pool.model, seed=first) if others else samples[first]
        )
    whole = _Sitting.joined(sittings)
    return {key: _mean([term[key] for term in terms], weights) for key in _AVERAGED} | {
        "qwk_interval": interval(np.average(draws, axis=0, weights=weights)),
        "essays": len(whole.rows),
        "pooled_qwk": float(qwk(whole.human, whole.model)),
        "pooled_qwk_of_prompt_means": float(qwk(whole.human, whole.by_mean)),
        "prompts": prompts,
        "pooled_prompts": [sittings[i].scale.prompt for m in members if len(m) > 1 for i in m],
        "subgroups": {name: _by_group(sittings, groups) for name, groups in essays.groups.items()},
    }


def _of_prompt(sitting: _Sitting, essays: Essays, scores: Scores) -> Record:
    scale, rows, human, model, lengthwise, _ = sitting
    seen = not np.isnan(lengthwise).any()
    raters = essays.raters[rows, scale.column]
    raters = raters[~np.isnan(raters).any(1)]
    between = agreement(raters[:, 0], raters[:, 1], scale.step) if len(raters) else None
    pairs, counts = np.unique(np.stack([human, model], 1), axis=0, return_counts=True)
    return agreement(human, model, scale.step) | {
        "scale": {"low": scale.low, "high": scale.high, "step": scale.step},
        "seen_in_training": seen,
        "grades": list(essays.grades_of(scale.column)),
        "off_scale": int((~scale.holds(human)).sum()),
        "between_raters": between,
        "human_qwk": between and between["qwk"],
        "length_only_qwk": float(qwk(human, lengthwise)) if seen else None,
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


def _mean(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    defined = [pair for pair in zip(values, weights, strict=True) if pair[0] is not None]
    if not defined:
        return None
    kept, shares = zip(*defined, strict=True)
    return float(np.average(kept, weights=shares))
