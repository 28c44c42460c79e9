"""From a task and a path to its examples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from runkit.errors import UserError
from skipnet.lm.tasks.conversations import has_messages, read_turns
from skipnet.lm.tasks.parallel import read_parallel
from skipnet.lm.tasks.task import BUILT_IN, CHAT, Example, Task
from skipnet.tables import (
    JSON_SUFFIXES,
    Row,
    Table,
    load_table,
    plain_label,
    read_records,
    read_table,
    row_of,
)

Split = Literal["train", "test"]
MAX_LABELS = 100

_SPLIT_WORDS = {"train": ("train",), "test": ("val", "dev", "test", "tst")}
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx")
_COLA_HEADER = ("source", "label", "mark", "sentence")


def read_examples(task: Task, path: Path, split: Split) -> list[Example]:
    """`split` picks the file where `path` is a folder."""
    if task == CHAT:
        examples = read_turns(_table_file(task, path, split))
    else:
        examples = _examples(task, _rows(task, path, split))
    if not examples:
        raise UserError(f"{path}: holds no examples of {task.name}")
    return examples


def default_task(path: Path, split: Split) -> str:
    """The task when none is named: `chat` for a file of `messages`, and otherwise a `UserError`."""
    files = (
        _split_files(CHAT, path, split)[1] if path.is_dir() else [_table_file(CHAT, path, split)]
    )
    for file in files:
        if file.suffix.lower() in JSON_SUFFIXES:
            _, first = next(read_records(file), ("", None))
            if has_messages(first):
                return CHAT.name
    raise UserError(f"{path}: holds no chat messages; give --task, such as sst2 or multi30k")


def read_unlabelled(task: Task, path: Path, columns: Sequence[str]) -> tuple[Table, list[str]]:
    """A table, and each row's filled template, which is "" if its cells are empty.

    `columns` are the table's names for the template's fields, in order.
    """
    table = load_table(path, [[column] for column in columns], _missing_header(task))
    rows = zip(*map(table.column, columns), strict=True)
    fields = task.columns
    return table, [task.fill(dict(zip(fields, r, strict=True))) if any(r) else "" for r in rows]


def with_labels_of(task: Task, path: Path) -> Task:
    """A user's task is a classification if its training answers are few and repeat."""
    answers = [row.cells[task.answer] for row in _rows(task, path, "train")]
    spellings = {plain_label(answer): answer for answer in reversed(answers) if answer}
    if len(spellings) == 1:
        raise UserError(f"{path}: every {task.answer} is the same; there is nothing to learn")
    if not spellings or len(spellings) > min(MAX_LABELS, len(answers) / 4):
        return task
    return replace(task, metric="accuracy", labels={a: a for _, a in sorted(spellings.items())})


def _examples(task: Task, rows: list[Row]) -> list[Example]:
    words = {plain_label(word): word for word in task.words}
    words |= {plain_label(value): word for value, word in task.labels.items()}
    examples = []
    for where, cells in rows:
        answer = cells[task.answer]
        if not answer or not any(cells[column] for column in task.columns):
            empty = task.answer if not answer else task.columns[0]
            raise UserError(f"{where}: {empty} is empty; fill it in or remove the row")
        if words and plain_label(answer) not in words:
            known = ", ".join(task.labels)
            raise UserError(f"{where}: {task.answer} is {answer[:40]!r}, not one of {known}")
        examples.append(Example(task.fill(cells), words[plain_label(answer)] if words else answer))
    return examples


def _rows(task: Task, path: Path, split: Split) -> list[Row]:
    if task.languages:
        return read_parallel(path, task.languages, _SPLIT_WORDS[split])
    file, columns = _table_file(task, path, split), [*task.columns, task.answer]
    is_json = "json" in file.suffix.lower()
    if is_json and task == BUILT_IN["instructions"]:
        return [row for record in read_records(file) for row in _instruction_rows(*record)]
    if is_json and task == BUILT_IN["qnli"]:
        renamed = {"text_a": "question", "text_b": "sentence"}
        return [row_of(where, _renamed(r, renamed), columns) for where, r in read_records(file)]
    return read_table(file, columns, _missing_header(task))


def _missing_header(task: Task) -> tuple[str, ...]:
    return _COLA_HEADER if task == BUILT_IN["cola"] else ()


def _instruction_rows(where: str, record: Any) -> list[Row]:
    """Alpaca's, Dolly's and Self-Instruct's records."""
    record = _renamed(record, {"response": "output", "context": "input"})
    rows = []
    for instance in record.get("instances", [{}]) if isinstance(record, dict) else [{}]:
        whole = {"input": ""} | record | instance if isinstance(record, dict) else record
        cells = row_of(where, whole, ["instruction", "input", "output"]).cells
        cells["instruction"] = f"{cells['instruction']}\n{cells['input']}".strip()
        rows.append(Row(where, cells))
    return rows


def _renamed(record: Any, names: dict[str, str]) -> Any:
    return {names.get(k, k): v for k, v in record.items()} if isinstance(record, dict) else record


def _table_file(task: Task, path: Path, split: Split) -> Path:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder; check --data")
    if not path.is_dir():
        return path
    folder, files = _split_files(task, path, split)
    if len(files) != 1:
        raise UserError(
            f"{folder}: has {len(files)} files named {' or '.join(_SPLIT_WORDS[split])}; "
            "give the file itself as --data"
        )
    return files[0]


def _split_files(task: Task, path: Path, split: Split) -> tuple[Path, list[Path]]:
    # GLUE's folder holds one folder for each task.
    named = [entry for entry in path.iterdir() if entry.name.lower().replace("-", "") == task.name]
    folder = next(filter(Path.is_dir, named), path)
    tables = sorted(file for file in folder.iterdir() if file.suffix.lower() in _TABLES)
    by_word = ([f for f in tables if f.name.lower().startswith(w)] for w in _SPLIT_WORDS[split])
    return folder, next(filter(None, by_word), [])
