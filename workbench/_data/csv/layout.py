"""Finds a CSV file's separator and header, from its first lines and the name of the target."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import fmean
from typing import NamedTuple

from workbench._data.cells import MISSING_NUMBER, is_number, mostly_numbers, parse_number, text_of
from workbench._data.csv.text import BLANKS, Record, as_parsed, records
from workbench._data.limits import MAX_COLUMNS
from workbench._data.tables.table import checked_names, name_key, no_such_column

_SEPARATORS = (",", ";", "\t", "|", BLANKS)
_HEAD_BYTES = 1 << 20
_HEAD_RECORDS = 300
_MAX_HEADER_ROW = 100


@dataclass(frozen=True)
class Layout:
    sep: str
    names: list[str]
    lines_above: int
    """The number of lines of titles and header."""
    rows: list[Record]
    """The first records of data."""
    width_rule: str
    """The reason for a row's number of cells, as a phrase for messages."""


class _Candidate(NamedTuple):
    """The file's first records under one separator. The table begins at `head[start]`."""

    sep: str
    head: list[Record]
    start: int

    @property
    def rows(self) -> list[Record]:
        return self.head[self.start :]

    def fit(self, extra_cells: int = 0) -> float:
        """The share of rows that are as wide as the first."""
        first, *others = (len(row.cells) for row in self.rows)
        return (1 + others.count(first + extra_cells)) / len(self.rows)

    def is_regular(self) -> bool:
        usual = _usual_width(self.rows)
        return fmean(len(row.cells) == usual for row in self.rows) >= 0.5

    def splits_most_lines(self) -> bool:
        return 2 * sum(len(row.cells) > 1 for row in self.head) > len(self.head)

    def score(self, by_numbers: bool) -> tuple[float, float]:
        """How well the rows fit, and the share of cells that are numbers. That share counts only `by_numbers`.

        `by_numbers` is for files with no name to go by, whose rows may also begin with a name that the header lacks.
        """
        if not by_numbers:
            return self.fit(), 0.0
        numbers = fmean(is_number(cell.strip()) for row in self.rows[:20] for cell in row.cells)
        return max(self.fit(), self.fit(1)), numbers


def find_layout(content: bytes, target: object, sep: str | None, header: bool | None, source: str) -> Layout:
    lines = _head(content, source)
    heads = {option: _first_records(lines, option, source) for option in ((sep,) if sep else _SEPARATORS)}
    if header is None:
        starts = {option: _row_naming(head, target) for option, head in heads.items()}
        if candidate := _best_candidate(heads, starts, source, by_numbers=False):
            _refuse_data_as_header(candidate, target, source)
            return _with_header(candidate, lines, source)
    candidate = _best_candidate(
        heads, {option: _first_row(head) for option, head in heads.items()}, source, by_numbers=True
    )
    if candidate is None:
        separators = repr(sep) if sep else "commas, semicolons, tabs, bars or spaces"
        raise ValueError(
            f"{source} has no rows of two or more columns, separated by {separators}; "
            "if another character separates them, pass sep="
        )
    if header is None:
        raise _target_not_named(candidate, target, source)
    return _with_header(candidate, lines, source) if header else _without_header(candidate, source)


def _head(content: bytes, source: str) -> bytes:
    lines = content[: content.rfind(b"\n", 0, _HEAD_BYTES) + 1] if len(content) > _HEAD_BYTES else content
    if content and not lines:
        raise ValueError(f"line 1 of {source} is over the limit of 1 MiB; a table has {MAX_COLUMNS:,} columns at most")
    if not lines.strip():
        raise ValueError(f"{source} is empty")
    return lines


def _first_records(lines: bytes, sep: str, source: str) -> list[Record]:
    all_records = records(as_parsed(lines, sep).splitlines(keepends=True), sep, source)
    found: list[Record] = []
    # Under a wrong separator any record may be endless. Under the right one, the full read reports it.
    with contextlib.suppress(ValueError):
        found.extend(islice((record for record in all_records if record.filled), _HEAD_RECORDS))
    if sep == BLANKS:  # np.savetxt puts "# " before its header
        too_wide = _usual_width(found) + 1
        found = [
            row._replace(cells=row.cells[1:]) if row.cells[0] == "#" and len(row.cells) == too_wide else row
            for row in found
        ]
    return found


