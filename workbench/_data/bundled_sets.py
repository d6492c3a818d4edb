"""The data sets that ship with the package."""

import os

import numpy as np
from numpy.typing import NDArray

from workbench._bundled import bundled_folder
from workbench._checks import flag
from workbench._data.dataset import Dataset
from workbench._data.fashion import read_full_set
from workbench._data.npz_file import read_arrays
from workbench._data.part import Part, Parts
from workbench._data.recordings.clips import clip_encoder, clip_of
from workbench._data.recordings.parts import Recordings, encode_recordings
from workbench._data.signals.log_mel import LogMel
from workbench._data.signals.sound_files import read_sound, write_sound
from workbench._data.splitting.splitter import SplitOptions
from workbench._data.targets import CLASSIFICATION
from workbench._disk import checked_path

_FULL_VALIDATION_IMAGES = 5_000
_SIDE = 16
_SHAPES = ("ball", "cube", "ring", "rod")
_NOISE = 0.1
_from_parts = Dataset._from_parts  # noqa: SLF001


def fashion_mnist(*, full: bool = False, directory: str | os.PathLike[str] | None = None) -> Dataset:
    """Load Fashion-MNIST, Zalando's photographs of clothing, as uint8 images of shape (28, 28, 1).

    The classes 0 to 9 are T-shirt/top, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag and ankle boot.

    Args:
        full: With False, you get the bundled sample of the official training set, whose classes are balanced: 12,000
            training and 3,000 validation images. With True, you get 55,000 and 5,000, and the 10,000 test images.
        directory: The folder of the full set's four original files, which may be gzipped. With None, they are read from
            Debian's package `dataset-fashion-mnist`, or else from your user cache. Missing files (30 MB in all) are
            downloaded to the folder or the cache. Each file's decompressed bytes are checked against a SHA-256 digest.

    Returns:
        The data set.

    Raises:
        OSError: If a missing file cannot be downloaded.
        ValueError: If a file is damaged or belongs to another set, or `directory` is given without `full`.

    Example:
        >>> fashion_mnist()
        <Dataset: 12,000 train, 3,000 validation; inputs (28, 28, 1); 10 classes>
    """
    if not flag("full", full):
        if directory is not None:
            raise ValueError(f"directory ({os.fspath(directory)!r}) is where the full set is kept; pass full=True too")
        names = ("x", "y", "validation_x", "validation_y")
        x, y, validation_x, validation_y = read_arrays(bundled_folder("data") / "fashion_mnist.npz", names)
        parts = Part(x, y.astype(np.int64)), Part(validation_x, validation_y.astype(np.int64))
        return _with_source_code("fashion_mnist()", _from_parts(Parts(*parts, None, CLASSIFICATION)))

    images, labels, test_images, test_labels = read_full_set(directory)
    x = images[..., None]
    y = labels.astype(np.int64)
    train_count = len(images) - _FULL_VALIDATION_IMAGES
    test = Part(test_images[..., None], test_labels.astype(np.int64))
    data = _from_parts(
        Parts(Part(x[:train_count], y[:train_count]), Part(x[train_count:], y[train_count:]), test, CLASSIFICATION)
    )
    directory_argument = "" if directory is None else f", directory={os.fspath(directory)!r}"
    return _with_source_code(f"fashion_mnist(full=True{directory_argument})", data)


def japanese_vowels() -> Dataset:
    """Load the Japanese Vowels set, whose task is to tell which of nine speakers said the vowels /ae/.

    A sample is 25 time steps of 12 cepstral coefficients, each standardised over the training recordings. The set is by
    Kudo, Toyama and Shimbo, from the UCI repository, under CC BY 4.0.

    Returns:
        The data set, with the classes 1 to 9. The 270 official training recordings are its training part, and the 370
        official test recordings are its validation part.

    Example:
        >>> japanese_vowels()
        <Dataset: 270 train, 370 validation; inputs (25, 12); 9 classes>
    """
    x, y, test_x, test_y = read_arrays(bundled_folder("data") / "japanese_vowels.npz", ("x", "y", "test_x", "test_y"))
    mean = x.mean(axis=(0, 1), dtype=np.float64)
    scale = x.std(axis=(0, 1), dtype=np.float64)
    data = Dataset((x - mean) / scale, y, validation=((test_x - mean) / scale, test_y))
    return _with_source_code("japanese_vowels()", data)


def breast_cancer() -> Dataset:
    """Load the Wisconsin diagnostic breast cancer set, a table of 30 measurements of cell nuclei.

    The set is by Wolberg, Mangasarian, Street and Street, from the UCI repository, under CC BY 4.0.

    Returns:
        The data set, with the classes "benign" and "malignant" and a table's encoder.

    Example:
        >>> breast_cancer()
        <Dataset: 455 train, 114 validation; inputs (30,); 2 classes>
    """
    return _with_source_code(
        "breast_cancer()", Dataset.from_csv(bundled_folder("data") / "breast_cancer.csv", "diagnosis")
    )


