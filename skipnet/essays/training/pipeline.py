"""From a table of scored essays to a run: a scorer, and its report on essays that it never saw."""

import hashlib
import json
import time
from pathlib import Path

import numpy as np

from runkit import settings as recipes
from runkit.cli.console import say
from runkit.distributed.devices import data_mesh
from runkit.distributed.hosts import on_leader, together
from runkit.errors import UserError
from runkit.settings import as_plain, checked
from runkit.storage.files import local_path
from runkit.storage.rundir import MANIFEST, Record, RunDirectory
from skipnet.essays.data.reading import Essays, read_essays, source_texts
from skipnet.essays.data.scales import Scale, general_scales, parse_ranges, rubric_rows, scales_of
from skipnet.essays.data.splits import Split, listed_split, random_split
from skipnet.essays.model.reader import Reader
from skipnet.essays.report.measuring import measure
from skipnet.essays.report.page import write_report
from skipnet.essays.scorer import SYSTEM, Scorer
from skipnet.essays.settings import TrainSettings
from skipnet.essays.training.fitting import Fitting
from skipnet.hub import model_record
from skipnet.transformer.loading.checkpoint import checked_folder


def load_recipe(path: str | Path) -> TrainSettings:
    return recipes.load_recipe(TrainSettings, path)


@together()
def train(
    settings: TrainSettings, data: str | Path, out: str | Path, folds: str | Path | None = None
) -> Record:
    """`folds` holds the lists for `settings.fold`. By default it is folds/ beside `data`."""
    began = time.perf_counter()
    settings, (data, out) = checked(settings), (local_path(x).expanduser() for x in (data, out))
    table, essays, columns = read_essays(data, settings)
    sources = source_texts(table, settings.source_column)
    ranges = parse_ranges(settings.score_range, essays.grades_of(0))
    scales = scales_of(essays, columns.score_column, ranges)
    if settings.fold is None and folds is None:
        split = random_split(essays, settings.seed)
    else:
        folder = local_path(folds or data.parent / "folds")
        split = listed_split(table, settings.id_column, folder, settings.fold or 0)
    split, left_out = _usable(essays, split, scales)
    reader = Reader.open(checked_folder(settings.model, causal=False), settings, data_mesh())

    plain = as_plain(settings)
    description = model_record(plain.pop("model")) | {"settings": plain}
    description["data_fingerprint"] = _fingerprint(essays, split)
    if not _predates_text_fingerprint(out):
        description["text_fingerprint"] = _text_fingerprint(essays, sources)

    @on_leader
    def reported() -> Record:
        say(f"scoring {len(split.test):,} test essays")
        report = measure(Scorer.load(out), essays.take(split.test), columns, left_out)
        report["split"] = {part: len(rows) for part, rows in split._asdict().items()}
        write_report(report, out / "report.html")
        return report | {"minutes": (time.perf_counter() - began) / 60}

    with RunDirectory.claim(out, SYSTEM, description) as run:
        earlier = run.summary()
        if run.best_record() is None:
            earlier, scales = None, scales + general_scales(scales)
            fitting = Fitting(reader, essays, scales, split, sources, run)
            fitting.save_scorer({"columns": as_plain(columns)})
        # Subgroups and raters' scores may have changed since, so a report is never reused.
        summary = reported() | ({"minutes": earlier["minutes"]} if earlier else {})
        run.finish(summary)
    return summary | {"run": str(out), "page": str(out / "report.html")}


def _usable(essays: Essays, split: Split, scales: list[Scale]) -> tuple[Split, Record]:
    """Without the rows that have no score, and with an account of all that is left out."""
    unscored = np.isnan(essays.scores).all(1)
    on_a_scale = np.concatenate([scale.scored(essays) for scale in scales])
    scaleless = ~np.isin(np.arange(len(essays)), on_a_scale)
    unlisted = ~np.isin(np.arange(len(essays)), np.concatenate(split)) & ~scaleless
    left_out = essays.left_out(
        {
            "have no score": unscored,
            "are on a scale that too few essays share": scaleless & ~unscored,
            "are in no list of the fold": unlisted,
        }
    )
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


@on_leader
def _predates_text_fingerprint(out: Path) -> bool:
    """Such a run still opens, and is checked by `_fingerprint` alone."""
    if not (out / MANIFEST).is_file():
        return False
    return "text_fingerprint" not in RunDirectory.open(out, SYSTEM).description


def _text_fingerprint(essays: Essays, sources: list[str]) -> str:
    """What `_fingerprint` overlooks: spacing, letter case, the grades' names and the sources."""
    digest = hashlib.sha256()
    for part in (*essays.texts, essays.grades, sources):
        digest.update(json.dumps(part).encode())
    return digest.hexdigest()[:16]


def _fingerprint(essays: Essays, split: Split) -> str:
    parts = [essays.digests(), essays.scores, essays.prompts.astype(str), *split]
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]
