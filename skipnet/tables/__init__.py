"""Tables as people save them. docs/tables.md says how they are read."""

from skipnet.tables.reading import (
    Row,
    Table,
    column_key,
    load_table,
    plain_label,
    read_records,
    read_table,
    row_of,
)
from skipnet.tables.text_files import read_utf8_or_windows

__all__ = [
    "Row",
    "Table",
    "column_key",
    "load_table",
    "plain_label",
    "read_records",
    "read_table",
    "read_utf8_or_windows",
    "row_of",
]