def spoken_digits(*, save_to: str | os.PathLike[str] | None = None) -> Dataset:
    """Load recordings of the digits 0 to 9, each said 15 times by each of six speakers.

    A sample is the log-mel spectrogram of one second at 8 kHz. The clips are from the Free Spoken Digit Dataset, by
    Zohar Jackson and the speakers, under CC BY-SA 4.0.

    Args:
        save_to: A folder into which the 900 clips are also written, as `DIGIT/SPEAKER_TAKE.wav`. Files that are there
            already are left as they are. None writes nothing.

    Returns:
        The data set, with the classes "0" to "9". Five speakers are in its training part, and the sixth is its
        validation part.

    Raises:
        OSError: If the clips cannot be written.

    Example:
        >>> spoken_digits()
        <Dataset: 750 train, 150 validation; inputs (49, 20); 10 classes; split by 6 groups>
    """
    sound, rate = read_sound(bundled_folder("data") / "spoken_digits.flac")
    digits, speakers, takes, lengths = np.loadtxt(
        bundled_folder("data") / "spoken_digits.csv", str, delimiter=",", skiprows=1, unpack=True
    )
    clips = np.split(sound, np.cumsum(lengths.astype(int))[:-1])
    if save_to is not None:
        folder = checked_path("save_to", save_to)
        for clip, digit, speaker, take in zip(clips, digits, speakers, takes, strict=True):
            write_sound(folder / digit / f"{speaker}_{take}.wav", clip, rate)
    encoder = clip_encoder(LogMel(rate), seconds=1.0, every=0.1)
    labels = np.array(digits.tolist())[:, None]
    items = [clip_of(clip, rate, label, encoder) for clip, label in zip(clips, labels, strict=True)]
    recordings = Recordings(items, "the spoken digits", np.unique(speakers, return_inverse=True)[1])
    parts = encode_recordings(recordings, encoder, SplitOptions(0.2, None, None, 0), CLASSIFICATION, None, None)
    return _with_source_code("spoken_digits()", _from_parts(parts))


def synthetic_volumes() -> Dataset:
    """Draw synthetic uint8 volumes of shape (16, 16, 16, 1), each of which holds one noisy solid.

    They come from a formula and a fixed seed. They are for trying 3D layers, and say nothing about real scans.

    Returns:
        The data set, with the classes "ball", "cube", "ring" and "rod".

    Example:
        >>> synthetic_volumes()
        <Dataset: 800 train, 200 validation; inputs (16, 16, 16, 1); 4 classes>
    """
    train = Part(*_draw_volumes(per_class=200, seed=0))
    validation = Part(*_draw_volumes(per_class=50, seed=1))
    return _with_source_code("synthetic_volumes()", _from_parts(Parts(train, validation, None, CLASSIFICATION)))


def _draw_volumes(per_class: int, seed: int) -> tuple[NDArray[np.uint8], NDArray[np.str_]]:
    """Volumes of shape (16, 16, 16, 1), each one solid of random size, place and orientation, and their names."""
    # RandomState's stream is frozen, so these are the same volumes under every NumPy release.
    rng = np.random.RandomState(seed)
    names = np.tile(np.array(_SHAPES), per_class)
    grid = np.indices((_SIDE,) * 3).reshape(3, -1) - (_SIDE - 1) / 2
    volumes = np.empty((len(names), _SIDE**3), np.uint8)
    for volume, name in zip(volumes, names, strict=True):
        rotation, _ = np.linalg.qr(rng.normal(size=(3, 3)))
        points = rotation @ (grid - rng.uniform(-1.5, 1.5, (3, 1)))
        density = np.clip(0.5 - _signed_distance(name, points, rng.uniform(4, 6)), 0, 1)
        volume[:] = np.rint(255 * np.clip(0.8 * density + rng.normal(0, _NOISE, _SIDE**3), 0, 1))
    return volumes.reshape(-1, _SIDE, _SIDE, _SIDE, 1), names


def _signed_distance(name: str, points: NDArray[np.float64], size: float) -> NDArray[np.float64]:
    """How far outside the solid each point lies, in voxels; negative inside."""
    height = points[0]
    from_axis = np.hypot(points[1], points[2])
    if name == "ball":
        distance = np.hypot(height, from_axis) - 0.8 * size
    elif name == "cube":
        distance = np.abs(points).max(axis=0) - 0.65 * size
    elif name == "ring":
        distance = np.hypot(height, from_axis - 0.8 * size) - 0.3 * size
    else:
        distance = np.maximum(from_axis - 0.4 * size, np.abs(height) - 1.2 * size)
    return np.asarray(distance)


def _with_source_code(call: str, data: Dataset) -> Dataset:
    data._source_code = f"wb.datasets.{call}"  # noqa: SLF001
    return data
