"""Random series of slices, pads and transposes."""

import numpy as np


def random_move(rng, shape):
    sources = np.arange(np.prod(shape)).reshape(shape)
    for _ in range(rng.integers(1, 4)):
        axis, choice = rng.integers(sources.ndim), rng.integers(6)
        size = sources.shape[axis]
        if choice == 0:
            sources = sources.transpose(rng.permutation(sources.ndim))
        elif choice == 1:
            sources = sources.take(range(size // 3, size, rng.integers(1, 3)), axis)
        elif choice == 2:
            sources = np.pad(sources, rng.integers(2, size=(sources.ndim, 2)), constant_values=-1)
        elif choice == 3:
            sources = sources.take(rng.integers(size, size=rng.integers(1, 8)), axis)
        elif choice == 4:
            sources = sources.repeat(2, axis)
        else:
            sources = sources.reshape(*rng.permutation(sources.shape)[1 + rng.integers(sources.ndim) :], -1)
    return sources
