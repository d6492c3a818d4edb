"""A table's columns, found by name and read as numbers or as text, with errors that point at the row or line."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._data.cells import BOOLEANS, MISSING_NUMBER, decimal_shown_by, mostly_numbers, parse_number, text_of
from workbench._data.limits import MAX_COLUMNS
from workbench._extras import pd
from workbench._forking import cached_property
from workbench._notices import quoted

_SAMPLE_ROWS = 500


class Texts(NamedTuple):
    """A column of text, in which row i holds `values[codes[i]]`. The values are distinct, and an empty cell is ""."""

    codes: NDArray[np.integer[Any]]
    values: list[str]


class NotNumbersError(ValueError):
    """A column that was read as numbers holds something else."""


@dataclass(eq=False)
class Table:
    """Columns by name, all over one integer index, which `locate` turns into a place for a message.

    `decimal` is the decimal mark of numbers held as text, if known. If not it is inferred, and `point_is_usual` says
    whether 1.234, with nothing else to go by, has a decimal point.
    """

    columns: dict[str, pd.Series[Any]]
    source: str
    locate: Callable[[int], str]
    from_file: bool = False
    decimal: str | None = None
    point_is_usual: bool = True
    _parsed: dict[str, NDArray[np.float64]] = field(default_factory=dict, init=False)
    _factorized: dict[str, Texts] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def keep_rows(self, keep: NDArray[np.bool_]) -> Table:
        return self if keep.all() else replace(self, columns={name: self.columns[name][keep] for name in self.columns})

    def without(self, names: Iterable[str]) -> Table:
        unwanted = set(names)
        return replace(self, columns={name: self.columns[name] for name in self.columns if name not in unwanted})

    def is_numeric(self, name: str) -> bool:
        """Whether the column's type is already numbers or booleans."""
        return self.columns[name].dtype.kind in "biuf"

    def sample(self, name: str) -> list[str]:
        """Some cells that are not empty, from all over the column."""
        column = self.columns[name]
        cells = column.iloc[:: len(column) // _SAMPLE_ROWS + 1].dropna()
        return [text_of(cell) for cell in (cells if len(cells) >= 20 else column.dropna().iloc[:_SAMPLE_ROWS])]

    def holds_booleans(self, name: str) -> bool:
        """Whether a column of text says only true and false."""

        def are_booleans(texts: Iterable[str]) -> bool:
            present = {text.casefold() for text in texts if text not in MISSING_NUMBER}
            return bool(present) and present <= BOOLEANS.keys()

        return are_booleans(self.sample(name)) and are_booleans(self.texts(name).values)

    def texts(self, name: str) -> Texts:
        if name not in self._factorized:
            try:
                codes, distinct = _factorized(self.columns[name])
            except TypeError:
                raise TypeError(
                    f"column {name!r} of {self.source} must hold single values, not lists or the like"
                ) from None
            positions: dict[str, int] = {}
            merged = [positions.setdefault(text_of(value), len(positions)) for value in distinct.tolist()]
            if (codes < 0).any():
                merged.append(positions.setdefault("", len(positions)))
            renumbered = np.array(merged, dtype=np.min_scalar_type(len(merged)))[codes]
            self._factorized[name] = Texts(renumbered, list(positions))
        return self._factorized[name]

    def numbers(self, name: str) -> NDArray[np.float64]:
        """The column as numbers, NaN where one is missing."""
        if name not in self._parsed:
            numeric = self.is_numeric(name)
            values = self.columns[name].to_numpy(np.float64, na_value=np.nan) if numeric else self._parse(name)
            largest = float(np.finfo(np.float32).max)
            if (huge := (values > largest) | (values < -largest)).any():
                row = int(huge.argmax())
                raise ValueError(f"{self.place(name, row)} is {values[row]}; numbers must be finite in float32")
            self._parsed[name] = values
        return self._parsed[name]

    def place(self, name: str, row: int) -> str:
        """The line or row and the column of a cell, for a message."""
        return f"{self.locate(int(self.columns[name].index[row]))} of {self.source}, column {name!r},"

    def _place_of(self, name: str, text: str) -> str:
        codes, values = self.texts(name)
        return f"{self.place(name, int((codes == values.index(text)).argmax()))} holds {quoted([text])}"

    def _parse(self, name: str) -> NDArray[np.float64]:
        codes, texts = self.texts(name)
        if self.holds_booleans(name):
            return np.take([BOOLEANS.get(text.casefold(), np.nan) for text in texts], codes).astype(np.float64)
        decimal = self.decimal or self.inferred_decimal
        values = np.full(len(texts), np.nan)
        units = dict[str, str]()
        for position, text in enumerate(texts):
            if text in MISSING_NUMBER:
                continue
            if (number := parse_number(text, decimal)) is None:
                if decimal_shown_by(text):
                    raise ValueError(
                        f"{self._place_of(name, text)}, but the table's decimal mark is {decimal!r}; "
                        "write all numbers one way, or drop the column"
                    )
                raise NotNumbersError(f"{self._place_of(name, text)}, which is not a number")
            values[position] = number.value
            units.setdefault(number.unit, text)
        if len(units) > 1:
            first, second, *_ = units.values()
            raise ValueError(f"{self._place_of(name, second)}, in another unit than {first!r} above; use one unit")
        return np.asarray(values[codes], dtype=np.float64)

    @cached_property
    def inferred_decimal(self) -> str:
        written = [name for name in self.columns if not self.is_numeric(name) and mostly_numbers(self.sample(name))]
        decimal, ambiguous_cell = infer_decimal(
            {name: self.texts(name).values for name in written}, self.point_is_usual
        )
        if ambiguous_cell is not None:
            fix = 'pass decimal="." or decimal=","' if self.from_file else "convert the column to numbers"
            raise ValueError(f"{self._place_of(*ambiguous_cell)}, whose mark may be decimal or for thousands; {fix}")
        return decimal or "."


class TableRows(NamedTuple):
    """Some rows of a table, by position."""

    table: Table
    rows: NDArray[np.int64]

    def take(self, rows: NDArray[np.int64]) -> TableRows:
        return TableRows(self.table, self.rows[rows])


def _factorized(column: pd.Series[Any]) -> tuple[NDArray[np.intp], Any]:
    """The result of `column.factorize()`. A parser reuses a few strings, whose addresses hash ten times as fast."""
    if column.dtype != object:
        return column.factorize()
    cells = column.to_numpy()
    identities, addresses = pd.factorize(np.frombuffer(cells.tobytes(), np.intp))
    examples = np.empty(len(addresses), np.intp)
    examples[identities] = np.arange(len(cells))
    codes, distinct = column.iloc[examples].factorize()
    return codes[identities], distinct


def infer_decimal(
    columns: Mapping[str, Iterable[str]], point_is_usual: bool
) -> tuple[str | None, tuple[str, str] | None]:
    """The decimal mark that most cells show, if any does. If none does, also an ambiguous cell and its column."""
    shown: Counter[str] = Counter()
    ambiguous: dict[str, tuple[str, str]] = {}
    for name, texts in columns.items():
        for text in texts:
            if (mark := decimal_shown_by(text)) == "?":
                ambiguous.setdefault("," if "," in text else ".", (name, text))
            elif mark:
                shown[mark] += 1
    if shown:
        return shown.most_common(1)[0][0], None
    if point_is_usual and ambiguous.keys() == {"."}:
        return ".", None
    return None, ambiguous.get(",") or ambiguous.get(".")


def frame_table(frame: Any, source: str) -> Table:
    """A user's DataFrame as a table, sharing its columns."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"{source} must be a pandas DataFrame, not {type(frame).__name__}")
    names = checked_names([text_of(name) for name in frame.columns], source)
    by_position = frame.reset_index(drop=True)
    columns = {name: column for name, (_, column) in zip(names, by_position.items(), strict=True)}
    return Table(columns, source, partial(_row_label, frame.index))


def _row_label(index: pd.Index[Any], row: int) -> str:
    return f"row {index[row]}"


def checked_names(names: list[str], source: str) -> list[str]:
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"{source} has {len(names):,} columns, over the limit of {MAX_COLUMNS:,}")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{source} has more than one column named {quoted(repeated)}; give each its own name")
    return names


def name_key(name: object) -> str:
    """The key that two spellings of a name share: it ignores spaces, underscores and case."""
    return "".join(text_of(name).replace("_", " ").split()).casefold()


def match_column(wanted: object, names: Collection[str], source: str) -> str | None:
    """The column of exactly that name, else the only one that differs in spaces, underscores or case, else None."""
    if (exact := text_of(wanted)) in names:
        return exact
    key = name_key(wanted)
    alike = [name for name in names if name_key(name) == key]
    if len(alike) > 1:
        raise ValueError(f"{wanted!r} could mean any of the columns {quoted(alike)} of {source}; spell it exactly")
    return alike[0] if alike else None


def find_column(wanted: object, names: Collection[str], source: str, role: str) -> str:
    """The column that `match_column` finds. If there is none, the error lists the columns there are."""
    if (name := match_column(wanted, names, source)) is None:
        raise no_such_column(wanted, names, source, role)
    return name


def no_such_column(wanted: object, names: Collection[str], source: str, role: str) -> ValueError:
    """The error for a missing column, with the nearest name if one is near."""
    near = difflib.get_close_matches(text_of(wanted), list(names), n=1)
    hint = f"; did you mean {near[0]!r}?" if near else ""
    return ValueError(f"{role} {wanted!r:.80} is not among the columns of {source}: {quoted(names, 30)}{hint}")
