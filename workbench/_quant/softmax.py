"""A final softmax in integers.

With `d` an input's distance below the largest at its position, `weights[d]` is `2**15 * exp(-d * scale)`, and `total`
is the sum of those. A probability is `(weights[d] * 32767 + total // 2) // total`.

A logarithm is the negative of `((d * bias + log2(total / 2**15)) * multiplier) >> 32`, clamped to int16, where `bias`
and the log2 have 16 fraction bits.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Ints
from workbench._ops.softmax import Softmax
from workbench._quant.formats import LayerConstants, QuantParams

ONE = 2**15
LARGEST_STEP = 2**22
_FRACTION_BITS = 16
_EXACT_BITS = 12


def softmax_constants(op: Softmax, source: QuantParams, wanted: QuantParams) -> tuple[LayerConstants, QuantParams]:
    """A softmax's constants, and the quantization of its output."""
    unit = math.log(2) / 2**_FRACTION_BITS
    output = QuantParams(float(np.float32(max(wanted.scale, 2.01 * unit) if op.log else 1 / (ONE - 1))), 0)
    table = np.rint(ONE * np.exp(-source.scale * np.arange(256))).astype(np.int32)
    step = min(round(source.scale / unit), LARGEST_STEP)
    multiplier = max(round(unit / output.scale * 2**32), 1)
    return LayerConstants(table, np.array([step], np.int32), np.array([multiplier], np.int32)), output


def integer_softmax(op: Softmax, constants: LayerConstants, x: NDArray[Any]) -> Ints:
    """The output's integers, from the input's."""
    distances = (x.max(axis=-1, keepdims=True) - x).astype(np.int64)
    exponentials = constants.weights.astype(np.int64)[distances]
    total = exponentials.sum(axis=-1, keepdims=True)
    if not op.log:
        return np.asarray((exponentials * (ONE - 1) + total // 2) // total)
    magnitudes = (distances * constants.bias + _log2(total)) * constants.multiplier >> 32
    return np.asarray(-np.minimum(magnitudes, ONE))


def _log2(total: Ints) -> Ints:
    """The log2 of `total / ONE`. Squaring a number between 1 and 2 brings out the next fraction bit of its log2."""
    log = np.frexp(total)[1].astype(np.int64) - 16
    rest = total >> log
    for _ in range(_EXACT_BITS):
        rest = rest * rest >> 15
        bit = rest >> 16
        log = 2 * log + bit
        rest >>= bit
    return np.asarray(log << (_FRACTION_BITS - _EXACT_BITS))
