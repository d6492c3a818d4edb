"""Reads a CSV file into a table, in three steps."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workbench._checks import flag
from workbench._data.csv.columns import read_columns
from workbench._data.csv.rows import find_rows
from workbench._data.csv.text import BLANKS, read_text
from workbench._data.limits import existing_file
from workbench._data.tables.table import Table, frame_table


@dataclass(frozen=True)
class CsvReader:
    """The options of `Dataset.from_csv`, which hold for its validation and test files too."""

    target: str | int
    drop: Sequence[str | int]
    header: bool | None
    sep: str | None
    decimal: str | None
    encoding: str | None

    def __post_init__(self) -> None:
        if self.header is not None:
            object.__setattr__(self, "header", flag("header", self.header))
        if self.sep == r"\s+":  # as pandas spells it
            object.__setattr__(self, "sep", BLANKS)
        sep = self.sep
        if sep is not None and not (isinstance(sep, str) and len(sep) == 1 and sep.isascii() and sep not in '"\r\n\0'):
            raise ValueError(f"sep ({sep!r}) must be one ASCII character, such as ',', ';' or '\\t'")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal ({self.decimal!r}) must be '.' or ','")

    def read_other(self, other: Any, role: str) -> Table:
        """A validation or test table, from a path or a DataFrame."""
        return self.read(other) if isinstance(other, str | os.PathLike) else frame_table(other, role)

    def read(self, path: str | os.PathLike[str]) -> Table:
        file = existing_file(path)
        text = read_text(file, self.encoding)
        rows = find_rows(text, file.name, self.target, self.sep, self.header)
        return read_columns(rows, self.drop, self.decimal)
