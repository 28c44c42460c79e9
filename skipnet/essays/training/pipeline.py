"""From a table of scored essays to a run: a scorer, and its report on essays that it never saw."""

import hashlib
import time
from pathlib import Path

import numpy as np

from runkit import settings as recipes
from runkit.console import say
from runkit.devices import data_mesh
from runkit.errors import UserError
from runkit.hosts import on_leader, together
from runkit.rundir import Record, RunDirectory
from runkit.settings import as_plain, checked
from skipnet.essays.data.reading import Essays, read_essays
from skipnet.essays.data.scales import Scale, parse_ranges, scales_of
from skipnet.essays.data.splits import Split, listed_split, random_split
from skipnet.essays.model.reader import Reader
from skipnet.essays.report.measuring import measure
from skipnet.essays.report.page import write_report
from skipnet.essays.scorer import SYSTEM, Scorer
from skipnet.essays.settings import TrainSettings
from skipnet.essays.training.fitting import Fitting
from skipnet.hub import model_folder, model_record


def load_recipe(path: str | Path) -> TrainSettings:
    return recipes.load_recipe(TrainSettings, path)


@together()
def train(
    settings: TrainSettings, data: str | Path, out: str | Path, folds: str | Path | None = None
) -> Record:
    """`folds` holds the lists for `settings.fold`. By default it is folds/ beside `data`."""
    began = time.perf_counter()
    settings, data, out = checked(settings), Path(data).expanduser(), Path(out).expanduser()
    table, essays, columns = read_essays(data, settings)
    scales = scales_of(essays, columns.score_column, parse_ranges(settings.score_range))
    if settings.fold is None and folds is None:
        split = random_split(essays, settings.seed)
    else:
        folder = Path(folds or data.parent / "folds")
        split = listed_split(table, settings.id_column, folder, settings.fold or 0)
    split, left_out = _usable(essays, split, scales)
    reader = Reader.open(model_folder(settings.model), settings, data_mesh())

    plain = as_plain(settings)
    description = model_record(plain.pop("model")) | {"settings": plain}
    description["data_fingerprint"] = _fingerprint(essays, split)

    @on_leader
    def reported() -> Record:
        say(f"scoring {len(split.test):,} test essays")
        report = measure(Scorer.load(out), essays.take(split.test), columns, left_out)
        report["split"] = {part: len(rows) for part, rows in split._asdict().items()}
        write_report(report, out / "report.html")
        return report | {"minutes": (time.perf_counter() - began) / 60}

    with RunDirectory.claim(out, SYSTEM, description) as run:
        if run.best_record() is None:
            Fitting(reader, essays, scales, split, run).save_scorer({"columns": as_plain(columns)})
        if (summary := run.summary()) is None:
            run.finish(summary := reported())
    return summary | {"run": str(out), "page": str(out / "report.html")}


def _usable(essays: Essays, split: Split, scales: list[Scale]) -> tuple[Split, Record]:
    """Without the rows that have no score, and with an account of all that is left out."""
    unscored = np.isnan(essays.scores).all(1)
    unlisted = ~np.isin(np.arange(len(essays)), np.concatenate(split)) & ~unscored
    left_out = essays.left_out({"have no score": unscored, "are in no list of the fold": unlisted})
    split = Split(*(rows[~unscored[rows]] for rows in split))
    train = essays.take(split.train)
    for scale in scales:
        if len(scale.scored(train)) < 2:
            raise UserError(
                f"prompt {scale.prompt[:40]!r} has under two essays to train on; add more"
            )
    if not all(map(len, split)):
        raise UserError("a part of the split has no essays; check --id-column and --folds")
    return split, left_out


def _fingerprint(essays: Essays, split: Split) -> str:
    parts = [essays.digests(), essays.scores, essays.prompts.astype(str), *split]
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]
