"""Words for users: warnings at their own line, the wording that messages share, and names that must not collide."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from itertools import count, islice


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("workbench."):
        level += 1
        frame = frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


def listed(items: Iterable[str], limit: int = 10) -> str:
    """The first few items, joined by commas."""
    shown = list(islice(items, limit + 1))
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")


def quoted(values: Iterable[object], limit: int = 10) -> str:
    """The first few values as Python would write them, long ones cut short."""
    return listed((text if len(text) <= 60 else f"{text[:56]}...{text[-1]}" for text in map(repr, values)), limit)


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as '1 row' or '2,000 rows'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def distinct_percentages(first: float, second: float, decimals: int) -> tuple[str, str]:
    """Two shares as percentages, with more than so many decimals if it takes more to tell them apart.

    >>> distinct_percentages(0.75, 0.9, 2), distinct_percentages(0.89997, 0.9, 2)
    (('75.00%', '90.00%'), ('89.997%', '90.000%'))
    """
    decimals = next((n for n in range(decimals, 12) if f"{first:.{n}%}" != f"{second:.{n}%}"), decimals)
    return f"{first:.{decimals}%}", f"{second:.{decimals}%}"


def free_name(wanted: str, taken: Callable[[str], bool]) -> str:
    """`wanted`, or else the first of `wanted_2`, `wanted_3`... that is not taken."""
    candidates = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
    return next(name for name in candidates if not taken(name))
