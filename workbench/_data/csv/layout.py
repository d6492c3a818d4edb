"""Finds a CSV file's separator and columns, from its first lines and the name of the target."""

import contextlib
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import fmean
from typing import NamedTuple

from workbench._data.csv.header import first_row, looks_like_data, names_in, row_naming, usual_width
from workbench._data.csv.text import BLANKS, Record, records, with_plain_blanks
from workbench._data.limits import MAX_COLUMNS
from workbench._data.tables.cells import is_number
from workbench._data.tables.names import no_such_column
from workbench._data.tables.table import checked_names

_SEPARATORS = (",", ";", "\t", "|", BLANKS)
_HEAD_BYTES = 1 << 20
_HEAD_RECORDS = 300


@dataclass(frozen=True)
class Layout:
    sep: str
    names: list[str]
    lines_above: int
    """The lines of titles and header."""
    rows: list[Record]
    """The first records of data."""
    width_rule: str
    """What says how many cells a row has, for a message."""


class _Reading(NamedTuple):
    """The file's first records under one separator. The table begins at `head[at]`."""

    sep: str
    head: list[Record]
    at: int

    @property
    def rows(self) -> list[Record]:
        return self.head[self.at :]

    def fit(self, extra_cells: int = 0) -> float:
        """The share of rows that are as wide as the first."""
        first, *others = (len(row.cells) for row in self.rows)
        return (1 + others.count(first + extra_cells)) / len(self.rows)

    def is_regular(self) -> bool:
        usual = usual_width(self.rows)
        return fmean(len(row.cells) == usual for row in self.rows) >= 0.5

    def share_of_numbers(self) -> float:
        return fmean(is_number(cell.strip()) for row in self.rows[:20] for cell in row.cells)


def find_layout(content: bytes, target: object, sep: str | None, header: bool | None, source: str) -> Layout:
    lines = _head(content, source)
    heads = {option: _first_records(lines, option, source) for option in ((sep,) if sep else _SEPARATORS)}
    if header is None:
        starts = {option: row_naming(head, target) for option, head in heads.items()}
        if reading := _best(heads, starts, source, by_numbers=False):
            _refuse_data_as_header(reading, target, source)
            return _with_header(reading, lines, source)
    reading = _best(heads, {option: first_row(head) for option, head in heads.items()}, source, by_numbers=True)
    if reading is None:
        separators = repr(sep) if sep else "commas, semicolons, tabs, bars or spaces"
        raise ValueError(
            f"{source} has no rows of two or more columns, separated by {separators}; "
            "if another character separates them, pass sep="
        )
    if header is None:
        raise _target_not_named(reading, target, source)
    return _with_header(reading, lines, source) if header else _without_header(reading, source)


def _head(content: bytes, source: str) -> bytes:
    lines = content[: content.rfind(b"\n", 0, _HEAD_BYTES) + 1] if len(content) > _HEAD_BYTES else content
    if content and not lines:
        raise ValueError(f"line 1 of {source} is over the limit of 1 MiB; a table has {MAX_COLUMNS:,} columns at most")
    if not lines.strip():
        raise ValueError(f"{source} is empty")
    return lines


def _first_records(lines: bytes, sep: str, source: str) -> list[Record]:
    every = records((with_plain_blanks(lines) if sep == BLANKS else lines).splitlines(keepends=True), sep, source)
    found: list[Record] = []
    # Under a wrong separator any record may be endless. Under the right one, the full read reports it.
    with contextlib.suppress(ValueError):
        found.extend(islice((record for record in every if record.filled), _HEAD_RECORDS))
    if sep == BLANKS:  # np.savetxt puts "# " before its header
        too_wide = usual_width(found) + 1
        found = [
            row._replace(cells=row.cells[1:]) if row.cells[0] == "#" and len(row.cells) == too_wide else row
            for row in found
        ]
    return found


def _best(
    heads: dict[str, list[Record]], starts: dict[str, int | None], source: str, *, by_numbers: bool
) -> _Reading | None:
    """The reading whose rows fit best. Cells often hold spaces, so blanks need a reason to beat another separator."""
    readings = [_Reading(sep, heads[sep], at) for sep, at in starts.items() if at is not None]
    if len(heads) == 1:
        return next(iter(readings), None)
    aligned = next((it for it in readings if it.sep == BLANKS and it.is_regular()), None)
    readings = [it for it in readings if it.sep != BLANKS]
    if by_numbers:  # With no name to go by, a separator counts only if most lines have it.
        readings = [it for it in readings if 2 * sum(len(row.cells) > 1 for row in it.head) > len(it.head)]
    if not readings:
        return aligned
    scores = {it.sep: (max(it.fit(), by_numbers * it.fit(1)), by_numbers and it.share_of_numbers()) for it in readings}
    best, *as_good = (it for it in readings if scores[it.sep] == max(scores.values()))
    if as_good:
        options = " or ".join(repr(it.sep) for it in (best, *as_good))
        raise ValueError(f"{source} could be separated by {options}; pass sep=")
    return aligned if aligned and aligned.fit() == 1 and _is_aligned(best, aligned) else best


