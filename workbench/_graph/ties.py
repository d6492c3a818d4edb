"""What an op's channel rule works with: numbered channels, and the ties between those that stay or go together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Units = NDArray[np.intp]


class Ties:
    def __init__(self) -> None:
        self.count = 0
        self.pairs: list[tuple[Units, Units]] = []
        self.pinned: list[Units] = []

    def new(self, channels: int) -> Units:
        self.count += channels
        return np.arange(self.count - channels, self.count)

    def tie(self, first: Units, second: Units) -> None:
        """Each of `first` can be removed only with its counterpart in `second`."""
        self.pairs.append((first, second))

    def pin(self, channels: Units) -> Units:
        """These always stay."""
        self.pinned.append(channels)
        return channels


def components(count: int, ties: Sequence[tuple[Units, Units]]) -> Units:
    """For each of `count` items, the lowest item that a chain of ties connects it to."""
    lowest = np.arange(count)
    if not ties:
        return lowest
    left, right = map(np.concatenate, zip(*ties, strict=True))
    while (lowest[left] != lowest[right]).any():
        lower = np.minimum(lowest[left], lowest[right])
        np.minimum.at(lowest, left, lower)
        np.minimum.at(lowest, right, lower)
        lowest = lowest[lowest]
    return lowest
