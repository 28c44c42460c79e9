"""A scorer beside people's scores: the figures of a report."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from runkit.errors import UserError
from skipnet.essays.agreement import agreement, pools, qwk
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale, sorted_prompts
from skipnet.essays.heads.marking import Marks, Scores, review_order
from skipnet.essays.report.baselines import baseline_scores
from skipnet.essays.report.verdict import verdict_of
from skipnet.essays.results import ColumnReport, PromptReport, Report, ReviewPoint, SubgroupReport
from skipnet.essays.scorer import Scorer
from skipnet.essays.settings import ScoredColumns
from skipnet.intervals import interval, resampled

_AVERAGED = (
    "qwk",
    "exact",
    "adjacent",
    "pearson",
    "smd",
    "human_qwk",
    "length_only_qwk",
    "coverage",
)
REVIEWED_SHARES = 0, 0.05, 0.1, 0.2, 0.3, 0.5
RANDOM_ORDERS = 20


class _PromptScores(NamedTuple):
    """The essays of one prompt that have a score in one column."""

    scale: Scale
    rows: np.ndarray
    human: np.ndarray
    model: np.ndarray
    by_length: np.ndarray
    """NaN for a prompt that the run has not seen."""
    by_mean: np.ndarray
    covered: np.ndarray
    """1 where the interval holds the human score, and NaN where there is no interval."""

    @classmethod
    def of(cls, scale: Scale, essays: Essays, scores: Scores, baselines: np.ndarray) -> Self:
        rows, marks = scale.scored(essays), scores.marks
        tables = essays.scores, marks.provisional, marks.low, marks.high, baselines
        human, model, low, high, simple = (x[rows, scale.column] for x in tables)
        mean = scale.nearest(np.nan_to_num(simple[:, 1], nan=human.mean()))
        covered = np.where(np.isnan(low), np.nan, (low <= human) & (human <= high))
        return cls(scale, rows, human, model, simple[:, 0], mean, covered)

    @classmethod
    def joined(cls, parts: Sequence["_PromptScores"]) -> "_PromptScores":
        scales, *arrays = zip(*parts, strict=True)
        return cls(min(scales, key=lambda scale: scale.step), *map(np.concatenate, arrays))


def measure(scorer: Scorer, essays: Essays, columns: ScoredColumns, left_out: dict) -> Report:
    """The report. Flagged essays count, by provisional score: leaving them out would flatter."""
    scores = scorer.score_essays(essays, columns.score_range)
    baselines = dict(zip(scorer.scales, scorer.record["baselines"], strict=True))
    simple = baseline_scores(baselines, essays, scores.words)
    return report_of(scorer, essays, scores, simple, columns, left_out)


def cross_validated(
    scorer: Scorer, essays: Essays, columns: ScoredColumns, left_out: dict
) -> Report:
    """The report on the run's own table, from the scores that training stored."""
    stored, reasons = scorer.part("held_out"), np.array(scorer.record["held_out_reasons"])
    scores = Scores(Marks(*stored["marks"]), reasons, scorer.scales, np.zeros(0))
    essays = essays.take(stored["rows"])
    return report_of(scorer, essays, scores, stored["baselines"], columns, left_out)


def report_of(
    scorer: Scorer,
    essays: Essays,
    scores: Scores,
    baselines: np.ndarray,
    columns: ScoredColumns,
    left_out: dict,
) -> Report:
    reports = {}
    for column, name in enumerate(columns.score_column):
        parts = [
            _PromptScores.of(scale, essays, scores, baselines)
            for scale in scores.scales
            if scale.column == column and len(scale.scored(essays))
        ]
        if parts:
            reports[name] = _of_column(parts, essays, scores)
        elif column == 0:
            raise UserError(f"no essay can be compared in {name}; name another --score-column")
    (headline, first), *traits = reports.items()
    return {
        "verdict": verdict_of(first),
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
        "review": _review_curve(parts, members, weights, scores),
        "pooled_qwk": float(qwk(whole.human, whole.model)),
        "pooled_qwk_of_prompt_means": float(qwk(whole.human, whole.by_mean)),
        "prompts": {s.scale.prompt: figures for s, figures in zip(parts, own, strict=True)},
        "pooled_prompts": [parts[i].scale.prompt for m in members if len(m) > 1 for i in m],
        "subgroups": {name: _by_group(parts, groups) for name, groups in essays.groups.items()},
    }


def _of_prompt(part: _PromptScores, essays: Essays, scores: Scores, draws: Any) -> PromptReport:
    scale, rows, human, model, lengthwise, _, covered = part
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
        "coverage": _mean(covered.tolist(), np.ones(len(rows)).tolist()),
        "flagged": float(np.mean(scores.reasons[rows] != "")),
        "confusion": [[*pair, n] for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)],
    }


def _review_curve(
    parts: list[_PromptScores], members: list, weights: list[float], scores: Scores
) -> list[ReviewPoint]:
    """The mean QWK when a person's score replaces the model's on a share of the essays."""
    uncertainty = scores.marks.uncertainty[:, parts[0].scale.column]
    if np.isnan(uncertainty).all():
        return []
    terms = [_PromptScores.joined([parts[place] for place in places]) for places in members]
    rng = np.random.default_rng(0)
    orders = [review_order(uncertainty, scores.reasons != "")]
    orders += [rng.permutation(len(uncertainty)) for _ in range(RANDOM_ORDERS)]
    turns, curve = np.argsort(orders), []
    for share in REVIEWED_SHARES:
        reviewed = turns < round(share * len(uncertainty))
        own = [qwk(t.human, np.where(reviewed[:, t.rows], t.human, t.model)) for t in terms]
        chosen, *random = np.average(own, axis=0, weights=weights).tolist()
        curve.append(ReviewPoint(share=share, qwk=chosen, random_qwk=float(np.mean(random))))
    return curve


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
