"""Tables as people save them. docs/tables.md says how they are read."""

from skipnet.tables.reading import (
    JSON_SUFFIXES,
    Row,
    Table,
    column_key,
    load_table,
    plain_label,
    read_records,
    read_table,
    row_of,
)
from skipnet.tables.text_files import read_utf8, read_utf8_or_windows
from skipnet.tables.writing import csv_path, header_with, write_csv

__all__ = [
    "JSON_SUFFIXES",
    "Row",
    "Table",
    "column_key",
    "csv_path",
    "header_with",
    "load_table",
    "plain_label",
    "read_records",
    "read_table",
    "read_utf8",
    "read_utf8_or_windows",
    "row_of",
    "write_csv",
]
