"""How figures are printed."""

import math

_LABEL_WIDTH = 62

verdicts: list[tuple[str, bool]] = []
"""Every figure printed so far that had a target: its label, and whether it met it."""


def figure(
    label: str,
    value: float,
    unit: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    note: str = "",
) -> None:
    """Print one measured figure, and beside it its target and whether that is met."""
    bounds = [f"{sign} {bound:g}" for sign, bound in ((">=", at_least), ("<=", at_most)) if bound is not None]
    target = ""
    if bounds:
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        verdicts.append((label, met))
        target = f"target {' and '.join(bounds)}: {'met' if met else 'MISSED'}"
    remarks = "; ".join(filter(None, (target, note)))
    print(f"  {label:<{_LABEL_WIDTH}} {rounded(value):>8} {unit:<8} {remarks}".rstrip(), flush=True)


def remark(text: str) -> None:
    print(f"  {text}", flush=True)


def rounded(value: float) -> str:
    """Two decimals, more for what is small and fewer for what is large."""
    if isinstance(value, int) or not math.isfinite(value) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 100 else f"{value:.3f}" if abs(value) < 1 else f"{value:.2f}"
