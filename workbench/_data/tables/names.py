"""Finds columns by name, forgiving the spaces and letter case that differ between two saves of one table."""

import difflib
from collections.abc import Collection

from workbench._data.tables.cells import text_of
from workbench._notices import quoted


def name_key(name: object) -> str:
    """What two spellings of one name have in common."""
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
    """`match_column`, or an error that lists the columns there are."""
    if (name := match_column(wanted, names, source)) is None:
        raise no_such_column(wanted, names, source, role)
    return name


def no_such_column(wanted: object, names: Collection[str], source: str, role: str) -> ValueError:
    """The error for a missing column, with the nearest name if one is near."""
    near = difflib.get_close_matches(text_of(wanted), list(names), n=1)
    hint = f"; did you mean {near[0]!r}?" if near else ""
    return ValueError(f"{role} {wanted!r:.80} is not among the columns of {source}: {quoted(names, 30)}{hint}")
