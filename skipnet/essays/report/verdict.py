"""Whether a scorer can be used, by the usual thresholds for automated scoring."""

from collections.abc import Iterator

from skipnet.essays.results import ColumnReport, Verdict

LEAST_QWK, MOST_BELOW_RATERS, MOST_SMD, MOST_SUBGROUP_SMD = 0.70, 0.10, 0.15, 0.10
FEWEST_TO_JUDGE = 20
"""Essays of a prompt or of a subgroup."""


def verdict_of(report: ColumnReport) -> Verdict:
    """A fault in the mean over prompts rules a scorer out. Any other calls for care."""
    faults, doubts = list(_faults(report)), list(_doubts(report))
    if faults:
        return Verdict(decision="do not use", findings=faults)
    if doubts:
        return Verdict(decision="use with care", findings=doubts)
    passed = f"Its agreement with people's scores (QWK {report['qwk']:.2f}) passes every check."
    return Verdict(decision="fit to use", findings=[passed])


def in_words(verdict: Verdict) -> str:
    return " ".join([f"Verdict: {verdict['decision']}.", *verdict["findings"]])


def _faults(report: ColumnReport) -> Iterator[str]:
    qwk, raters, by_length = report["qwk"], report["human_qwk"], report["length_only_qwk"]
    if qwk < LEAST_QWK:
        yield f"Its agreement with people's scores (QWK {qwk:.3f}) is under {LEAST_QWK:.2f}."
    if raters is not None and raters - qwk > MOST_BELOW_RATERS:
        yield f"It is more than {MOST_BELOW_RATERS:.2f} behind two people (QWK {raters:.3f})."
    if by_length is not None and qwk <= by_length:
        yield f"It does no better than counting words (QWK {by_length:.3f})."


def _doubts(report: ColumnReport) -> Iterator[str]:
    if report["essays"] < FEWEST_TO_JUDGE:
        yield f"It was checked on only {report['essays']} essays."
    elif (least := report["qwk_interval"][0]) < LEAST_QWK:
        yield f"On so few essays, its QWK of {report['qwk']:.2f} could really be {least:.2f}."
    for name, prompt in report["prompts"].items():
        where = f"On prompt {name[:40]}, it" if len(report["prompts"]) > 1 else "It"
        if prompt["essays"] >= FEWEST_TO_JUDGE:
            raters = prompt["human_qwk"] or 0
            if prompt["qwk"] < (needed := max(LEAST_QWK, raters - MOST_BELOW_RATERS)):
                yield f"{where} reaches a QWK of {prompt['qwk']:.3f}, and needs {needed:.3f}."
            if abs(smd := prompt["smd"] or 0) > MOST_SMD:
                yield f"{where} marks {_biased(smd)}."
    for column, groups in report["subgroups"].items():
        for name, group in groups.items():
            if group["essays"] >= FEWEST_TO_JUDGE and abs(group["smd"]) > MOST_SUBGROUP_SMD:
                yield f"Where {column} is {name[:40]}, it marks {_biased(group['smd'])}."


def _biased(smd: float) -> str:
    return f"{'higher' if smd > 0 else 'lower'} than people, by {abs(smd):.2f} standard deviations"
