"""What a layer with 4-bit weights may hold, and how two such weights share a byte.

Its arithmetic is that of any other layer. Its weights lie in -7..7, and are 0 outside its mask. Each row's bias and
multiplier fit in 16 bits each.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Ints
from workbench._quant.formats import IntegerLayer, LayerConstants

INT4_MAX = 7
MULTIPLIER_SHIFT = 16
LARGEST_BIAS_SHIFT = 15


class ShortConstants(NamedTuple):
    """A layer's bias and multiplier as int16. The bias is the one for raw inputs: it takes off their zero point."""

    bias: Ints
    """In units of `2**shift`."""
    shift: int
    multiplier: Ints
    """In units of `2**MULTIPLIER_SHIFT`."""


def nibble_pairs(low: NDArray[Any], high: NDArray[Any]) -> NDArray[Any]:
    """Bytes that hold the last four bits of `low` and of `high` in their two halves. They keep the inputs' type."""
    return np.asarray(low & 15 | (high & 15) << 4)


def signed_nibbles(packed: NDArray[np.uint8], count: int) -> NDArray[np.int8]:
    """The first `count` numbers from -8 to 7 in those bytes. The low half of a byte comes first."""
    return (np.column_stack([packed << 4, packed]).view(np.int8) >> 4).ravel()[:count]


def row_sums(constants: LayerConstants) -> Ints:
    return np.asarray(constants.weights.reshape(len(constants.weights), -1).sum(axis=1, dtype=np.int64))


def least_bias_shift(raw_bias: Ints) -> int:
    """The fewest low bits to drop, for every row's bias to fit int16."""
    return max(int(np.maximum(raw_bias, ~raw_bias).max()).bit_length() - 15, 0)


def short_constants(constants: LayerConstants, zero_point: int) -> ShortConstants | None:
    """The constants of a layer whose input has that zero point, or None if 16 bits do not hold them exactly."""
    bias = constants.bias - zero_point * row_sums(constants)
    shift = least_bias_shift(bias)
    multiplier = constants.multiplier.astype(np.int64)
    if shift > LARGEST_BIAS_SHIFT or (bias % 2**shift).any() or (multiplier % 2**MULTIPLIER_SHIFT).any():
        return None
    return ShortConstants(bias >> shift, shift, multiplier >> MULTIPLIER_SHIFT)


def is_in_four_bits(layer: IntegerLayer) -> bool:
    """Whether the 4-bit kernels can store the layer's constants."""
    fits = np.abs(layer.constants.weights, dtype=np.int16).max() <= INT4_MAX
    return bool(fits and short_constants(layer.constants, layer.inputs[0].zero_point) is not None)
