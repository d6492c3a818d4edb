"""Make fashion_mnist.npz from Debian's dataset-fashion-mnist: `python data/make_fashion_mnist.py [DIRECTORY]`."""

import sys
from pathlib import Path

import numpy as np

from workbench import datasets

TRAIN_PER_CLASS = 1200
VALIDATION_PER_CLASS = 300


def first_of_each_class(x: np.ndarray, y: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.sort(np.concatenate([np.flatnonzero(y == label)[:count] for label in range(10)]))
    return x[rows], y[rows].astype(np.uint8)


def main() -> None:
    # Each part is drawn from the same part of the full set, so a network may move between the two without a leak.
    full = datasets.fashion_mnist(full=True, directory=sys.argv[1] if len(sys.argv) > 1 else None)
    x, y = first_of_each_class(*full.train, TRAIN_PER_CLASS)
    validation_x, validation_y = first_of_each_class(*full.validation, VALIDATION_PER_CLASS)
    path = Path(__file__).with_name("fashion_mnist.npz")
    np.savez_compressed(path, x=x, y=y, validation_x=validation_x, validation_y=validation_y)


if __name__ == "__main__":
    main()