def _best_candidate(
    heads: dict[str, list[Record]], starts: dict[str, int | None], source: str, *, by_numbers: bool
) -> _Candidate | None:
    """The candidate whose rows fit best. Cells often hold spaces, so blanks need a reason to beat another one."""
    candidates = {sep: _Candidate(sep, heads[sep], start) for sep, start in starts.items() if start is not None}
    if len(heads) == 1:
        return next(iter(candidates.values()), None)
    aligned = candidates.pop(BLANKS, None)
    # With no name to go by, a separator counts only if most lines have it.
    scores = {
        sep: candidate.score(by_numbers)
        for sep, candidate in candidates.items()
        if not by_numbers or candidate.splits_most_lines()
    }
    if not scores:
        return aligned if aligned and aligned.is_regular() else None
    best, *tied = (sep for sep, score in scores.items() if score == max(scores.values()))
    if tied:
        raise ValueError(f"{source} could be separated by {' or '.join(map(repr, (best, *tied)))}; pass sep=")
    if aligned and aligned.is_regular() and aligned.fit() == 1 and _is_aligned(candidates[best], aligned):
        return aligned
    return candidates[best]


def _is_aligned(rival: _Candidate, aligned: _Candidate) -> bool:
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


def _refuse_data_as_header(candidate: _Candidate, target: object, source: str) -> None:
    head = candidate.head
    start = candidate.start
    if _looks_like_data(head, start, target):
        first = _first_row(head)
        raise _target_not_named(candidate._replace(start=start if first is None else min(first, start)), target, source)
    header = head[start]
    above = head[start - 1] if start else None
    if above and above.filled >= header.filled > 2 and any(is_number(cell.strip()) for cell in above.cells):
        raise ValueError(
            f"line {header.line} of {source} names the target {target!r}, but line {above.line} above it looks "
            "like data; the file must begin with a header that names its columns"
        )


def _target_not_named(candidate: _Candidate, target: object, source: str) -> ValueError:
    first = candidate.rows[0]
    if _looks_like_data(candidate.head, candidate.start, target):
        return ValueError(
            f"target {target!r:.80} is not among the columns of {source}, which seems to have no header: line "
            f"{first.line} looks like data. Pass header=False and the target's position, from 0 to "
            f"{len(first.cells) - 1}; or header=True, if that line does name the columns"
        )
    separator = "spaces" if candidate.sep == BLANKS else repr(candidate.sep)
    return no_such_column(target, _names_in(first), f"{source} (line {first.line}, separated by {separator})", "target")


def _with_header(candidate: _Candidate, lines: bytes, source: str) -> Layout:
    header, *rows = candidate.rows
    names = _names_in(header)
    rule = f"the header on line {header.line} names {len(names)} columns"
    if len(names) == len(header.cells) and candidate.fit(1) == 1 and _begin_with_names(rows, lines):
        names = ["Unnamed: 0", *names]
        rule = f"{rule}, and each row begins with a name of its own"
    names = checked_names(names, f"the header on line {header.line} of {source}")
    return Layout(candidate.sep, names, header.last_line, rows, rule)


def _begin_with_names(rows: list[Record], lines: bytes) -> bool:
    """Whether the rows begin as R writes them: with distinct names, which are quoted, or words, or row numbers."""
    names = [row.cells[0].strip() for row in rows]
    if len(set(names)) < max(2, len(rows)) or not any(row.cells[-1].strip() for row in rows):
        return False
    if lines.splitlines()[rows[0].line - 1].startswith((b'"', b"'")) or not all(map(is_number, names)):
        return True
    return all(map(str.isdecimal, names)) and all(int(before) < int(after) for before, after in pairwise(names))


