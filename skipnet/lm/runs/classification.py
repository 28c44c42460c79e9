"""A table, written back with each row's label."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from runkit.errors import UserError, naming
from runkit.settings import parse
from runkit.storage.paths import local_path
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.labels import Classifier
from skipnet.lm.runs.trained import TrainedRun
from skipnet.lm.settings import DecodeSettings
from skipnet.lm.tasks.reading import read_unlabelled
from skipnet.tables import csv_path, header_with, write_csv

_ADDED_COLUMNS = rb'"predicted_label"(,"probability_[^"]*"("[^"]*")*)+'


class ClassifiedFile(TypedDict):
    out: str
    rows: int
    labels: dict[str, int]
    """How many rows got each label."""
    empty: int
    """How many rows had no text, and so got no label."""


def classify_file(
    model: LanguageModel,
    run: TrainedRun,
    data: str | Path,
    out: str | Path,
    *,
    task: str | None = None,
    columns: Sequence[str] = (),
    batch_size: int = DecodeSettings.batch_size,
) -> ClassifiedFile:
    """Copy a table to a CSV file, with each row's label and every label's probability.

    Args:
        model: One of the run's, such as `run.model()`.
        run: A run that was trained on a classification.
        data: A table with the columns of the task's template.
        out: The CSV file. It may replace only one that this function wrote.
        task: Which one, where the run has several.
        columns: The table's names for the template's fields, in order, if they differ.
        batch_size: How many rows are read together.

    Returns:
        The counts of rows and of labels.

    Raises:
        UserError: If the task is no classification, the table cannot be read, a row is too long
            for the model, or `out` is taken.
    """
    parse(DecodeSettings, {"batch_size": batch_size})
    chosen, data = run.task(task), local_path(data)
    if not chosen.words:
        raise UserError(
            f"{run.directory.path}: task {chosen.name} has no labels; use generate --prompts FILE"
        )
    if columns and len(columns) != len(chosen.columns):
        raise UserError(f"give --column once for each of {', '.join(chosen.columns)}, in order")
    path = csv_path(out, "classify", _ADDED_COLUMNS, data)
    table, texts = read_unlabelled(chosen, data, columns or chosen.columns)
    if not any(texts):
        raise UserError(f"{data}: has no text under its header; add rows to classify")
    spellings = list(chosen.spellings.values())
    added = ["predicted_label", *(f"probability_{label}" for label in spellings)]
    header = header_with(table, added)

    classifier, raw, prompts = Classifier(model, chosen), chosen.is_raw(run.settings.chat), {}
    for index, (where, text) in enumerate(zip(table.wheres, texts, strict=True)):
        if text:
            with naming(where):
                prompts[index] = model.encode(text, raw=raw, instruction=chosen.instruction)
                classifier.check_fits(prompts[index])
    labels = map(classifier.label_of, classifier(list(prompts.values()), batch_size))
    cells = {
        index: [label["label"], *(f"{p:.6f}" for p in label["probabilities"].values())]
        for index, label in zip(prompts, labels, strict=True)
    }
    rows = (own + cells.get(index, [""] * len(added)) for index, own in enumerate(table.rows))
    write_csv(path, [header, *rows])
    counts = Counter(label for label, *_ in cells.values())
    return ClassifiedFile(
        out=str(path),
        rows=len(texts),
        labels={label: counts[label] for label in spellings},
        empty=len(texts) - len(prompts),
    )
