"""Tells a CSV file's header from the titles above it and the data below it."""

from collections import Counter
from itertools import pairwise

from workbench._data.csv.text import Record
from workbench._data.tables.cells import MISSING_NUMBER, is_number, mostly_numbers, parse_number, text_of
from workbench._data.tables.names import name_key

_HEADER_WITHIN = 100


def usual_width(head: list[Record]) -> int:
    widths = Counter(len(record.cells) for record in head if record.filled > 1)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def names_in(header: Record) -> list[str]:
    """They end at the last named column."""
    names = [text_of(cell) for cell in header.cells]
    names[0] = names[0].removeprefix("# ")  # as np.savetxt writes a header
    while names and not names[-1]:
        names.pop()
    return [name or f"Unnamed: {position}" for position, name in enumerate(names)]


def first_row(head: list[Record]) -> int | None:
    """The first record that is no title: a title is not as wide as the table."""
    usual = usual_width(head)
    fullest = max((record.filled for record in head if record.filled <= usual), default=0)
    full = (at for at, row in enumerate(head) if max(fullest, 2) / 2 < row.filled <= usual)
    wide = (at for at in full if len(head[at].cells) >= usual - 1)
    return next(wide, None)


def row_naming(head: list[Record], target: object) -> int | None:
    """The first record with the target's name in it. A title may mention it too, so a full row comes first."""
    key, usual = name_key(target), usual_width(head)
    naming = [
        at
        for at, record in enumerate(head[:_HEADER_WITHIN])
        if record.filled > 1 and any(name_key(name) == key for name in names_in(record))
    ]
    full = [at for at in naming if head[-1].filled / 2 < head[at].filled <= usual]
    # R's header has no cell above the names of the rows.
    wide = [at for width in (usual, usual - 1) for at in full if len(head[at].cells) >= width]
    return next(iter(wide + naming), None)


def looks_like_data(head: list[Record], at: int, target: object) -> bool:
    """Whether that record may be a sample, even if it holds the target's name."""
    cells = [text_of(cell) for cell in head[at].cells]
    rows = [row.cells for row in head[at + 1 :] if len(row.cells) >= len(cells)]
    columns = [[text_of(row[position]) for row in rows] for position in range(len(cells))]
    over_numbers = [cell for cell, column in zip(cells, columns, strict=True) if mostly_numbers(column)]
    if any(not is_number(cell) and cell not in MISSING_NUMBER for cell in over_numbers):
        return False
    recurs = {cell: cell in column for cell, column in zip(cells, columns, strict=True)}
    name = text_of(target)
    if name.isdecimal() and int(name) < len(cells):  # It may be meant as a position.
        is_first = at == first_row(head)
        return not (is_first and _count_up(cells)) or (len(cells) <= 3 and all(recurs.values()))
    if is_number(name) and not _are_in_order(cells):
        return True
    if naming := [cell for cell in cells if name_key(cell) == name_key(target)]:
        return recurs[naming[0]] and (bool(over_numbers) or all(recurs.values()))
    return bool(over_numbers) or all(recurs.values())


def _count_up(cells: list[str]) -> bool:
    """Whether the numbers among them are 0, 1, 2..., as pandas names columns, or the same from 1."""
    numbers = [cell for cell in cells if is_number(cell)]
    if len(numbers) < 2 or numbers[0] not in ("0", "1") or not all(map(str.isdecimal, numbers)):
        return False
    return all(int(after) == int(before) + 1 for before, after in pairwise(numbers))


def _are_in_order(cells: list[str]) -> bool:
    """Whether the numbers among them rise or fall throughout, as years and wavelengths do."""
    numbers = [number.value for cell in cells if (number := parse_number(cell, ".") or parse_number(cell, ","))]
    return sorted(set(numbers)) in (numbers, numbers[::-1])
