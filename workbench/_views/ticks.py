"""Round tick values for the axes of the live charts and of the report."""

import math

import numpy as np
from numpy.typing import NDArray


def round_ticks(low: float, high: float, *, most: int = 5, whole: bool = False) -> NDArray[np.float64]:
    """Ticks at multiples of 1, 2 or 5 times a power of ten, from at most `low` to at least `high`."""
    span = max(high - low, abs(high) * 1e-3) or 1.0
    power = 10.0 ** math.floor(math.log10(span / most))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power * most >= span * (1 - 1e-9))
    step = max(step, 1.0) if whole else step
    first = math.floor(low / step + 1e-9)
    last = math.ceil(high / step - 1e-9)
    return step * np.arange(first, max(last, first + 1) + 1, dtype=np.float64)


def log_ticks(low: float, high: float) -> NDArray[np.float64]:
    """Round ticks for a logarithmic axis, on which a wide range gets only powers of ten."""
    first = math.floor(math.log10(low))
    last = math.floor(math.log10(high)) + 1
    if high > 50 * low:
        stride = math.ceil((last - first) / 5)
        return 10.0 ** np.arange(first, last + stride, stride, dtype=np.float64)
    ticks = np.array([float(f"{factor}e{power}") for power in range(first - 1, last + 1) for factor in (1, 2, 5)])
    return ticks[np.searchsorted(ticks, low, "right") - 1 : np.searchsorted(ticks, high, "right") + 1]
