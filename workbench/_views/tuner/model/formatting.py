"""Scores and costs in a few characters, for the table, the charts and the status line."""

import math

from workbench._device.budget import amount_text
from workbench._network.metrics import is_share, title_of
from workbench._studies.wording import number_text

MISSING = "\N{EN DASH}"
COST_TITLES = {
    "multiplies": "multiplies",
    "flash_bytes": "flash",
    "ram_bytes": "RAM",
    "milliseconds": "time",
    "cycles": "cycles",
    "instructions": "instructions",
}
_PREFIXES = ("", "k", "M", "G", "T")


def three_figures(value: float, sign: str = "") -> str:
    """A number as verdicts write it, but with a prefix or an exponent if it would be too long for a column.

    >>> [three_figures(value) for value in (0.37, 123.4, 999.7, 12_734.2, 790654887, -0.0000123, 3e20)]
    ['0.370', '123', '1,000', '12,734', '791M', '-1.23e-5', '3.00e20']
    """
    scale, suffix = _scale(value)
    return number_text(value, sign) if suffix in ("", "k") else number_text(value / scale, sign) + suffix


def _scale(value: float) -> tuple[float, str]:
    """The power of ten in which to write a number, and the SI prefix or the exponent that stands for it."""
    exponent = int(f"{value:.2e}".partition("e")[2] or 0)
    if not -4 <= exponent < 3 * len(_PREFIXES):
        return 10.0**exponent, f"e{exponent}"
    thousands = max(exponent // 3, 0)
    return 1000.0**thousands, _PREFIXES[thousands]


def tick_text(tick: float) -> str:
    """A round number for an axis.

    >>> [tick_text(tick) for tick in (0.25, 12_500.0, 1_250_000.0)]
    ['0.25', '12,500', '1.25M']
    """
    scale, suffix = _scale(tick) if abs(tick) >= 1e5 else (1, "")
    return f"{tick / scale:,.6g}{suffix}"


def count_text(name: str, count: float) -> str:
    """A cost with an SI prefix.

    >>> count_text("flash_bytes", 57_461), count_text("ram_bytes", 812), count_text("cycles", 999_600)
    ('57.5 kB', '812 B', '1.00M')
    >>> [count_text("milliseconds", it) for it in (0.007604, 0.352, 1234.5)]
    ['7.60 µs', '0.352 ms', '1,234 ms']
    """
    if name == "milliseconds" and count < 0.1:  # The leading zeros would not fit a narrow table.
        return f"{three_figures(1000 * count)} µs"
    if name == "milliseconds":
        return f"{three_figures(count) if count < 100 else amount_text(name, count)} ms"
    scale, prefix = _scale(count)
    digits = three_figures(count / scale) if prefix else f"{count:.0f}"
    return f"{digits} {prefix}B" if name.endswith("_bytes") else f"{digits}{prefix}"


def is_percentage(column: str) -> bool:
    return is_share(column.removeprefix("val_"))


def score_title(column: str) -> str:
    return "val loss" if column == "val_loss" else title_of(column.removeprefix("val_"))


def score_text(column: str, value: float) -> str:
    return MISSING if math.isnan(value) else f"{value:.2%}" if is_percentage(column) else three_figures(value)


def change_text(column: str, change: float) -> str:
    if math.isnan(change):
        return MISSING
    return f"{100 * change:+.2f} pt" if is_percentage(column) else three_figures(change, "+")


def plus_minus_text(column: str, low: float, high: float) -> str:
    """An interval as its middle, plus or minus half its width.

    >>> plus_minus_text("val_loss", 0.36, 0.38), plus_minus_text("val_loss", 497398194, 1083911580)
    ('0.370 ±0.010', '791M ±293M')
    """
    mean = (low + high) / 2
    half = (high - low) / 2
    if is_percentage(column):
        return f"{100 * mean:.1f} ±{100 * half:.1f}"
    scale, suffix = _scale(max(abs(mean), half))
    decimals = len(three_figures(max(abs(mean), half) / scale).partition(".")[2])
    middle, width = (f"{value / scale:.{decimals}f}" for value in (mean, half))
    return f"({middle} ±{width}){suffix}" if "e" in suffix else f"{middle}{suffix} ±{width}{suffix}"
