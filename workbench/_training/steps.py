"""How long a run is, and which samples each of its steps sees."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import NDArray

from workbench._checks import whole_number
from workbench._values import Value

# Both decide the order of batches, so a change would alter how saved runs continue.
_SHUFFLE_STREAM = 0x5A0FF1E
_SAMPLES_PER_DRAW = 4096


@dataclass(frozen=True, repr=False)
class Steps(Value):
    """The length of a run and the size of its batches.

    A step is the training of one batch. A superbatch is a stretch of steps that is followed by validation and a report.
    Steps are counted from 0, and superbatches from 1. Each pass over the training data has a new shuffle, and leaves
    out the last samples if they do not fill a batch.

    Args:
        superbatches: The number of superbatches in the run.
        batch_size: The number of samples in a batch. It may not exceed the number of training samples.
        batches_per_superbatch: The number of batches in a superbatch. None means one pass over the training data, so
            that a superbatch is an epoch.

    Raises:
        TypeError: If an argument is not an integer.
        ValueError: If an argument is less than 1.

    Example:
        >>> Steps(10, batch_size=64)
        Steps(10, batch_size=64)
    """

    superbatches: int
    _: KW_ONLY
    batch_size: int = 128
    batches_per_superbatch: int | None = None

    def __post_init__(self) -> None:
        self._set(
            superbatches=whole_number("superbatches", self.superbatches, minimum=1),
            batch_size=whole_number("batch_size", self.batch_size, minimum=1),
        )
        if (batches := self.batches_per_superbatch) is not None:
            self._set(batches_per_superbatch=whole_number("batches_per_superbatch", batches, minimum=1))


class Shuffle:
    """The batch of any step, from the seed alone. Each pass has a new order, and leaves out its ragged end."""

    def __init__(self, samples: int, batch_size: int, seed: int) -> None:
        self._samples = samples
        self._batch_size = batch_size
        self._seed = seed
        # A pass over a small data set takes less time than seeding a generator, so several are drawn at once.
        self._passes_per_draw = max(1, _SAMPLES_PER_DRAW // samples)
        self._steps_per_draw = self._passes_per_draw * (samples // batch_size)
        self._drawn: tuple[int, NDArray[np.int64]] | None = None

    def batches(self, first: int, stop: int) -> NDArray[np.int64]:
        """Positions in the training set, (steps, batch size), for the steps from `first` up to `stop`."""
        pieces = []
        while first < stop:
            number, offset = divmod(first, self._steps_per_draw)
            pieces.append(self._draw(number)[offset : offset + stop - first])
            first += len(pieces[-1])
        return np.concatenate(pieces)

    def _draw(self, number: int) -> NDArray[np.int64]:
        if self._drawn is None or self._drawn[0] != number:
            orders = np.tile(np.arange(self._samples, dtype=np.int64), (self._passes_per_draw, 1))
            np.random.default_rng([self._seed, _SHUFFLE_STREAM, number]).permuted(orders, axis=1, out=orders)
            whole = self._samples - self._samples % self._batch_size
            self._drawn = number, orders[:, :whole].reshape(-1, self._batch_size)
        return self._drawn[1]