def _is_aligned(rival: _Reading, aligned: _Reading) -> bool:
    """Whether the other separator leaves several numbers in one cell, or is a tab that only fills gaps."""

    def holds_numbers(cell: str) -> bool:
        return len(words := cell.split()) > 1 and all(map(is_number, words)) and not is_number(cell.strip())

    if len(rival.rows) > 1 and fmean(any(map(holds_numbers, row.cells)) for row in rival.rows[1:]) > 0.5:
        return True
    places = [tuple(place for place, cell in enumerate(row.cells) if cell.strip()) for row in rival.rows]
    cells = [[row.cells[place].strip() for place in filled] for row, filled in zip(rival.rows, places, strict=True)]
    # Gaps that move about in rows of one length are missing values, unless a header has as few cells.
    only_fills = rival.fit() < 1 or not any(map(is_number, cells[0]))
    return len(set(places)) > 1 and only_fills and cells == [row.cells for row in aligned.rows]


def _refuse_data_as_header(reading: _Reading, target: object, source: str) -> None:
    head, at = reading.head, reading.at
    if looks_like_data(head, at, target):
        first = first_row(head)
        raise _target_not_named(reading._replace(at=at if first is None else min(first, at)), target, source)
    header, above = head[at], head[at - 1] if at else None
    if above and above.filled >= header.filled > 2 and any(is_number(cell.strip()) for cell in above.cells):
        raise ValueError(
            f"line {header.line} of {source} names the target {target!r}, but line {above.line} above it looks "
            "like data; the file must begin with a header that names its columns"
        )


def _target_not_named(reading: _Reading, target: object, source: str) -> ValueError:
    first = reading.rows[0]
    if looks_like_data(reading.head, reading.at, target):
        return ValueError(
            f"target {target!r:.80} is not among the columns of {source}, which seems to have no header: line "
            f"{first.line} looks like data. Pass header=False and the target's position, from 0 to "
            f"{len(first.cells) - 1}; or header=True, if that line does name the columns"
        )
    separator = "spaces" if reading.sep == BLANKS else repr(reading.sep)
    return no_such_column(target, names_in(first), f"{source} (line {first.line}, separated by {separator})", "target")


def _with_header(reading: _Reading, lines: bytes, source: str) -> Layout:
    header, *rows = reading.rows
    names = names_in(header)
    rule = f"the header on line {header.line} names {len(names)} columns"
    if len(names) == len(header.cells) and reading.fit(1) == 1 and _begin_with_names(rows, lines):
        names, rule = ["Unnamed: 0", *names], f"{rule}, and each row begins with a name of its own"
    names = checked_names(names, f"the header on line {header.line} of {source}")
    return Layout(reading.sep, names, header.last_line, rows, rule)


def _begin_with_names(rows: list[Record], lines: bytes) -> bool:
    """As R writes a table: distinct names, which are quoted, or words, or row numbers."""
    names = [row.cells[0].strip() for row in rows]
    if len(set(names)) < max(2, len(rows)) or not any(row.cells[-1].strip() for row in rows):
        return False
    if lines.splitlines()[rows[0].line - 1].startswith(b'"') or not all(map(is_number, names)):
        return True
    return all(map(str.isdecimal, names)) and all(int(before) < int(after) for before, after in pairwise(names))


def _without_header(reading: _Reading, source: str) -> Layout:
    """No line is skipped as a title, since it may as well be a broken row."""
    first = reading.head[0]
    lines_above = first.last_line if reading.sep.join(first.cells).strip() == f"sep={reading.sep}" else 0
    rows = reading.head[bool(lines_above) :]
    usual = usual_width(rows)
    # A separator at the end of each row makes no column.
    width = max(place + 1 for row in rows for place, cell in enumerate(row.cells[:usual]) if cell.strip())
    names = checked_names([str(position) for position in range(width)], source)
    return Layout(reading.sep, names, lines_above, rows, f"most rows have {width}")
