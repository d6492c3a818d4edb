"""Loads the data sets that ship with the package."""

import os

import numpy as np

from workbench._bundled import bundled_folder
from workbench._checks import flag
from workbench._data.dataset import Dataset, from_parts, rebuilt_by
from workbench._data.fashion import read_full_set
from workbench._data.npz_file import read_arrays
from workbench._data.part import Part
from workbench._data.targets import CLASSIFICATION
from workbench._data.volumes import draw_volumes

_FULL_VALIDATION_IMAGES = 5_000


def fashion_mnist(*, full: bool = False, directory: str | os.PathLike[str] | None = None) -> Dataset:
    """Zalando's photographs of clothing: uint8 images of shape (28, 28, 1), in classes 0 to 9.

    By default, the bundled class-balanced sample of the official training set: 12,000 training and 3,000 validation
    images. `full=True` gives 55,000, 5,000 and the 10,000 test images. They are read from `directory` if given, else
    from Debian's dataset-fashion-mnist or the user's cache. Missing files are downloaded, and all are verified.

    >>> fashion_mnist()
    <Dataset: 12,000 train, 3,000 validation; inputs (28, 28, 1); 10 classes>
    """
    if not flag("full", full):
        if directory is not None:
            raise ValueError(f"directory ({os.fspath(directory)!r}) is where the full set is kept; pass full=True too")
        names = ("x", "y", "validation_x", "validation_y")
        x, y, validation_x, validation_y = read_arrays(bundled_folder("data") / "fashion_mnist.npz", names)
        parts = Part(x, y.astype(np.int64)), Part(validation_x, validation_y.astype(np.int64))
        return rebuilt_by("fashion_mnist()", from_parts(*parts, None, CLASSIFICATION))

    images, labels, test_images, test_labels = read_full_set(directory)
    x, y, cut = images[..., None], labels.astype(np.int64), len(images) - _FULL_VALIDATION_IMAGES
    test = Part(test_images[..., None], test_labels.astype(np.int64))
    data = from_parts(Part(x[:cut], y[:cut]), Part(x[cut:], y[cut:]), test, CLASSIFICATION)
    place = "" if directory is None else f", directory={os.fspath(directory)!r}"
    return rebuilt_by(f"fashion_mnist(full=True{place})", data)


def japanese_vowels() -> Dataset:
    """Which of nine speakers, labelled 1 to 9, said the vowels /ae/: 25 time steps of 12 cepstral coefficients.

    The 270 official training recordings train and the 370 official test recordings validate. Each coefficient is
    standardised over the training recordings. By Kudo, Toyama and Shimbo; UCI repository, CC BY 4.0.

    >>> japanese_vowels()
    <Dataset: 270 train, 370 validation; inputs (25, 12); 9 classes>
    """
    x, y, test_x, test_y = read_arrays(bundled_folder("data") / "japanese_vowels.npz", ("x", "y", "test_x", "test_y"))
    mean, scale = x.mean(axis=(0, 1), dtype=np.float64), x.std(axis=(0, 1), dtype=np.float64)
    data = Dataset((x - mean) / scale, y, validation=((test_x - mean) / scale, test_y))
    return rebuilt_by("japanese_vowels()", data)


def breast_cancer() -> Dataset:
    """Whether a breast mass is "benign" or "malignant", from 30 measurements of cell nuclei: a table, with an encoder.

    The Wisconsin diagnostic set, by Wolberg, Mangasarian, Street and Street; UCI repository, CC BY 4.0.

    >>> breast_cancer()
    <Dataset: 455 train, 114 validation; inputs (30,); 2 classes>
    """
    return rebuilt_by("breast_cancer()", Dataset.from_csv(bundled_folder("data") / "breast_cancer.csv", "diagnosis"))


def synthetic_volumes() -> Dataset:
    """Synthetic uint8 volumes of shape (16, 16, 16, 1), each a noisy "ball", "cube", "ring" or "rod".

    They are drawn by formula from a fixed seed. They exercise 3D layers, and say nothing about real scans.

    >>> synthetic_volumes()
    <Dataset: 800 train, 200 validation; inputs (16, 16, 16, 1); 4 classes>
    """
    train, validation = Part(*draw_volumes(per_class=200, seed=0)), Part(*draw_volumes(per_class=50, seed=1))
    return rebuilt_by("synthetic_volumes()", from_parts(train, validation, None, CLASSIFICATION))
