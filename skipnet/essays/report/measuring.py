"""A scorer beside people's scores: the figures of a report."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from runkit.errors import UserError
from skipnet.essays.agreement import agreement, pools, qwk
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale, sorted_prompts
from skipnet.essays.results import Baseline, ColumnReport, PromptReport, Report, SubgroupReport
from skipnet.essays.scorer import Scorer, Scores
from skipnet.essays.settings import ScoredColumns
from skipnet.intervals import interval, resampled

_AVERAGED = ("qwk", "exact", "adjacent", "pearson", "smd", "human_qwk", "length_only_qwk")


class _PromptScores(NamedTuple):
    """The essays of one prompt that have a score in one column."""

    scale: Scale
    rows: np.ndarray
    human: np.ndarray
    model: np.ndarray
    by_length: np.ndarray
    """NaN for a prompt that the run has not seen."""
    by_mean: np.ndarray

    @classmethod
    def of(cls, scale: Scale, baseline: Baseline | None, essays: Essays, scores: Scores) -> Self:
        rows = scale.scored(essays)
        human, model = (x[rows, scale.column] for x in (essays.scores, scores.provisional))
        lengthwise, mean = human * np.nan, human.mean()
        if baseline:
            levels = np.searchsorted(baseline["words"], scores.words[rows])
            lengthwise, mean = np.take(baseline["levels"], levels), baseline["mean"]
        return cls(scale, rows, human, model, lengthwise, scale.nearest(np.full(len(rows), mean)))

    @classmethod
    def joined(cls, parts: Sequence["_PromptScores"]) -> "_PromptScores":
        scales, *arrays = zip(*parts, strict=True)
        return cls(min(scales, key=lambda scale: scale.step), *map(np.concatenate, arrays))


def measure(scorer: Scorer, essays: Essays, columns: ScoredColumns, left_out: dict) -> Report:
    """The report. Flagged essays count, by provisional score: leaving them out would flatter."""
    scores = scorer.score_essays(essays, columns.score_range)
    baselines = dict(zip(scorer.scales, scorer.record["baselines"], strict=True))
    reports = {}
    for column, name in enumerate(columns.score_column):
        parts = [
            _PromptScores.of(scale, baselines.get(scale), essays, scores)
            for scale in scores.scales
            if scale.column == column and len(scale.scored(essays))
        ]
        if parts:
            reports[name] = _of_column(parts, essays, scores)
        elif column == 0:
            raise UserError(f"no essay can be compared in {name}; name another --score-column")
    (headline, first), *traits = reports.items()
    return {
        **first,
        "column": headline,
        "traits": dict(traits),
        "flagged": float(np.mean(scores.reasons != "")),
        "review_reasons": scores.flags,
        "left_out": left_out,
        "setting": scorer.setting,
        "validation": scorer.record["candidates"],
    }


def _of_column(parts: list[_PromptScores], essays: Essays, scores: Scores) -> ColumnReport:
    samples = [resampled(qwk, s.human, s.model, seed=n) for n, s in enumerate(parts)]
    own = [_of_prompt(s, essays, scores, x) for s, x in zip(parts, samples, strict=True)]
    members, weights = pools([s.scale.rubric for s in parts], [len(s.rows) for s in parts])
    terms: list[Any] = [own[first] for first, *_ in members]
    draws = [samples[first] for first, *_ in members]
    for term, places in enumerate(members):
        if len(places) > 1:
            pool = _PromptScores.joined([parts[place] for place in places])
            draws[term] = resampled(qwk, pool.human, pool.model, seed=places[0])
            terms[term] = _of_prompt(pool, essays, scores, draws[term])
    whole = _PromptScores.joined(parts)
    means: Any = {key: _mean([term[key] for term in terms], weights) for key in _AVERAGED}
    return means | {
        "qwk_interval": interval(np.average(draws, axis=0, weights=weights)),
        "essays": len(whole.rows),
        "pooled_qwk": float(qwk(whole.human, whole.model)),
        "pooled_qwk_of_prompt_means": float(qwk(whole.human, whole.by_mean)),
        "prompts": {s.scale.prompt: figures for s, figures in zip(parts, own, strict=True)},
        "pooled_prompts": [parts[i].scale.prompt for m in members if len(m) > 1 for i in m],
        "subgroups": {name: _by_group(parts, groups) for name, groups in essays.groups.items()},
    }


def _of_prompt(part: _PromptScores, essays: Essays, scores: Scores, draws: Any) -> PromptReport:
    scale, rows, human, model, lengthwise, _ = part
    seen = not np.isnan(lengthwise).any()
    raters = essays.raters[rows, scale.column]
    raters = raters[~np.isnan(raters).any(1)]
    between = agreement(raters[:, 0], raters[:, 1], scale.step) if len(raters) else None
    pairs, counts = np.unique(np.stack([human, model], 1), axis=0, return_counts=True)
    return {
        **agreement(human, model, scale.step),
        "qwk_interval": interval(draws),
        "scale": {"low": scale.low, "high": scale.high, "step": scale.step},
        "seen_in_training": seen,
        "grades": list(essays.grades_of(scale.column)),
        "off_scale": int((~scale.holds(human)).sum()),
        "between_raters": between,
        "human_qwk": between["qwk"] if between else None,
        "length_only_qwk": float(qwk(human, lengthwise)) if seen else None,
        "flagged": float(np.mean(scores.reasons[rows] != "")),
        "confusion": [[*pair, n] for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)],
    }


def _by_group(parts: list[_PromptScores], groups: np.ndarray) -> dict[str, SubgroupReport]:
    """Gaps are in each prompt's human standard deviations, so that prompts can be pooled."""
    gaps = np.concatenate([(s.model - s.human) / (s.human.std() or s.scale.step) for s in parts])
    groups = groups[np.concatenate([part.rows for part in parts])]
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
    defined = np.ma.masked_invalid(np.array(values, float))
    return float(np.ma.average(defined, weights=weights)) if defined.count() else None
