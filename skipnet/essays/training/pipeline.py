"""From a table of scored essays to a run: a scorer, and its report on essays that it never saw."""

import functools
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runkit import settings as recipes
from runkit.cli.console import say
from runkit.distributed.devices import data_mesh
from runkit.distributed.hosts import on_leader, together
from runkit.errors import UserError
from runkit.settings import as_plain, checked, defaults_of
from runkit.storage.paths import local_path
from runkit.storage.rundir import MANIFEST, RunDirectory
from skipnet.essays.data.reading import Essays, read_essays, source_texts
from skipnet.essays.data.scales import Scale, general_scales, parse_ranges, rubric_rows, scales_of
from skipnet.essays.data.splits import Split, listed_split, random_split
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.report.measuring import cross_validated, measure
from skipnet.essays.report.page import write_report
from skipnet.essays.results import LeftOut, TrainReport
from skipnet.essays.scorer import SYSTEM, Scorer
from skipnet.essays.settings import TrainSettings
from skipnet.essays.training import cross_validation
from skipnet.essays.training.fitting import Fitting
from skipnet.hub import model_record
from skipnet.transformer.loading.checkpoint import checked_folder


def load_recipe(path: str | Path) -> TrainSettings:
    """The settings in the TOML file at `path`. A bad key or value is a `UserError`."""
    return recipes.load_recipe(TrainSettings, path)


@together()
def train(
    settings: TrainSettings, data: str | Path, out: str | Path, folds: str | Path | None = None
) -> TrainReport:
    """Train a scorer, and report on essays that it never saw. The same call resumes a run.

    Args:
        settings: The columns to read, and how to train.
        data: A table of scored essays.
        out: The run directory.
        folds: The folder of id lists for `settings.fold`. By default, folds/ beside `data`.

    Returns:
        The report on essays that were held out, whose headline is `qwk`.

    Raises:
        UserError: If the table or a setting is unusable, or `out` holds another run.
    """
    settings, out = checked(settings), local_path(out)
    table, essays, columns = read_essays(local_path(data), settings)
    sources = source_texts(table, settings.source_column)
    ranges = parse_ranges(settings.score_range, essays.grades_of(0))
    scales = scales_of(essays, columns.score_column, ranges)
    if unlisted := settings.fold is None and folds is None:
        split = random_split(essays, settings.seed)
    else:
        folder = local_path(folds or Path(data).parent / "folds")
        split = listed_split(table, settings.id_column, folder, settings.fold or 0)
    split, left_out = _usable(essays, split, scales)
    if unlisted and _is_cross_validated(settings, essays, scales, out):
        split = Split(np.sort(np.concatenate(split)), split.test[:0], split.test[:0])
        precision = settings.precision or "int8"
        settings = replace(settings, tuning="frozen", skip=0, precision=precision)
    settings = replace(settings, tuning=settings.tuning or "lora")
    scales += general_scales(scales)
    backbone = Backbone.open(checked_folder(settings.model, causal=False), settings, data_mesh())

    plain = as_plain(settings)
    description = model_record(plain.pop("model")) | {"settings": plain}
    description["cross_validated"] = not len(split.test)
    description["data_fingerprint"] = _fingerprint(essays, split)
    description["text_fingerprint"] = texts = _text_fingerprint(essays, sources)
    # A run from before the second fingerprint is checked by the first alone.
    defaults: dict[str, Any] = {"settings": defaults_of(TrainSettings), "text_fingerprint": texts}
    defaults["cross_validated"] = False

    @functools.cache
    @on_leader
    def report() -> Any:
        scorer = Scorer.load(out)
        found: Any
        if len(split.test):
            say(f"scoring {len(split.test):,} test essays")
            found = measure(scorer, essays.take(split.test), columns, left_out)
        else:
            found = cross_validated(scorer, essays, columns, left_out)
            found["learning_curve"] = scorer.record["learning_curve"]
        found["split"] = {part: len(rows) for part, rows in split._asdict().items()}
        write_report(found, out / "report.html")
        return found

    def work() -> Any:
        if run.best_record() is None:  # Or else it stopped while it scored the test essays.
            Fitting(backbone, essays, scales, split, sources, run).save_scorer(as_plain(columns))
        return report()

    with RunDirectory.claim(out, SYSTEM, description, defaults=defaults) as run:
        first = run.once(work, valid=lambda _: run.best_record() is not None)
        # Subgroups and raters' scores may have changed since, so a stored report is never reused.
        run.finish(summary := report() | {"minutes": first.get("minutes") or first["seconds"] / 60})
    return summary | {"run": str(out), "page": str(out / "report.html")}


@on_leader
def _is_cross_validated(s: TrainSettings, essays: Essays, scales: list[Scale], out: Path) -> bool:
    """A stored run goes on as it began."""
    if s.tuning or s.method == "paper":
        return False
    if (out / MANIFEST).is_file():
        return RunDirectory.open(out, SYSTEM).description.get("cross_validated", False)
    return cross_validation.suits(essays, scales, s.seed)


def _usable(essays: Essays, split: Split, scales: list[Scale]) -> tuple[Split, dict[str, LeftOut]]:
    """Without the rows that have no score, and with an account of all that is left out."""
    unscored = np.isnan(essays.scores).all(1)
    on_a_scale = np.concatenate([scale.scored(essays) for scale in scales])
    scaleless = ~np.isin(np.arange(len(essays)), on_a_scale)
    unlisted = ~np.isin(np.arange(len(essays)), np.concatenate(split)) & ~scaleless
    reasons = {
        "have no score": unscored,
        "are on a scale that too few essays share": scaleless & ~unscored,
        "are in no list of the fold": unlisted,
    }
    left_out = essays.left_out(reasons)
    split = Split(*(rows[~scaleless[rows]] for rows in split))
    trained = rubric_rows(essays.take(split.train), scales)
    for scale in scales:
        if len(trained[scale.rubric]) < 2:
            raise UserError(
                f"the scale of prompt {scale.prompt[:40]!r} has under two essays to train on; "
                "add more"
            )
    if not all(map(len, split)):
        raise UserError("a part of the split has no essays; check --id-column and --folds")
    return split, left_out


def _text_fingerprint(essays: Essays, sources: list[str]) -> str:
    """What `_fingerprint` overlooks: spacing, letter case, the grades' names and the sources."""
    digest = hashlib.sha256()
    for part in (*essays.texts, essays.grades, sources):
        digest.update(json.dumps(part).encode())
    return digest.hexdigest()[:16]


def _fingerprint(essays: Essays, split: Split) -> str:
    parts = [essays.digests(), essays.scores, essays.prompts.astype(str), *split]
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]
