"""Finds the identical and the overlapping rows of a table, before it is encoded."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.splitting.groups import Groups, detect_groups
from workbench._data.tables.encoder import (
    CategoryColumn,
    Column,
    NumberColumn,
    WithheldColumn,
)
from workbench._data.tables.table import Table, find_column


class _ColumnStack:
    """Columns that can be indexed as one matrix, without the memory for one. A missing number equals another."""

    ndim = 2

    def __init__(self, columns: Sequence[NDArray[Any]]) -> None:
        self._columns = columns
        self.shape = len(columns[0]), len(columns)

    def __getitem__(self, key: Any) -> NDArray[np.float64]:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        values = np.stack([column[rows] for column in self._columns[columns]], axis=1, dtype=np.float64)
        values[np.isnan(values)] = np.finfo(np.float64).max
        return values


def detect_table_groups(table: Table, columns: Sequence[Column], rows: NDArray[np.intp] | slice) -> Groups | None:
    """The identical and the overlapping rows, judged by those columns before they are encoded."""
    numbers = [column.name for column in columns if isinstance(column, NumberColumn)]
    names = {
        column.name: find_column(column.name, table.columns, table.source, "the input")
        for column in columns
        if not isinstance(column, WithheldColumn)
    }
    values: list[NDArray[Any]] = [table.numbers(names[name])[rows] for name in numbers]
    values += [table.texts(names[column.name]).codes[rows] for column in columns if isinstance(column, CategoryColumn)]
    series: dict[str, list[int]] = {}
    for position, name in enumerate(numbers):  # Lags have names such as load_1 and load_2.
        series.setdefault(re.sub(r"[\d\W_]+|lag", "", name), []).append(position)
    return detect_groups(_ColumnStack(values), [range(len(numbers)), *series.values()])