def _without_header(candidate: _Candidate, source: str) -> Layout:
    """The layout of a file with no header. No line is skipped as a title, since it may as well be a broken row."""
    first = candidate.head[0]
    lines_above = first.last_line if candidate.sep.join(first.cells).strip() == f"sep={candidate.sep}" else 0
    rows = candidate.head[bool(lines_above) :]
    usual = _usual_width(rows)
    # A separator at the end of each row makes no column.
    width = max(place + 1 for row in rows for place, cell in enumerate(row.cells[:usual]) if cell.strip())
    names = checked_names([str(position) for position in range(width)], source)
    return Layout(candidate.sep, names, lines_above, rows, f"most rows have {width}")


def _usual_width(head: list[Record]) -> int:
    widths = Counter(len(record.cells) for record in head if record.filled > 1)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _names_in(header: Record) -> list[str]:
    """The column names in a header, up to the last named column."""
    names = [text_of(cell) for cell in header.cells]
    names[0] = names[0].removeprefix("# ")  # as np.savetxt writes a header
    while names and not names[-1]:
        names.pop()
    return [name or f"Unnamed: {position}" for position, name in enumerate(names)]


def _first_row(head: list[Record]) -> int | None:
    """The first record that is no title: a title is not as wide as the table."""
    usual = _usual_width(head)
    fullest = max((record.filled for record in head if record.filled <= usual), default=0)
    full = (start for start, row in enumerate(head) if max(fullest, 2) / 2 < row.filled <= usual)
    wide = (start for start in full if len(head[start].cells) >= usual - 1)
    return next(wide, None)


def _row_naming(head: list[Record], target: object) -> int | None:
    """The first record with the target's name in it. A title may mention it too, so a full row comes first."""
    key = name_key(target)
    usual = _usual_width(head)
    naming = [
        start
        for start, record in enumerate(head[:_MAX_HEADER_ROW])
        if record.filled > 1 and any(name_key(name) == key for name in _names_in(record))
    ]
    full = [start for start in naming if head[-1].filled / 2 < head[start].filled <= usual]
    # R's header has no cell above the names of the rows.
    wide = [start for width in (usual, usual - 1) for start in full if len(head[start].cells) >= width]
    return next(iter(wide + naming), None)


def _looks_like_data(head: list[Record], start: int, target: object) -> bool:
    """Whether that record may be a sample, even if it holds the target's name."""
    cells = [text_of(cell) for cell in head[start].cells]
    rows = [row.cells for row in head[start + 1 :] if len(row.cells) >= len(cells)]
    columns = [[text_of(row[position]) for row in rows] for position in range(len(cells))]
    over_numbers = [cell for cell, column in zip(cells, columns, strict=True) if mostly_numbers(column)]
    if any(not is_number(cell) and cell not in MISSING_NUMBER for cell in over_numbers):
        return False
    recurs = {cell: cell in column for cell, column in zip(cells, columns, strict=True)}
    name = text_of(target)
    if name.isdecimal() and int(name) < len(cells):  # It may be meant as a position.
        is_first = start == _first_row(head)
        return not (is_first and _count_up(cells)) or (len(cells) <= 3 and all(recurs.values()))
    if is_number(name) and not _are_in_order(cells):
        return True
    if naming := [cell for cell in cells if name_key(cell) == name_key(target)]:
        return recurs[naming[0]] and (bool(over_numbers) or all(recurs.values()))
    return bool(over_numbers) or all(recurs.values())


def _count_up(cells: list[str]) -> bool:
    """Whether the numbers among the cells are 0, 1, 2..., as pandas names columns, or the same from 1."""
    numbers = [cell for cell in cells if is_number(cell)]
    if len(numbers) < 2 or numbers[0] not in ("0", "1") or not all(map(str.isdecimal, numbers)):
        return False
    return all(int(after) == int(before) + 1 for before, after in pairwise(numbers))


def _are_in_order(cells: list[str]) -> bool:
    """Whether the numbers among the cells rise or fall throughout, as years and wavelengths do."""
    numbers = [number.value for cell in cells if (number := parse_number(cell, ".") or parse_number(cell, ","))]
    return sorted(set(numbers)) in (numbers, numbers[::-1])
