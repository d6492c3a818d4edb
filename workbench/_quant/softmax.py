"""A final softmax in integers.

With `d` an input's distance below the largest at its position, `weights[d]` is `2**15 * exp(-d * scale)`, and `total`
is the sum of those. A share is `(weights[d] * 32767 + total // 2) // total`. A logarithm is the negative of
`((d * bias + log2(total / 2**15)) * multiplier) >> 32`, held to int16, where `bias` and the log2 have 16 binary places.
"""

import math

import numpy as np

from workbench._graph.store import Floats, Ints
from workbench._ops.softmax import Softmax
from workbench._quant.integers import Grid, Numbers

ONE = 2**15
LARGEST_STEP = 2**22
_PLACES = 16
_EXACT_PLACES = 12


def softmax_numbers(op: Softmax, source: Grid, wanted: Grid) -> tuple[Numbers, Grid]:
    """Its integers, and the grid of its output."""
    unit = math.log(2) / 2**_PLACES
    grid = Grid(float(np.float32(max(wanted.scale, 2.01 * unit) if op.log else 1 / (ONE - 1))), 0)
    table = np.rint(ONE * np.exp(-source.scale * np.arange(256))).astype(np.int32)
    step = min(round(source.scale / unit), LARGEST_STEP)
    multiplier = max(round(unit / grid.scale * 2**32), 1)
    return Numbers(table, np.array([step], np.int32), np.array([multiplier], np.int32)), grid


def integer_softmax(op: Softmax, numbers: Numbers, x: Floats) -> Floats:
    """The output's integers, from the input's. Both are held in floats."""
    below = (x.max(axis=-1, keepdims=True) - x).astype(np.int64)
    powers = numbers.weights.astype(np.int64)[below]
    total = powers.sum(axis=-1, keepdims=True)
    if not op.log:
        return np.asarray((powers * (ONE - 1) + total // 2) // total, np.float32)
    sizes = (below * numbers.bias + _log2(total)) * numbers.multiplier >> 32
    return np.asarray(-np.minimum(sizes, ONE), np.float32)


def _log2(total: Ints) -> Ints:
    """The log2 of `total / ONE`. Squaring a number between 1 and 2 brings out the next binary place of its log2."""
    log = np.frexp(total)[1].astype(np.int64) - 16
    rest = total >> log
    for _ in range(_EXACT_PLACES):
        rest = rest * rest >> 15
        log = 2 * log + (bit := rest >> 16)
        rest >>= bit
    return np.asarray(log << (_PLACES - _EXACT_PLACES))
