"""Scores as people read them. Verdicts, tables and charts all take their names and digits from here."""

import math

from workbench._network.metrics import is_share, title_of
from workbench._studies.statistics import score_name

_PARTS = {"val": "validation ", "test": "test "}
_PLAIN_EXPONENTS = range(-6, 12)


def number_text(value: float, sign: str = "", digits: int = 3) -> str:
    """A number with all of its whole digits and at least `digits` significant ones. Only extremes get an exponent.

    >>> [number_text(value) for value in (0.37, 123.4, 999.7, 12_712.3, -0.0000123, 0, 3.21e20)]
    ['0.370', '123', '1,000', '12,712', '-0.0000123', '0', '3.21e20']
    """
    if not value or not math.isfinite(value):
        return f"{value:g}" if value else "0"
    mantissa, _, exponent = f"{value:{sign}.{digits - 1}e}".partition("e")
    if int(exponent) not in _PLAIN_EXPONENTS:
        return f"{mantissa}e{int(exponent)}"
    return f"{value:{sign},.{max(digits - 1 - int(exponent), 0)}f}"


def score_title(column: str) -> str:
    """A column's name in words.

    >>> score_title("val_accuracy"), score_title("test_mae"), score_title("worst_recall")
    ('validation accuracy', 'test MAE', 'worst recall')
    """
    name = score_name(column)
    return _PARTS.get(column.removesuffix(name).rstrip("_"), "") + title_of(name)


def score_text(column: str, value: float, digits: int = 3) -> str:
    """A score, as a percentage if it is a share of the samples.

    >>> score_text("val_accuracy", 0.9652), score_text("val_mae", 12_712.3)
    ('96.52%', '12,712')
    """
    return f"{value:.2%}" if is_share(score_name(column)) else number_text(value, digits=digits)


def gap_text(column: str, change: float, sign: str = "+") -> str:
    """The difference between two scores, in percentage points if they are shares. Only 0 itself reads as zero.

    >>> [gap_text("val_accuracy", change) for change in (0.00213, -0.00003, 0)], gap_text("val_mae", 1270.4)
    (['+0.21 points', '-0.003 points', '0.00 points'], '+1,270')
    """
    if not is_share(score_name(column)):
        return number_text(change, sign)
    points = round(100 * change, 6)  # What is left of a sum of equal and opposite gaps is no gap.
    if not points:
        return "0.00 points"
    return f"{number_text(points, sign, 1) if abs(points) < 0.01 else format(points, f'{sign}.2f')} points"


def interval_text(column: str, low: float, high: float) -> str:
    """The 95% interval of a difference, without its unit.

    >>> interval_text("val_accuracy", -0.0015, 0.0134)
    '95% interval -0.15 to +1.34'
    """
    return "95% interval " + " to ".join(gap_text(column, bound).removesuffix(" points") for bound in (low, high))
